"""Builds the C++ kernels of the attention/FFN exchange, which are one library for all sizes."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_npu_ext.afd_runtime.cpu.structs import MIRRORED, SIZES
from torch_npu_ext.afd_runtime.transport.delivery import ENTRY_BYTES
from torch_npu_ext.jit.cache import load_library
from torch_npu_ext.jit.sources import SHARED_HEADERS, assert_mirrored, assert_size, header
from torch_npu_ext.jit.toolchain import host_toolchain
from torch_npu_ext.meta.afd import schedule_context as layout

DONE, PENDING, REFUSED = 0, 2, 3  # These are values of Outcome, in csrc/wait.h.
# A fused multiply-add would round differently from the device. This overrides the common flag.
EXTRA_FLAGS = ("-ffp-contract=off",)

_HEADERS = ("parcel", "wait", "schedulers", "fault", "rows", "sends", "receives")
_CONSTANTS = {
    "kReady": layout.READY,
    "kRecordHeadWords": layout.RECORD_HEAD_WORDS,
    "kInitialExpertId": layout.INITIAL_EXPERT_ID,
    "kTakenExpertId": layout.TAKEN_EXPERT_ID,
    "kLowestEmptyId": layout.LOWEST_EMPTY_ID,
    "kRunFlagOffset": layout.RUN_FLAG.offset,
    "kMicroBatchIdOffset": layout.ATTENTION.own["micro_batch_id"].offset,
    "kPollingIndexOffset": layout.FFN.own["polling_index"].offset,
    "kOutNumOffset": layout.FFN.own["out_num"].offset,
    "kEntryBytes": ENTRY_BYTES,
}


class Kernels(NamedTuple):
    """A `_turn` releases the GIL, and takes one turn of the wait if its op has one."""

    attention_turn: Callable[..., int]
    ffn_turn: Callable[..., int]
    route_tokens: Callable[..., int]
    tokens_turn: Callable[..., int]
    route_results: Callable[..., int]
    results_turn: Callable[..., int]
    count_taken_rows: Callable[..., int]
    batching_turn: Callable[..., int]
    combine_turn: Callable[..., int]
    replay_parcel: Callable[..., int]


def render_source() -> str:
    """The kernels without their Python entry points, so that a plain program can hold them."""
    return "\n".join(
        [
            '#define EXPORTED extern "C" __attribute__((visibility("default")))',
            "using Real = float;",
            *(f"constexpr int {name} = {value};" for name, value in _CONSTANTS.items()),
            *(header(SHARED_HEADERS, name) for name in ("simd", "storage")),
            *(header(__package__, name) for name in _HEADERS),
            *(line for struct in MIRRORED for line in assert_mirrored(struct)),
            *(assert_size(name, size) for name, size in SIZES.items()),
            f"static_assert(kDone == {DONE} && kPending == {PENDING} && kRefused == {REFUSED});",
        ]
    )


@functools.cache
def library() -> Kernels:
    toolchain = host_toolchain()._replace(extra_flags=EXTRA_FLAGS)
    loaded = load_library(render_source() + "\n" + header(__package__, "python"), toolchain)
    pointer, integer = ctypes.c_void_p, ctypes.c_int64

    def bind(name: str, pointers: int, integers: int, result: Any = ctypes.c_int) -> Any:
        arguments = [pointer] * pointers + [integer] * integers
        return ctypes.PYFUNCTYPE(result, *arguments)((name, loaded))

    replay = ctypes.CFUNCTYPE(ctypes.c_int, pointer, integer, pointer, integer)
    return Kernels(
        attention_turn=bind("attention_turn", 3, 3),
        ffn_turn=bind("ffn_turn", 3, 4),
        route_tokens=bind("route_tokens", 1, 0),
        tokens_turn=bind("tokens_turn", 1, 2),
        route_results=bind("route_results", 1, 0),
        results_turn=bind("results_turn", 1, 0),
        count_taken_rows=bind("count_taken_rows", 1, 1, integer),
        batching_turn=bind("batching_turn", 1, 2),
        combine_turn=bind("combine_turn", 1, 2),
        replay_parcel=replay(("replay_parcel", loaded)),
    )
