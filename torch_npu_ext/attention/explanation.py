"""explain: the route that a call would take, and how much of the score matrix it would compute."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

from torch_npu_ext.attention.arguments import Operands, check_outputs_wanted, prepare
from torch_npu_ext.attention.flex import choose_for_python, op_arguments, python_call
from torch_npu_ext.compat.autograd import may_be_differentiated
from torch_npu_ext.compat.tracing import never_compiled
from torch_npu_ext.meta.attention.arguments import is_on_npu
from torch_npu_ext.meta.attention.routes import has_no_pairs
from torch_npu_ext.mods.recording import OutsideClosedSet
from torch_npu_ext.mods.tracer import Mod
from torch_npu_ext.ops.attention.jobs import choose_route, eager_job
from torch_npu_ext.ops.attention.routes import Choice, Declined
from torch_npu_ext.portable.python import attention as python_attention

EAGER, TORCHAIR, INDUCTOR = MODES = ("eager", "torchair", "inductor")


@dataclass(frozen=True)
class Explanation:
    """`route` is the family, such as "fused", and `exact_route` the route within it.

    `computed_share` is the part of the B * H * Sq * Skv scores that forward computes. `declined`
    has an entry for each cheaper route that was tried.
    """

    route: str
    reason: str
    computed_share: float
    exact_route: str
    declined: tuple[Declined, ...]

    def __str__(self) -> str:
        chosen = (
            f"route {self.exact_route}: {self.reason}; "
            f"computes {self.computed_share:.1%} of the score pairs"
        )
        return "\n".join([chosen, *(f"  not {d.route}: {d.reason}" for d in self.declined)])


@never_compiled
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
    mode: str = EAGER,
) -> Explanation:
    """Takes flex_attention's arguments. The route counts the pairs, and computes none.

    With `mode` as "torchair" or "inductor" it answers for a graph with static shapes that gets
    these arguments. Nothing is compiled.
    """
    check_outputs_wanted(return_lse, return_aux)
    mask_mod, operands = prepare(
        query,
        key,
        value,
        block_mask=block_mask,
        scale=scale,
        enable_gqa=enable_gqa,
        kernel_options=kernel_options,
        mask_mod=mask_mod,
        return_aux=return_aux,
    )
    if mode not in MODES:
        raise ValueError(f"explain: mode is {mode!r}. Choose one of {', '.join(map(repr, MODES))}.")
    if mode == TORCHAIR and not is_on_npu(query):
        raise ValueError(
            f"explain: mode is 'torchair', which compiles for the NPU, but query is on "
            f"{query.device}. Move the tensors to npu."
        )
    operands = operands.autocast()
    choice, pairs = _choice_and_pairs(score_mod, mask_mod, operands, mode)
    total = math.prod(operands.extents)
    return Explanation(
        route=choice.route.family,
        reason=choice.reason,
        computed_share=pairs / total if total else 0.0,
        exact_route=choice.route.name,
        declined=choice.declined,
    )


def _choice_and_pairs(
    score_mod: Mod | None, mask_mod: Mod | None, operands: Operands, mode: str
) -> tuple[Choice, int]:
    try:
        args = op_arguments(score_mod, mask_mod, operands)
    except OutsideClosedSet as outside:
        return _for_python_mods(score_mod, mask_mod, operands, mode, str(outside))
    if may_be_differentiated(args.all_tensors()):
        args = args.for_training(learned=any(tensor.requires_grad for tensor in args.tensors))
    if mode != EAGER:
        args = args.with_hints(in_graph=True)
    with torch.no_grad():
        job = eager_job(args, plan_for_ge=mode == TORCHAIR)
        choice = choose_route(job, args)
        return choice, choice.count_pairs(job)


def _for_python_mods(
    score_mod: Mod | None, mask_mod: Mod | None, operands: Operands, mode: str, outside: str
) -> tuple[Choice, int]:
    call, choice = python_call(score_mod, mask_mod, operands), choose_for_python(operands, outside)
    if has_no_pairs(operands.extents):
        return choice, 0
    if mode == TORCHAIR:
        raise ValueError(
            f"explain: {outside}, which is outside the closed set of scalar operations, so "
            "torchair cannot compile this call. Rewrite the mod, or use eager or Inductor."
        )
    if mode == INDUCTOR:  # A traced strip cannot read the mask, and so skips nothing.
        return choice, math.prod(operands.extents)
    with torch.no_grad():
        return choice, python_attention.count_pairs(call)
