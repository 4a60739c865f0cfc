"""Loads a kernel, packs its arguments as call_layout.py describes, and calls it."""

import array
import ctypes
import functools
import math
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.cpu import signals
from torch_npu_ext.cpu.call_layout import (
    TILE_KEYS,
    WORD_BYTES,
    Failure,
    KernelSpec,
    Report,
    members,
)
from torch_npu_ext.cpu.source import ENTRY_POINT, render_source
from torch_npu_ext.jit.cache import load_library
from torch_npu_ext.jit.toolchain import host_toolchain
from torch_npu_ext.mods.graph import Captures, Program
from torch_npu_ext.mods.lowering import lower
from torch_npu_ext.mods.ranges import INT32_MAX, Range, fits_int32, int32_limit
from torch_npu_ext.mods.torch_renderer import TorchRenderer, readable

_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")


# By the path of the member. One that is left out is zero, or a null View.
KernelArguments = Mapping[str, Tensor | int | float]


class BadBlockList(Exception):
    """The kernel met a count or an index that is out of range."""


class PackedArguments:
    """A kernel's arguments, all but the addresses of its tensors, which each run fills in."""

    __slots__ = ("_address_slots", "_may_last", "_starts", "_words", "spec")

    def __init__(
        self,
        spec: KernelSpec,
        words: "array.array[int]",
        address_slots: list[tuple[int, int]],
        starts: dict[str, int],
        pairs: int,
    ) -> None:
        """`starts` has the first word of each tensor member, and of the captures."""
        self.spec, self._words = spec, words
        self._address_slots, self._starts = address_slots, starts
        self._may_last = pairs >= signals.PAIRS_WORTH_WATCHING

    def resized(
        self, views: Mapping[str, Sequence[int]], captures: Captures, pairs: int
    ) -> "PackedArguments":
        """A copy with other captures, and with other sizes and strides for these members."""
        words, starts = self._words[:], self._starts
        for path, view in views.items():
            _words_of(len(view)).pack_into(words, WORD_BYTES * (starts[path] + 1), *view)
        if any(captures):
            _pack_captures(words, starts["captures"], captures)
        return PackedArguments(self.spec, words, self._address_slots, starts, pairs)

    def run(self, addresses: Sequence[int], captures: Captures) -> int:
        """Runs the kernel on torch's threads, without the GIL. Returns its count of score pairs.

        `addresses` are those of the tensor members, in their order, then of the captured tensors.
        """
        report = Report()
        words = self._words[:]
        words[1], words[2] = torch.get_num_threads(), ctypes.addressof(report)
        if self._may_last:
            words[3] = signals.interpreter_address()
        for position, slot in self._address_slots:
            words[slot] = addresses[position]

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


def pack(
    spec: KernelSpec, arguments: KernelArguments, captures: Captures, pairs: int
) -> PackedArguments:
    """`pairs` counts all the call's pairs of a query and a key, visible or not."""
    # Every member in its place, with zeros for those that are left out.
    in_order: dict[str, Any] = {**_zeroed_members(spec), **arguments}
    assert len(in_order) == len(_zeroed_members(spec)), "a path is misspelt"
    starts: dict[str, int] = {}
    words = [openmp_entry(), 0, 0, 0]
    for path, argument in in_order.items():
        if type(argument) is tuple:
            words += argument
        elif isinstance(argument, Tensor):
            starts[path] = len(words)
            words += (0, *argument.shape, *argument.stride())
        else:
            words.append(_bits_of(argument) if isinstance(argument, float) else argument)
    address_slots = [*starts.values()]
    starts["captures"] = len(words)
    for tensor in captures.tensors:
        address_slots.append(len(words))
        words += (0,) * (1 + 2 * max(tensor.dim(), 1))
    words += (0,) * (len(captures.ints) + len(captures.floats) + 2)
    packed = array.array("q", _words_of(len(words)).pack(*words))
    _pack_captures(packed, starts["captures"], captures)
    return PackedArguments(spec, packed, [*enumerate(address_slots)], starts, pairs)


