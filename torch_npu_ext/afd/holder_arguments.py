"""Checks what a holder is given: the vendor's rules, and ours for tensors and devices."""

import importlib.util
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.afd_runtime.transport.group import WindowGroup, group_around
from torch_npu_ext.meta.afd import schedule_context as layout
from torch_npu_ext.meta.afd.schedule_context import ALIGNMENT, WORD_BYTES, ContextFields
from torch_npu_ext.meta.afd.schedulers import DEVICES, refuse

HOLDER = "ScheduleContextHolder"

_TOKEN_SIZES = ("attn_to_ffn_token_size", "ffn_to_attn_token_size")
_LARGEST_U32, _LARGEST_U64 = 2**32 - 1, 2**64 - 1


class Window(NamedTuple):
    address: int
    size: int
    storage: torch.UntypedStorage | None  # None for a bare address
    device: torch.device


def checked_sizes(arguments: Mapping[str, Any]) -> ContextFields:
    sizes = {name: _integer(name, value) for name, value in arguments.items()}
    for name, value in sizes.items():
        if name == "schedule_mode":
            if value not in layout.SIDES:
                refuse(HOLDER, name, value, "it must be 0 (FFN) or 1 (attention)")
        elif name in _TOKEN_SIZES:
            if value % ALIGNMENT or not 0 <= value <= _LARGEST_U32:
                refuse(HOLDER, name, value, f"it must be a multiple of {ALIGNMENT} in [0, 2**32)")
        elif not 1 <= value <= _LARGEST_U32:
            refuse(HOLDER, name, value, f"it must be from 1 to {_LARGEST_U32}")
    return ContextFields(**sizes)


def checked_window(sizes: ContextFields, window: Any, size: Any, device: Any) -> Window:
    name = f"{layout.SIDES[sizes.schedule_mode].name}_window"
    size = _integer(f"{name}_size", size)
    if isinstance(window, Tensor):
        found = _tensor_window(name, window, size, device)
    else:
        if not 0 < (address := _integer(name, window)) <= _LARGEST_U64:
            rule = f"schedule_mode {sizes.schedule_mode} needs a tensor or an address there"
            refuse(HOLDER, name, address, rule)
        found = Window(address, size, None, _device_of_address(name, address, device))
    info_bytes = layout.token_info_bytes(sizes)
    if info_bytes > _LARGEST_U64:
        refuse(HOLDER, "the size of the token info", info_bytes, "it must fit in 64 bits")
    if found.size <= (data_start := layout.aligned(info_bytes)):
        rule = f"it must be above {data_start}, where the token data starts"
        refuse(HOLDER, f"{name}_size", found.size, rule)
    if not found.address:
        refuse(HOLDER, f"the address of {name}", 0, "it must be a tensor with memory of its own")
    if found.address + found.size > _LARGEST_U64:
        rule = f"its {found.size} bytes must end within 64-bit addresses"
        refuse(HOLDER, name, hex(found.address), rule)
    if found.device.type == "cpu" and found.address % WORD_BYTES:
        rule = f"it must be a multiple of {WORD_BYTES}, so that flags can be read atomically"
        refuse(HOLDER, f"the address of {name}", hex(found.address), rule)
    return found


def checked_group(sizes: ContextFields, window: Window) -> WindowGroup | None:
    """The group whose peers write to this window, if it comes from `open_windows`."""
    group = group_around(window.address, window.device.type)
    if group is not None and (offset := window.address - group.address):
        name = (
            f"the offset of {layout.SIDES[sizes.schedule_mode].name}_window in its group's window"
        )
        refuse(HOLDER, name, offset, "it must be 0, since that is where peers write")
    return group


def _tensor_window(name: str, window: Tensor, size: int, device: Any) -> Window:
    if window.device.type not in DEVICES:
        refuse(HOLDER, f"the device of {name}", window.device, "it must be the CPU or an NPU")
    if device is not None:
        asked = torch.device(device)
        if asked.type != window.device.type or asked.index not in (None, window.device.index or 0):
            refuse(HOLDER, "device", asked, f"{name} is on {window.device}. Leave device out")
    if not window.is_contiguous():
        refuse(HOLDER, f"the stride of {name}", window.stride(), "it must be contiguous")
    storage = window.untyped_storage()
    stored = storage.nbytes() - int(window.storage_offset()) * window.element_size()
    if (size := size or window.nbytes) > (available := min(window.nbytes, stored)):
        refuse(HOLDER, f"{name}_size", size, f"the tensor has {available} bytes")
    return Window(window.data_ptr(), size, storage, window.device)


def _device_of_address(name: str, address: int, device: Any) -> torch.device:
    kind = "npu" if device is None else str(device).partition(":")[0]
    if kind not in DEVICES:
        refuse(HOLDER, "device", device, "it must be the CPU or an NPU")
    if kind == "npu":
        if importlib.util.find_spec("torch_npu") is None:
            rule = (
                "there is no torch_npu to reach it. For CPU memory, pass a tensor or device='cpu'"
            )
            refuse(HOLDER, name, f"the NPU address {address:#x}", rule)
        importlib.import_module("torch_npu")  # teaches torch the device's name
    return torch.device("npu" if device is None else device)


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{HOLDER}: {name} is {value!r}, but it must be an integer.") from None
