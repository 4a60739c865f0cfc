"""Loads a kernel, packs its arguments as csrc/call.h lays them out, and calls it."""

import ctypes
import enum
import functools
import struct
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.cpu.source import ENTRY_POINT, KernelSpec, render_source
from torch_npu_ext.jit.cache import load_library
from torch_npu_ext.jit.toolchain import host_toolchain
from torch_npu_ext.mods.graph import Captures, Program
from torch_npu_ext.mods.lowering import lower
from torch_npu_ext.mods.ranges import INT32_MAX, Range, fits_int32
from torch_npu_ext.mods.torch_renderer import TorchRenderer, readable

TILE_KEYS = 128  # kTileKeys in csrc/mod_operations.h
_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")


class Absent(NamedTuple):
    """A null View."""

    rank: int


Argument = Tensor | Absent | int | float


class _Failure(enum.IntEnum):
    NONE = 0
    MASK_FAULT = 1
    SCORE_FAULT = 2
    BAD_BLOCK_LIST = 3
    OUT_OF_MEMORY = 4


class BadBlockList(Exception):
    """The kernel met a count or an index that is out of range."""


def launch(spec: KernelSpec, arguments: Sequence[Argument], captures: Captures) -> int:
    """Runs the kernel on torch's threads, without the GIL. Returns its count of score pairs."""
    report = (ctypes.c_int64 * 6)()
    tensors = [readable(tensor) for tensor in captures.tensors]
    words = [_openmp_entry(), torch.get_num_threads(), ctypes.addressof(report)]
    words += _words(arguments)
    for tensor, stand_in in zip(captures.tensors, tensors, strict=True):
        words += (stand_in.data_ptr(), *(tensor.shape or (1,)), *(stand_in.stride() or (0,)))
    words += (*captures.ints, 0, *_words(captures.floats), 0)

    kernel_function(spec)(struct.pack(f"{len(words)}q", *words))

    failure = report[0]
    if failure == _Failure.NONE:
        return int(report[5])
    if failure == _Failure.BAD_BLOCK_LIST:
        raise BadBlockList
    if failure == _Failure.OUT_OF_MEMORY:
        raise MemoryError("flex_attention: the kernel could not allocate its working memory.")
    score, mask = lower(spec.program)
    mod = mask if failure == _Failure.MASK_FAULT else score
    assert mod is not None
    raise TorchRenderer(captures, torch.device("cpu")).fault_error(mod, report[1:5])


def _words(arguments: Iterable[Argument]) -> list[int]:
    words: list[int] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            words.append(argument.data_ptr())
            words += argument.shape
            words += argument.stride()
        elif isinstance(argument, Absent):
            words += [0] * (1 + 2 * argument.rank)
        elif isinstance(argument, float):
            words += _WORD.unpack(_DOUBLE.pack(argument))
        else:
            words.append(argument)
    return words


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
    if any(_span(tensor) > INT32_MAX for tensor in captures.tensors):
        return False
    facts = (
        (*extents[:3], extents[3] + TILE_KEYS),  # mods run to the end of the last tile
        tuple(captures.ints),
        tuple(tensor.shape for tensor in captures.tensors),
        tuple(_contents(tensor) for tensor in captures.tensors),
    )
    return all(fits_int32(mod, *facts) for mod in lower(program) if mod)


def _span(tensor: Tensor) -> int:
    """A bound on the offsets into a tensor, and into its contiguous gradient."""
    reach = sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return max(reach, tensor.numel())


def _contents(tensor: Tensor) -> Range:
    if tensor.is_floating_point() or tensor.dtype is torch.bool or not tensor.numel():
        return 0, 1
    low, high = tensor.aminmax()
    return int(low), int(high)
