"""The struct that each kernel takes, member by member. It is packed and checked from this table."""

import ctypes
import enum
import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch_npu_ext.jit.sources import assert_member, assert_mirrored, assert_size
from torch_npu_ext.mods.graph import Program

TILE_KEYS = 128
WORD_BYTES = 8  # Every pointer, integer and float in a call has this size.


class KernelSpec(NamedTuple):
    """All that a kernel is specialised on. Sizes, strides and captured values are not."""

    kind: Literal["forward", "backward", "classify"]
    program: Program
    dtype: str
    integers_fit_32_bits: bool
    differentiated: tuple[int, ...] = ()
    is_ragged: bool = False
    drops: bool = False
    key_dtype: str | None = None  # None for that of the query
    value_dtype: str | None = None


class Failure(enum.IntEnum):
    MASK_FAULT = 1
    SCORE_FAULT = 2
    BAD_BLOCK_LIST = 3
    OUT_OF_MEMORY = 4


class Report(ctypes.Structure):
    _fields_ = (
        ("failure", ctypes.c_int64),
        ("position", ctypes.c_int64 * 4),
        ("pairs", ctypes.c_int64),
        ("raised", ctypes.c_void_p * 3),
        ("next_poll_ns", ctypes.c_int64),
    )


class Interpreter(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_void_p)
        for name in ("take_gil", "release_gil", "run_handlers", "fetch_error", "main_thread")
    )


class Member(NamedTuple):
    """A View of this rank, which is an address, sizes and strides. With no rank, it is one word."""

    path: str
    rank: int | None = None

    @property
    def words(self) -> int:
        return 1 if self.rank is None else 1 + 2 * max(self.rank, 1)


RUNTIME = tuple(
    Member(f"runtime.{name}") for name in ("parallel", "threads", "report", "interpreter")
)
# In the order of meta/attention/block_lists.py.
BLOCK_LISTS = tuple(
    Member(f"attention.{blocks}.{name}", rank)
    for blocks in ("partial", "full")
    for name, rank in (("counts", 3), ("indices", 4))
)
_ATTENTION = (
    *(Member(f"attention.{name}", 4) for name in ("query", "key", "value")),
    *BLOCK_LISTS,
    *(Member(f"attention.{name}") for name in ("q_block", "kv_block", "scale")),
    *(Member(f"attention.dropout.{name}") for name in ("seed", "offset", "threshold", "factor")),
    Member("attention.sequences", 1),
    Member("attention.by_cost", 1),
    Member("attention.pages", 2),
)
_OWN_MEMBERS = {
    "forward": (
        *_ATTENTION,
        Member("out", 4),
        *(Member(name, 3) for name in ("lse", "row_max", "row_sum")),
        Member("most_splits"),
    ),
    "backward": (
        *_ATTENTION,
        Member("grad_out", 4),
        Member("out", 4),
        *(Member(name, 3) for name in ("grad_lse", "row_max", "row_sum")),
        Member("row_terms", 4),
        Member("query_sums", 5),
        Member("grad_query", 4),
        Member("grad_key", 4),
        Member("grad_value", 4),
        Member("kv_batches"),
        Member("splits"),
        Member("tasks"),
        Member("tasks_own_heads"),
    ),
    "classify": (Member("states", 4), *map(Member, ("queries", "keys", "q_block", "kv_block"))),
}


@functools.cache
def members(spec: KernelSpec) -> tuple[Member, ...]:
    """Those that a caller passes by name. They lie between the runtime and the captures."""
    if spec.kind != "backward":
        return _OWN_MEMBERS[spec.kind]
    ranks = {slot: spec.program.tensors[slot].rank + 1 for slot in spec.differentiated}
    gradients = [Member(f"capture_gradients.t{slot}", rank) for slot, rank in ranks.items()]
    return *_OWN_MEMBERS[spec.kind], *gradients, Member("capture_gradients.unused")


def layout_assertions(spec: KernelSpec) -> Iterator[str]:
    """C++ that compiles only if the kernel's structs and constants are as this module has them."""
    struct, program, offset = f"{spec.kind.title()}Call", spec.program, 0
    tensors = [Member(f"captures.t{slot}", t.rank) for slot, t in enumerate(program.tensors)]
    words = {member.path: member.words for member in (*RUNTIME, *members(spec), *tensors)}
    # Each array has a spare element, because C++ has no empty arrays.
    words |= {"captures.ints": program.int_count + 1, "captures.floats": program.float_count + 1}
    for path, count in words.items():
        yield assert_member(struct, path, offset, WORD_BYTES * count)
        offset += WORD_BYTES * count
    yield assert_size(struct, offset)
    yield "using AnyView = View<Real, 2>;"
    for part, first, count in (("data", 0, 1), ("size", 1, 2), ("stride", 3, 2)):
        yield assert_member("AnyView", part, WORD_BYTES * first, WORD_BYTES * count)
    yield from assert_mirrored(Report)
    yield from assert_mirrored(Interpreter)
    for failure in Failure:
        yield f"static_assert(k{failure.name.title().replace('_', '')} == {failure.value});"
    yield f"static_assert(kTileKeys == {TILE_KEYS});"
