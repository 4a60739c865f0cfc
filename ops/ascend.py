"""The attention ops on `npu` tensors: the choice of route, and the eager kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.meta import flex_attention as meta
from torch_npu_ext.meta.block_lists import BlockGrid
from torch_npu_ext.meta.flex_attention import Arguments, AttentionCall
from torch_npu_ext.meta.hints import Hints, parse_hints
from torch_npu_ext.mods.graph import Captures
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.npu import classify, dense, fused
from torch_npu_ext.npu.eager_target import EagerTarget, is_capturing
from torch_npu_ext.npu.job import Job, Upstream
from torch_npu_ext.npu.pairs import Pairs
from torch_npu_ext.ops.routes import Route, plan_route


def may_read_host(hints: str) -> bool:
    return not (parse_hints(hints).in_graph or is_capturing())


def hints_for(args: Arguments, wanted: Sequence[int] | None) -> Hints:
    """`wanted` is the backward op's `differentiated`, and None in forward."""
    hints = parse_hints(args.hints)
    if wanted is None:
        return hints._replace(no_lse_grad=True)
    return hints._replace(learned=hints.learned or bool(wanted), ignores_row_max=False)


def _eager_job(call: AttentionCall, args: Arguments, wanted: Sequence[int] | None = None) -> Job:
    target = EagerTarget(call.query.device)
    return Job(target, call, call, hints_for(args, wanted), may_read_host(args.hints))


def _route(job: Job, requested: str) -> Route:
    plan = job.plan
    best = Route("portable", plan.obstacle) if plan.obstacle else Route("fused", plan.describe())
    return plan_route(torch.device("npu"), requested, best_on_npu=best)


def run_forward(job: Job, requested: str) -> meta.Results:
    return (fused if _route(job, requested).name == "fused" else dense).forward(job)


def run_backward(job: Job, requested: str, upstream: Upstream, wanted: Sequence[int]) -> Any:
    if _route(job, requested).name == "fused":
        return *fused.backward(job, upstream), []
    return dense.backward(job, upstream, tuple(wanted))


def forward(call: AttentionCall, args: Arguments) -> tuple[Tensor, ...]:
    return tuple(result.contiguous() for result in run_forward(_eager_job(call, args), args.route))


def backward(
    call: AttentionCall, args: Arguments, upstream: Sequence[Tensor], wanted: Sequence[int]
) -> meta.Gradients:
    job = _eager_job(call, args, wanted)
    *gradients, grad_tensors = run_backward(job, args.route, Upstream(*upstream), wanted)
    query, key, value = map(Tensor.contiguous, gradients)
    return query, key, value, grad_tensors


def explain(call: AttentionCall, args: Arguments) -> tuple[Route, int]:
    """The route, and the score pairs that its forward computes."""
    if 0 in call.extents:
        return Route("portable", "there are no scores to compute"), 0
    job = _eager_job(call, args)
    route = _route(job, args.route)
    batches, heads, queries, keys = call.extents
    if route.name == "fused" and job.plan.sparse is not None:
        rows, pairs = torch.arange(queries, device="cpu"), 0
        assert job.plan.bands is not None
        for low, high, prefix in job.plan.bands:
            first = (rows + (-queries if low is None else low)).clamp(0, keys)
            stop = (rows + (keys if high is None else high + 1)).clamp(prefix or 0, keys)
            pairs += int((stop - first).clamp(min=0).sum())
        return route, pairs * heads * (batches // len(job.plan.bands))
    strips = (fused if route.name == "fused" else dense).strips(job)
    return route, batches * heads * sum(strip.pairs() for strip in strips)


def classify_in_graph(
    mods: str, captures: Captures, sizes: Sequence[int], device: torch.device
) -> Tensor:
    pairs = Pairs(EagerTarget(device), device, parse(mods), captures, sizes[:4], checked=False)
    states: Tensor = classify.block_states(pairs, BlockGrid(*sizes[2:]))
    return states
