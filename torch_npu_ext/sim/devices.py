"""The devices of the simulated server, and what a launch on one of them waits for."""

import contextlib
import ctypes
import functools
from collections.abc import Iterable
from typing import Any

import torch

from torch_npu_ext.sim import cann


def _npu() -> Any:
    return torch.get_device_module("npu")


def current() -> int:
    return int(_npu().current_device())


def chosen(index: int | None) -> contextlib.AbstractContextManager[object]:
    """Makes a device the current one, as torch does around each op."""
    return contextlib.nullcontext() if index in (None, current()) else _npu().device(index)


def require_current(what: str, tensors: Iterable[torch.Tensor]) -> None:
    """A GE graph or a Triton kernel runs on the current device, wherever its operands are."""
    for tensor in tensors:
        if tensor.device.type == "npu" and tensor.device.index != current():
            raise RuntimeError(
                f"{what} runs on the current device, npu:{current()}, but got a tensor on "
                f"{tensor.device}. Call torch.npu.set_device first."
            )


@functools.cache
def _is_behind() -> ctypes.c_bool:
    return ctypes.c_bool.in_dll(cann.runtime(), "sim_is_behind")


def catch_up(index: int | None = None) -> None:
    """Waits for the collectives that are ahead on the current stream. Raises if one has failed."""
    if _is_behind():
        stream = _npu().current_stream(index)
        # This reads the handle past the property that counts the user's reads.
        handle = super(type(stream), stream).npu_stream
        cann.check(cann.runtime().sim_catch_up(ctypes.c_void_p(handle)))
