"""Checks that the four data ops share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu_ext.meta.afd.schedulers import DEVICES, refuse

HALVES = (torch.float16, torch.bfloat16)
INT32, FLOAT32 = (torch.int32,), (torch.float32,)


def check_device(op: str, name: str, tensor: Tensor) -> torch.device:
    if not (tensor.is_cpu or tensor.is_meta or tensor.device.type in DEVICES):
        refuse(op, f"the device of {name}", tensor.device, "it must be the CPU or an NPU")
    return tensor.device


def check_tensor(
    op: str,
    name: str,
    tensor: Tensor,
    dtypes: Sequence[torch.dtype],
    shape: tuple[int | str, ...],
    device: torch.device,
) -> None:
    """A name in `shape` stands for any size."""
    if tensor.dtype not in dtypes:
        rule = f"it must be {' or '.join(map(str, dtypes))}"
        refuse(op, f"the dtype of {name}", tensor.dtype, rule)
    if tensor.device != device:
        refuse(op, f"the device of {name}", tensor.device, f"it must be {device}")
    sizes = tensor.shape
    if len(sizes) == len(shape):
        for size, wanted in zip(sizes, shape, strict=True):
            if type(wanted) is not str and size != wanted:
                break
        else:
            return
    rule = f"it must be [{', '.join(map(str, shape))}]"
    refuse(op, f"the shape of {name}", list(sizes), rule)


def check_choice(op: str, name: str, value: int, choices: Sequence[int]) -> None:
    if value not in choices:
        refuse(op, name, value, f"it must be {' or '.join(map(str, choices))}")


def check_range(op: str, name: str, value: int, lowest: int, highest: int) -> None:
    if not lowest <= value <= highest:
        refuse(op, name, value, f"it must be from {lowest} to {highest}")


def check_sizes(op: str, name: str, sizes: Sequence[int], meaning: Sequence[str]) -> None:
    if len(sizes) != len(meaning) or min(sizes) < 1:
        refuse(op, name, list(sizes), f"it must be the positive sizes [{', '.join(meaning)}]")
