"""Lets torch's own flex_attention take `npu` tensors, also under autocast.

Some torch_npu releases do this themselves. Each gap is probed, and only a gap is filled. The
private APIs of torch's flex_attention stay in this file.
"""

import functools
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention as forward_op
from torch._higher_order_ops.flex_attention import flex_attention_backward as backward_op
from torch.nn.attention import flex_attention as torch_flex

from torch_npu_ext import _torch_private
from torch_npu_ext.ops.library import autocast_input

_AUTOCAST = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]


class _AutocastKernel:
    """Without a kernel at the device's autocast key, a higher-order op raises under autocast."""

    def __init__(self, op: Any, cast_first: int) -> None:
        self.name = f"npu autocast of torch's {op.name()}"
        self._op, self._cast_first = op, cast_first

    def __call__(self, *args: Any) -> Any:
        inputs = [autocast_input(tensor) for tensor in args[: self._cast_first]]
        with _torch_private.without_dispatch_key(_AUTOCAST.name):
            return self._op(*inputs, *args[self._cast_first :])

    def is_needed(self) -> bool:
        falls_through = not self._op.non_fallthrough_keys.has(_AUTOCAST)
        return not (falls_through or self._op.has_kernel_for_dispatch_key(_AUTOCAST))

    def is_installed(self) -> bool:
        return self._op.py_kernels.get(_AUTOCAST) is self

    def install(self) -> None:
        self._op.py_impl(_AUTOCAST)(self)

    def uninstall(self) -> None:
        del self._op.py_kernels[_AUTOCAST]
        self._op._dispatch_cache.clear()


class _DeviceCheck:
    """torch's check rejects each device that it does not list."""

    name = "npu in the device check of torch's flex_attention"

    def __init__(self) -> None:
        self._ours: Any = None

    def is_needed(self) -> bool:
        # A real tensor would initialise the device.
        on_npu: Any = SimpleNamespace(device=torch.device("npu", 0), requires_grad=False)
        try:
            torch_flex._validate_device(on_npu, on_npu, on_npu)
        except ValueError:
            return True
        return False

    def is_installed(self) -> bool:
        return torch_flex._validate_device is self._ours

    def install(self) -> None:
        found = torch_flex._validate_device

        @functools.wraps(found)
        def validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
            # torch has already checked that the three share a device.
            if query.device.type != "npu":
                found(query, key, value)

        torch_flex._validate_device = self._ours = validate_device

    def uninstall(self) -> None:
        torch_flex._validate_device = self._ours.__wrapped__


_PATCHES: tuple[_AutocastKernel | _DeviceCheck, ...] = (
    _AutocastKernel(forward_op, cast_first=3),  # query, key and value, but no captured tensor
    _AutocastKernel(backward_op, cast_first=0),  # what forward saved is already cast
    _DeviceCheck(),
)


def install_with_torch_npu() -> None:
    """Waits until torch_npu is fully imported, so that its own patches come first."""

    def on_import(_torch_npu: ModuleType) -> None:
        install()

    wrapt.register_post_import_hook(on_import, "torch_npu")


def install() -> None:
    for patch in _PATCHES:
        if patch.is_needed():
            patch.install()


def uninstall() -> None:
    """Leaves alone whatever someone else has put in place, before us or since."""
    for patch in _PATCHES:
        if patch.is_installed():
            patch.uninstall()


def states() -> dict[str, str]:
    return {patch.name: _state(patch) for patch in _PATCHES}


def _state(patch: _AutocastKernel | _DeviceCheck) -> str:
    if not hasattr(torch, "npu"):
        return "waits for torch_npu"
    if patch.is_installed():
        return "installed"
    return "missing" if patch.is_needed() else "not needed, already provided"
