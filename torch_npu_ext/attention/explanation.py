"""explain: the route that a call would take, and how much of the score matrix it would compute."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

from torch_npu_ext import _torch_private
from torch_npu_ext.attention.arguments import Operands, check_outputs_wanted, prepare
from torch_npu_ext.attention.flex import op_arguments, python_call
from torch_npu_ext.meta.flex_attention import checked_call
from torch_npu_ext.mods.recording import OutsideClosedSet
from torch_npu_ext.mods.tracer import Mod
from torch_npu_ext.ops import ascend
from torch_npu_ext.ops.library import autocast_input
from torch_npu_ext.ops.routes import KERNELS, Route, plan_route
from torch_npu_ext.portable import python_attention


@dataclass(frozen=True)
class Explanation:
    """`computed_share` is the part of the B * H * Sq * Skv scores that forward computes."""

    route: str
    reason: str
    computed_share: float

    def __str__(self) -> str:
        return (
            f"route {self.route}: {self.reason}; "
            f"computes {self.computed_share:.1%} of the score pairs"
        )


@_torch_private.never_compiled
def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
    mask_mod: Mod | None = None,
) -> Explanation:
    """Takes flex_attention's arguments. The route's own kernel counts the pairs, computing none."""
    check_outputs_wanted(return_lse, return_aux)
    mask_mod, operands = prepare(
        query, key, value, block_mask, scale, enable_gqa, kernel_options, mask_mod, return_aux
    )
    query, key, value = map(autocast_input, operands[:3])
    operands = operands._replace(query=query, key=key, value=value)
    total = math.prod(query.shape[:3]) * key.shape[2]
    route, pairs = _route_and_pairs(score_mod, mask_mod, operands)
    return Explanation(route.name, route.reason, pairs / total if total else 0.0)


def _route_and_pairs(
    score_mod: Mod | None, mask_mod: Mod | None, operands: Operands
) -> tuple[Route, int]:
    device = operands.query.device
    try:
        args = op_arguments(score_mod, mask_mod, operands)
    except OutsideClosedSet as outside:
        python = python_call(score_mod, mask_mod, operands)
        route = plan_route(device, operands.route, str(outside))
        is_empty = 0 in (*python.query.shape[:3], python.key.shape[2])
        with torch.no_grad():
            return route, 0 if is_empty else python_attention.count_pairs(python)
    if _torch_private.may_be_differentiated(args.differentiable):
        args = args.for_training(learned=any(tensor.requires_grad for tensor in args.tensors))
    call = checked_call(args)
    with torch.no_grad():
        if device.type == "npu":
            return ascend.explain(call, args)
        route = plan_route(device, operands.route)
        return route, 0 if 0 in call.extents else KERNELS[route.name].count_pairs(call)
