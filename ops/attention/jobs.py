"""Turns the op's arguments into a job and its route. Kernels, converters and `explain` share it."""

from collections.abc import Sequence
from typing import Any

from torch_npu_ext.meta.attention.arguments import Arguments, is_on_npu
from torch_npu_ext.meta.attention.flex_attention import AttentionCall, checked_call
from torch_npu_ext.meta.attention.hints import Hints, parse_hints
from torch_npu_ext.meta.attention.routes import (
    DROPOUT,
    LEARNED,
    MAYBE_LEARNED,
    NARROW_KEYS,
    REPLAYED_DROPOUT,
    ROW_MAX,
    Job,
    Obstacle,
    Route,
)
from torch_npu_ext.mods.graph import Graph
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.npu.chips import check_float8
from torch_npu_ext.npu.job import NpuJob, Remember
from torch_npu_ext.npu.memo import Memo, memo_in_capture, memo_of
from torch_npu_ext.npu.one_launch import OneLaunch
from torch_npu_ext.npu.targets.eager import EagerTarget, is_capturing, stream_of
from torch_npu_ext.ops.attention import dropout_trial, trials
from torch_npu_ext.ops.attention.routes import AUTO, FLEX, Choice, choose


def may_read_host(hints: Hints) -> bool:
    return not (hints.in_graph or is_capturing())


def for_backward(args: Any, differentiated: Sequence[int]) -> Any:
    """Autograd has already set these hints, but a program may also call the backward op itself."""
    return args.for_training(learned=parse_hints(args.hints).learned or bool(differentiated))


def eager_job(args: Arguments, plan_for_ge: bool = False) -> Job:
    """A job on real tensors. With `plan_for_ge` it is planned as a converter would plan it."""
    call = checked_call(args)
    if not is_on_npu(call.query):
        return Job(call)
    hints = parse_hints(args.hints)
    return NpuJob(
        target=EagerTarget(call.query.device),
        known=call,
        call=call,
        hints=hints,
        under_ge=plan_for_ge,
        may_read_host=may_read_host(hints),
        requested=args.route,
        remember=None if plan_for_ge else _remembering(args, call, hints),
    )


def _remembering(args: Arguments, call: AttentionCall, hints: Hints) -> Remember:
    device = call.query.device
    setting = (call.extents, device, hints.in_graph)

    def remember(graph: Graph | None, with_lists: bool) -> Memo:
        # These are the caller's own lists. Those of `call` may be new copies in another dtype.
        lists, grid = (args.block_lists, (*args.block_grid, hints.mark)) if with_lists else ((), ())
        subject = (graph, call.captures, lists, (*setting, *grid))
        if is_capturing():
            return memo_in_capture(*subject)
        return memo_of(*subject, hints.in_graph, stream_of(device))

    return remember


def features_of(args: Any) -> list[Obstacle]:
    hints, dtype = parse_hints(args.hints), args.query.dtype
    present = (
        (LEARNED, hints.learned),
        (ROW_MAX, not hints.ignores_row_max),
        (DROPOUT, args.dropout_p > 0),
        (REPLAYED_DROPOUT, hints.replayed),
        (MAYBE_LEARNED, args.dropout_p > 0 and _may_change_route(args)),
        (NARROW_KEYS, args.key.dtype is not dtype or args.value.dtype is not dtype),
    )
    return [feature for feature, is_present in present if is_present]


def _may_change_route(args: Any) -> bool:
    """Whether a gradient for a captured tensor could send the call to another route."""
    if not is_on_npu(args.query) or args.route != AUTO:
        return False
    read = (node.attr for node in parse(args.mods).score or () if node.op == "lookup")
    return any(args.tensors[slot].is_floating_point() for slot in read)


def choose_route(job: Job, args: Arguments) -> Choice:
    check_float8(FLEX, args.key, args.value)
    return choose(
        FLEX,
        "npu" if isinstance(job, NpuJob) else args.query.device.type,
        args.route,
        is_empty=job.is_empty,
        features=features_of(args),
        plan=lambda route: _trusted_plan(route, job),
    )


def _trusted_plan(route: Route, job: Job) -> Any:
    plan = route.plan(job)
    if job.call.dropout and isinstance(job, NpuJob) and not isinstance(plan, Obstacle):
        query, under_ge = job.call.query, job.facts.under_ge
        plan = dropout_trial.obstacle(FLEX, route, query, under_ge, job.requested) or plan
    if isinstance(plan, OneLaunch) and isinstance(job, NpuJob):
        return trials.obstacle(route, job, plan.trials) or plan
    return plan
