"""What depends on the kind of Ascend chip."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.arguments import is_on_npu
from torch_npu_ext.meta.attention.flex_attention import FLOAT8_DTYPES

_NAMES_OF_950 = ("Ascend950", "Ascend910_95")


class TrainingOps(NamedTuple):
    forward: Any
    backward: Any


@functools.cache
def _is_950(device: torch.device) -> bool:
    return bool(torch.get_device_module("npu").get_device_name(device).startswith(_NAMES_OF_950))


def check_float8(op: str, key: Tensor, value: Tensor) -> None:
    for name, tensor in (("key", key), ("value", value)):
        if tensor.dtype in FLOAT8_DTYPES and is_on_npu(tensor) and not _is_950(tensor.device):
            raise TypeError(
                f"{op}: {name} is {tensor.dtype}, which of the Ascend chips only the 950 can "
                "convert. Keep it in float16 or bfloat16."
            )


def training_ops(device: torch.device) -> TrainingOps:
    """The vendor's attention, chosen as its own SDPA does: the `_v3` ops raise on the 950."""
    ops = torch.ops.npu
    if _is_950(device):
        return TrainingOps(forward=ops.npu_fusion_attention, backward=ops.npu_fusion_attention_grad)
    return TrainingOps(
        forward=ops.npu_fusion_attention_v3, backward=ops.npu_fusion_attention_grad_v3
    )
