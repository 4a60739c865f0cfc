"""What depends on the kind of Ascend chip."""

import functools
from typing import Any, NamedTuple

import torch

_NAMES_OF_950 = ("Ascend950", "Ascend910_95")


class TrainingOps(NamedTuple):
    forward: Any
    backward: Any


@functools.cache
def training_ops(device: torch.device) -> TrainingOps:
    """The vendor's attention, chosen as its own SDPA does: the `_v3` ops raise on the 950."""
    ops = torch.ops.npu
    if torch.get_device_module("npu").get_device_name(device).startswith(_NAMES_OF_950):
        return TrainingOps(forward=ops.npu_fusion_attention, backward=ops.npu_fusion_attention_grad)
    return TrainingOps(
        forward=ops.npu_fusion_attention_v3, backward=ops.npu_fusion_attention_grad_v3
    )