def _pack_captures(words: "array.array[int]", start: int, captures: Captures) -> None:
    tensors, ints, floats = captures
    integers: list[int] = []
    for tensor in tensors:
        integers += (0, *(tensor.shape or (1,)), *(readable(tensor).stride() or (0,)))
    integers += (*ints, 0)
    _words_of(len(integers), len(floats)).pack_into(words, WORD_BYTES * start, *integers, *floats)


@functools.cache
def _words_of(integers: int, floats: int = 0) -> struct.Struct:
    return struct.Struct(f"{integers}q{floats}d")


@functools.cache
def _zeroed_members(spec: KernelSpec) -> dict[str, tuple[int, ...]]:
    return {member.path: (0,) * member.words for member in members(spec)}


def _bits_of(number: float) -> int:
    return int(_WORD.unpack(_DOUBLE.pack(number))[0])


def launch(spec: KernelSpec, arguments: KernelArguments, captures: Captures, pairs: int) -> int:
    given = [arguments.get(path) for path in _zeroed_members(spec)]
    tensors = [*(m for m in given if isinstance(m, Tensor)), *map(readable, captures.tensors)]
    return pack(spec, arguments, captures, pairs).run([*map(Tensor.data_ptr, tensors)], captures)


@functools.cache
def kernel_function(spec: KernelSpec) -> Callable[[bytes], None]:
    function = load_library(render_source(spec), host_toolchain())[ENTRY_POINT]
    function.argtypes = [ctypes.c_char_p]
    function.restype = None
    return function


@functools.cache
def openmp_entry() -> int:
    """The address of GOMP_parallel in torch's OpenMP runtime, or 0 if it has none."""
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        if entry := getattr(ctypes.CDLL(str(path)), "GOMP_parallel", None):
            return ctypes.cast(entry, ctypes.c_void_p).value or 0
    return 0


def thread_pool_name() -> str:
    return "torch's OpenMP pool" if openmp_entry() else "pthreads"


def integers_fit_32_bits(
    program: Program, captures: Captures, extents: tuple[int, int, int, int]
) -> bool:
    """`extents` are the numbers of batch entries, heads, queries and keys."""
    tensors = [(t.shape, t.stride(), _integer_range(t)) for t in captures.tensors]
    room = room_for_contents(program, captures, extents)
    if room >= 0 and all(-room <= low and high <= room for _, _, (low, high) in tensors):
        return True
    return _fit_32_bits(program, extents, tuple(captures.ints), *tensors)


def room_for_contents(program: Program, captures: Captures, extents: Sequence[int]) -> int:
    """32 bits will do if no captured tensor holds an integer of greater magnitude, or else -1.

    Unlike the exact proof, this costs little for sizes and numbers that are new.
    """
    limit = _int32_limit(program)
    if max(extents) + TILE_KEYS > limit:
        return -1
    for number in captures.ints:
        if abs(number) > limit:
            return -1
    for tensor in captures.tensors:
        shape = tensor.shape
        if shape and (max(shape) > limit or _span(shape, tensor.stride()) > INT32_MAX):
            return -1
    return limit


@functools.lru_cache(maxsize=1024)
def _int32_limit(program: Program) -> int:
    return min((int32_limit(mod) for mod in lower(program) if mod), default=INT32_MAX)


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
    reach = sum(map(operator.mul, shape, strides))
    return max(reach, math.prod(shape))


def has_integers(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.dtype is torch.bool)


def magnitude(integers: Tensor) -> int:
    """The greatest in a tensor that is not empty."""
    if integers.numel() == 1:  # A position, mostly. Reading it is ten times quicker.
        return abs(int(integers.item()))
    low, high = integers.aminmax()
    return max(-int(low), int(high))


def _integer_range(tensor: Tensor) -> Range:
    if not has_integers(tensor) or not tensor.numel():
        return 0, 1
    low, high = tensor.aminmax()
    return int(low), int(high)
