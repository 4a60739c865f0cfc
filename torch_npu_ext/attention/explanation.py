"""explain: the route that a call would take, and how much of the score matrix it would compute."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

from torch_npu_ext.attention import varlen
from torch_npu_ext.attention.arguments import Operands, check_outputs_wanted, prepare
from torch_npu_ext.attention.flex import choose_for_python, op_arguments, python_call
from torch_npu_ext.compat.autograd import may_be_differentiated
from torch_npu_ext.compat.dispatcher import is_dtensor
from torch_npu_ext.compat.tracing import never_compiled
from torch_npu_ext.meta.attention.arguments import is_on_npu
from torch_npu_ext.meta.attention.dropout import SEED_SHAPE
from torch_npu_ext.meta.attention.routes import has_no_pairs
from torch_npu_ext.meta.attention.varlen import check_is_trainable
from torch_npu_ext.mods.recording import OutsideClosedSet
from torch_npu_ext.mods.tracer import Mod
from torch_npu_ext.ops.attention import varlen_jobs
from torch_npu_ext.ops.attention.flops import varlen_pairs
from torch_npu_ext.ops.attention.jobs import choose_route, eager_job
from torch_npu_ext.ops.attention.routes import Choice, Declined
from torch_npu_ext.ops.attention.varlen import autocast as autocast_varlen
from torch_npu_ext.portable.python import attention as python_attention

EAGER, TORCHAIR, INDUCTOR = MODES = ("eager", "torchair", "inductor")


@dataclass(frozen=True)
class Explanation:
    """`route` is the family, such as "fused", and `exact_route` the route within it.

    `computed_share` is the part of all scores, hidden or not, that forward computes. `declined`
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
def explain(*args: Any, mode: str = EAGER, **kwargs: Any) -> Explanation:
    """Takes the arguments of flex_attention or of varlen_attn. It counts pairs, and computes none.

    With `mode` as "torchair" or "inductor" it answers for a graph with static shapes that gets
    these arguments. Nothing is compiled.
    """
    is_varlen = "cu_seq_q" in kwargs or (len(args) > 3 and isinstance(args[3], Tensor))
    choice, pairs, total = (_of_varlen if is_varlen else _of_flex)(*args, mode=mode, **kwargs)
    return Explanation(
        route=choice.route.family,
        reason=choice.reason,
        computed_share=pairs / total if total else 0.0,
        exact_route=choice.route.name,
        declined=choice.declined,
    )


def _check_mode(mode: str, query: Tensor) -> None:
    if mode not in MODES:
        raise ValueError(f"explain: mode is {mode!r}. Choose one of {', '.join(map(repr, MODES))}.")
    if mode == TORCHAIR and not is_on_npu(query):
        raise ValueError(
            f"explain: mode is 'torchair', which compiles for the NPU, but query is on "
            f"{query.device}. Move the tensors to npu."
        )


def _as_in_mode(args: Any, mode: str) -> Any:
    if args.dropout_p:  # Drawing a seed would change what the program computes next.
        args = args._replace(dropout_seed=torch.zeros(SEED_SHAPE, dtype=torch.int64, device="cpu"))
    if may_be_differentiated(args.all_tensors()):
        args = args.for_training(learned=any(tensor.requires_grad for tensor in args.tensors))
    return args if mode == EAGER else args.with_hints(in_graph=True)


def _of_varlen(
    *args: Any, mode: str, score_mod: Mod | None = None, mask_mod: Mod | None = None, **kwargs: Any
) -> tuple[Choice, int, int]:
    operands = varlen.Operands(*autocast_varlen(*varlen.prepare(*args, **kwargs)))
    _check_mode(mode, operands.query)
    arguments = varlen.op_arguments(score_mod, mask_mod, operands)
    if may_be_differentiated(arguments.all_tensors()):
        check_is_trainable(arguments)
    arguments = _as_in_mode(arguments, mode)
    with torch.no_grad():
        job = varlen_jobs.eager_job(arguments, plan_for_ge=mode == TORCHAIR)
        choice = varlen_jobs.choose_route(job)
        return choice, choice.count_pairs(job), varlen_pairs(arguments)


def _of_flex(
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
    dropout_p: float = 0.0,
    balanced: bool = False,
    mode: str = EAGER,
) -> tuple[Choice, int, int]:
    if is_dtensor(query):
        raise TypeError(
            "explain: query is a DTensor, and each rank may take other routes. "
            "Ask about plain tensors that have the size of a shard."
        )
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
        dropout_p=dropout_p,
    )
    _check_mode(mode, query)
    operands = operands.autocast()
    return *_choice_and_pairs(score_mod, mask_mod, operands, mode), math.prod(operands.extents)


# Programs that inspect `explain` find the parameters of flex_attention.
vars(explain)["__signature__"] = inspect.signature(_of_flex).replace(return_annotation=Explanation)


def _choice_and_pairs(
    score_mod: Mod | None, mask_mod: Mod | None, operands: Operands, mode: str
) -> tuple[Choice, int]:
    try:
        args = op_arguments(score_mod, mask_mod, operands)
    except OutsideClosedSet as outside:
        return _for_python_mods(score_mod, mask_mod, operands, mode, str(outside))
    args = _as_in_mode(args, mode)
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
