"""Builds the C++ kernels of the attention/FFN exchange, which are one library for all sizes."""

import ctypes
import functools
from collections.abc import Callable
from importlib import resources
from typing import NamedTuple

from torch_npu_ext.jit.cache import load_library
from torch_npu_ext.jit.toolchain import host_toolchain
from torch_npu_ext.meta import schedule_context as layout

PENDING = 2  # Outcome in afd_wait.h

_HEADERS = ("afd_wait.h", "afd_schedulers.h")
_CONSTANTS = {
    "kReady": layout.READY,
    "kRecordHeadWords": layout.RECORD_HEAD_WORDS,
    "kTakenExpertId": layout.TAKEN_EXPERT_ID,
    "kRunFlagOffset": layout.RUN_FLAG.offset,
    "kMicroBatchIdOffset": layout.ATTENTION.own["micro_batch_id"].offset,
    "kPollingIndexOffset": layout.FFN.own["polling_index"].offset,
    "kOutNumOffset": layout.FFN.own["out_num"].offset,
}


class Kernels(NamedTuple):
    """Each takes one turn of a wait, and releases the GIL meanwhile."""

    attention: Callable[..., int]
    ffn: Callable[..., int]


def _header(name: str) -> str:
    return (resources.files("torch_npu_ext.cpu") / "csrc" / name).read_text("utf-8")


def render_source() -> str:
    """The part that needs no Python."""
    return "\n".join(
        [
            '#define EXPORTED extern "C" __attribute__((visibility("default")))',
            *(f"constexpr int {name} = {value};" for name, value in _CONSTANTS.items()),
            *map(_header, _HEADERS),
        ]
    )


@functools.cache
def library() -> Kernels:
    loaded = load_library(render_source() + _header("afd_python.h"), host_toolchain())

    def bind(name: str, integers: int) -> Callable[..., int]:
        arguments = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * integers
        return ctypes.PYFUNCTYPE(ctypes.c_int, *arguments)((name, loaded))

    return Kernels(bind("attention_turn", 3), bind("ffn_turn", 4))
