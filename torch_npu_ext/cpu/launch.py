"""Loads a kernel, packs its arguments as call_layout.py describes, and calls it."""

import array
import ctypes
import functools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.cpu import signals
from torch_npu_ext.cpu.call_layout import TILE_KEYS, Failure, KernelSpec, Report, members
from torch_npu_ext.cpu.source import ENTRY_POINT, render_source
from torch_npu_ext.jit.cache import load_library
from torch_npu_ext.jit.toolchain import host_toolchain
from torch_npu_ext.mods.graph import Captures, Program
from torch_npu_ext.mods.lowering import lower
from torch_npu_ext.mods.ranges import INT32_MAX, Range, fits_int32
from torch_npu_ext.mods.torch_renderer import TorchRenderer, readable

_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")


# By the path of the member. One that is left out is zero, or a null View.
KernelArguments = Mapping[str, Tensor | int | float]


class BadBlockList(Exception):
    """The kernel met a count or an index that is out of range."""


class PackedArguments:
    """A kernel's arguments, all but the addresses of its tensors, which each run fills in."""

    def __init__(
        self, spec: KernelSpec, arguments: KernelArguments, captures: Captures, pairs: int
    ) -> None:
        """`pairs` counts all the call's pairs of a query and a key, visible or not."""
        self.spec, self._may_last = spec, pairs >= signals.PAIRS_WORTH_WATCHING
        # Every member in its place, with zeros for those that are left out.
        in_order: dict[str, Any] = {**_zeroed_members(spec), **arguments}
        assert len(in_order) == len(_zeroed_members(spec)), "a path is misspelt"
        self._address_slots: list[int] = []
        self.given_addresses: list[int] = []
        words = [_openmp_entry(), 0, 0, 0]
        for argument in in_order.values():
            if type(argument) is tuple:
                words += argument
            elif isinstance(argument, Tensor):
                self._address_slots.append(len(words))
                self.given_addresses.append(argument.data_ptr())
                words += (0, *argument.shape, *argument.stride())
            else:
                words.append(_bits_of(argument) if isinstance(argument, float) else argument)
        for tensor in captures.tensors:
            self._address_slots.append(len(words))
            words += (0, *(tensor.shape or (1,)), *(readable(tensor).stride() or (0,)))
        words += (*captures.ints, 0, *map(_bits_of, captures.floats), 0)
        self._words = array.array("q", struct.pack(f"{len(words)}q", *words))

    def run(self, addresses: Sequence[int], captures: Captures) -> int:
        """Runs the kernel on torch's threads, without the GIL. Returns its count of score pairs.

        `addresses` are those of the tensor members, in their order, then of the captured tensors.
        """
        report = Report()
        words = self._words[:]
        words[1], words[2] = torch.get_num_threads(), ctypes.addressof(report)
        if self._may_last:
            words[3] = signals.interpreter_address()
        for slot, address in zip(self._address_slots, addresses, strict=True):
            words[slot] = address

        kernel_function(self.spec)(words.tobytes())

        if self._may_last:
            signals.raise_if_interrupted(report)
        if not (failure := report.failure):
            return int(report.pairs)
        if failure == Failure.BAD_BLOCK_LIST:
            raise BadBlockList
        if failure == Failure.OUT_OF_MEMORY:
            raise MemoryError("flex_attention: the kernel could not allocate its working memory.")
        score, mask = lower(self.spec.program)
        mod = mask if failure == Failure.MASK_FAULT else score
        assert mod is not None
        raise TorchRenderer(captures, torch.device("cpu")).fault_error(mod, list(report.position))


@functools.cache
def _zeroed_members(spec: KernelSpec) -> dict[str, tuple[int, ...]]:
    return {member.path: (0,) * member.words for member in members(spec)}


def _bits_of(number: float) -> int:
    return int(_WORD.unpack(_DOUBLE.pack(number))[0])


def launch(spec: KernelSpec, arguments: KernelArguments, captures: Captures, pairs: int) -> int:
    packed = PackedArguments(spec, arguments, captures, pairs)
    captured = [*map(readable, captures.tensors)]
    return packed.run([*packed.given_addresses, *map(Tensor.data_ptr, captured)], captures)


@functools.cache
def kernel_function(spec: KernelSpec) -> Callable[[bytes], None]:
    function = load_library(render_source(spec), host_toolchain())[ENTRY_POINT]
    function.argtypes = [ctypes.c_char_p]
    function.restype = None
    return function


@functools.cache
def _openmp_entry() -> int:
    """The address of GOMP_parallel in torch's OpenMP runtime, or 0 if it has none."""
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        if entry := getattr(ctypes.CDLL(str(path)), "GOMP_parallel", None):
            return ctypes.cast(entry, ctypes.c_void_p).value or 0
    return 0


def thread_pool_name() -> str:
    return "torch's OpenMP pool" if _openmp_entry() else "pthreads"


def integers_fit_32_bits(
    program: Program, captures: Captures, extents: tuple[int, int, int, int]
) -> bool:
    """`extents` are the numbers of batch entries, heads, queries and keys."""
    tensors = [(t.shape, t.stride(), integer_range(t)) for t in captures.tensors]
    return _fit_32_bits(program, extents, tuple(captures.ints), *tensors)


@functools.lru_cache(maxsize=1024)
def _fit_32_bits(
    program: Program,
    extents: tuple[int, int, int, int],
    ints: tuple[int, ...],
    *tensors: tuple[tuple[int, ...], tuple[int, ...], Range],
) -> bool:
    if any(_span(shape, strides) > INT32_MAX for shape, strides, _ in tensors):
        return False
    facts = (
        (*extents[:3], extents[3] + TILE_KEYS),  # Mods run to the end of the last tile.
        ints,
        tuple(shape for shape, _, _ in tensors),
        tuple(contents for _, _, contents in tensors),
    )
    return all(fits_int32(mod, *facts) for mod in lower(program) if mod)


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """A bound on the offsets into a tensor, and into its contiguous gradient."""
    reach = sum(size * stride for size, stride in zip(shape, strides, strict=True))
    return max(reach, math.prod(shape))


def integer_range(tensor: Tensor) -> Range:
    if tensor.is_floating_point() or tensor.dtype is torch.bool or not tensor.numel():
        return 0, 1
    low, high = tensor.aminmax()
    return int(low), int(high)
