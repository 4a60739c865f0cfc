"""Builds the C++ kernels of the attention/FFN exchange, which are one library for all sizes."""

import ctypes
import functools
from importlib import resources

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


def render_source() -> str:
    folder = resources.files("torch_npu_ext.cpu") / "csrc"
    return "\n".join(
        [
            '#define EXPORTED extern "C" __attribute__((visibility("default")))',
            *(f"constexpr int {name} = {value};" for name, value in _CONSTANTS.items()),
            *((folder / header).read_text("utf-8") for header in _HEADERS),
        ]
    )


@functools.cache
def library() -> ctypes.CDLL:
    """ctypes releases the GIL around each call."""
    loaded = load_library(render_source(), host_toolchain())
    loaded.schedule_attention.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 3
    loaded.schedule_ffn.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 4
    return loaded
