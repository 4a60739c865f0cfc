"""Loads the generated source, and launches its kernels with the largest tiles that fit the chip."""

import functools
import importlib.util
import re
import subprocess
import types
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from torch_npu_ext.jit.cache import stored_python
from torch_npu_ext.triton.source import padded, parameters, render_source
from torch_npu_ext.triton.spec import KernelSpec

# Queries and keys of a tile, in the order in which they are tried.
TILES = ((64, 64), (32, 64), (32, 32), (16, 32), (16, 16))
# How Ascend's compiler reports a full buffer, and how CUDA's does.
_OVERFLOW = re.compile(r"\b(ub|cbuf|cc|l0[abc]|l1) overflow|out of resource", re.IGNORECASE)
# What Triton's drivers and their tools raise, beside Triton's own errors.
_BUILD_ERRORS = (
    *(AssertionError, AttributeError, ImportError, OSError, RuntimeError, ValueError),
    subprocess.SubprocessError,
)
# For each kernel, the tiles that have overflowed.
_too_large: dict[Hashable, set[tuple[int, int]]] = {}


class BuildFailed(RuntimeError):
    """Triton could not build or launch a kernel."""


class Launch(NamedTuple):
    spec: KernelSpec
    kernel: str
    arguments: dict[str, Any]
    largest_tile: tuple[int, int]

    @classmethod
    def of(
        cls, spec: KernelSpec, kernel: str, values: Mapping[str, Any], largest: tuple[int, int]
    ) -> "Launch":
        return cls(spec, kernel, {name: values[name] for name in parameters(spec, kernel)}, largest)

    @property
    def identity(self) -> Hashable:
        """Launches with the same identity run the same binary."""
        tensors = [value for value in self.arguments.values() if isinstance(value, Tensor)]
        kinds = tuple((tensor.dtype, tensor.device) for tensor in tensors)
        return render_source(self.spec), self.kernel, self.largest_tile, kinds


def is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def is_overflow(complaint: str) -> bool:
    return _OVERFLOW.search(complaint) is not None


def source_file(spec: KernelSpec) -> Path:
    return stored_python(render_source(spec))


def tiles_to_try(spec: KernelSpec, largest: tuple[int, int]) -> list[tuple[int, int]]:
    """An overflow costs a build, so deep heads begin further down the list."""
    skipped = {256: 2}.get(padded(max(spec.depth, spec.value_depth)), 0)
    fitted = [(min(rows, largest[0]), min(keys, largest[1])) for rows, keys in TILES[skipped:]]
    return list(dict.fromkeys(fitted))


@functools.lru_cache(maxsize=1024)
def _module(source: str) -> types.ModuleType:
    # Triton reads a function's text from its file. An import would also write bytecode beside it.
    file = stored_python(source)
    module = types.ModuleType(f"npu_ext_{file.stem}")
    exec(compile(source, file, "exec"), vars(module))
    return module


def run(launch: Launch, programs: int) -> None:
    errors: tuple[type[Exception], ...] = _BUILD_ERRORS
    too_large = _too_large.setdefault(launch.identity, set())
    for tile in tiles_to_try(launch.spec, launch.largest_tile):
        if tile in too_large:
            continue
        try:
            errors = (*_BUILD_ERRORS, importlib.import_module("triton").TritonError)
            kernel = getattr(_module(render_source(launch.spec)), launch.kernel)
            kernel[(programs,)](**launch.arguments, ROWS=tile[0], KEYS=tile[1])
        except errors as error:
            if not is_overflow(str(error)):
                raise BuildFailed(f"Triton raised {error!r:.500} for {launch.kernel}") from error
            too_large.add(tile)
        else:
            return
    raise BuildFailed(f"{launch.kernel} overflows the chip's buffers even with the smallest tiles")
