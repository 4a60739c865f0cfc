"""Lets torch's own flex_attention take `npu` tensors, also under autocast.

Some torch_npu releases do this themselves. Each gap is probed, and only a gap is filled.
"""

import functools
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import wrapt
from torch import Tensor

from torch_npu_ext.compat import torch_flex
from torch_npu_ext.compat.dispatcher import without_dispatch_key
from torch_npu_ext.ops.library import autocast_input


class _AutocastKernel:
    """Without a kernel at the device's autocast key, a higher-order op raises under autocast."""

    def __init__(self, op: Any, cast_first: int) -> None:
        self.name = f"npu autocast of torch's {op.name()}"
        self._op, self._cast_first = op, cast_first

    def __call__(self, *args: Any) -> Any:
        inputs = [autocast_input(tensor) for tensor in args[: self._cast_first]]
        with without_dispatch_key(torch_flex.NPU_AUTOCAST.name):
            return self._op(*inputs, *args[self._cast_first :])

    def is_needed(self) -> bool:
        return not torch_flex.handles_npu_autocast(self._op)

    def is_installed(self) -> bool:
        return torch_flex.npu_autocast_kernel(self._op) is self

    def install(self) -> None:
        torch_flex.add_npu_autocast_kernel(self._op, self)

    def uninstall(self) -> None:
        torch_flex.remove_npu_autocast_kernel(self._op)


class _DeviceCheck:
    """torch's check rejects each device that it does not list."""

    name = "npu in the device check of torch's flex_attention"

    def __init__(self) -> None:
        self._ours: Any = None

    def is_needed(self) -> bool:
        # A real tensor would initialise the device.
        on_npu: Any = SimpleNamespace(device=torch.device("npu", 0), requires_grad=False)
        try:
            torch_flex.device_check()(on_npu, on_npu, on_npu)
        except ValueError:
            return True
        return False

    def is_installed(self) -> bool:
        return torch_flex.device_check() is self._ours

    def install(self) -> None:
        found = torch_flex.device_check()

        @functools.wraps(found)
        def validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
            # torch has already checked that the three share a device.
            if query.device.type != "npu":
                found(query, key, value)

        self._ours = validate_device
        torch_flex.set_device_check(validate_device)

    def uninstall(self) -> None:
        torch_flex.set_device_check(self._ours.__wrapped__)


_PATCHES: tuple[_AutocastKernel | _DeviceCheck, ...] = (
    # Forward casts query, key and value. Backward gets them as forward saved them, already cast.
    _AutocastKernel(torch_flex.FORWARD_OP, cast_first=3),
    _AutocastKernel(torch_flex.BACKWARD_OP, cast_first=0),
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
