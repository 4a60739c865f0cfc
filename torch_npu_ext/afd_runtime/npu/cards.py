"""Which card an exchange uses, and whether that card can send."""

import contextlib
import os
import re
from typing import Any

import torch

from torch_npu_ext.compat.torch_npu import cann_release

_NAMES_OF_A3 = "Ascend910_93"
_FIRST_CANN = 9
_DEFAULT_HCCL_BUFFER_MB = 200


def has_npu() -> bool:
    return hasattr(torch, "npu") and bool(torch.get_device_module("npu").is_available())


def chosen_card(op: str, device: torch.device | str) -> torch.device:
    """With its index, which is the current card's if `device` has none."""
    if not has_npu():
        raise RuntimeError(f"{op}: device is {device!r}, but torch_npu is missing or finds no NPU.")
    npu, index = torch.get_device_module("npu"), torch.device(device).index
    if index is None:
        return torch.device("npu", npu.current_device())
    if index >= (count := npu.device_count()):
        raise ValueError(f"{op}: device is {device!r}, but this process sees {count} NPUs.")
    return torch.device("npu", index)


def made_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """HCCL looks for a communicator on the current card, wherever the tensors are."""
    if device.type == "cpu":
        return contextlib.nullcontext()
    return torch.get_device_module("npu").device(device)


def current_stream(card: torch.device) -> Any:
    return torch.get_device_module("npu").current_stream(card)


def hccl_buffer_setting() -> str:
    """In MB, if it is a number."""
    return os.environ.get("HCCL_BUFFSIZE", str(_DEFAULT_HCCL_BUFFER_MB))


def obstacles_to_sending(card: torch.device) -> list[str]:
    """A sentence for each. A release of CANN that torch_npu cannot tell gets a chance."""
    found = []
    with made_current(card):
        chip = torch.get_device_module("npu").get_device_name(card)
    if not chip.startswith(_NAMES_OF_A3):
        found.append(f"the chip is an {chip}, but only an Atlas A3 has the sends")
    major = re.match(r"\d+", release := cann_release())
    if major and int(major[0]) < _FIRST_CANN:
        found.append(f"CANN is {release}, but the sends came with {_FIRST_CANN}.0")
    return found
