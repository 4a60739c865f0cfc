"""Turns varlen_attn's arguments into a job and its route, for kernels, converters and `explain`."""

from typing import Any

from torch_npu_ext.meta.attention import varlen as meta
from torch_npu_ext.meta.attention.arguments import VarlenArguments, is_on_npu
from torch_npu_ext.meta.attention.hints import parse_hints
from torch_npu_ext.meta.attention.routes import Obstacle, Route
from torch_npu_ext.npu.chips import check_float8
from torch_npu_ext.npu.targets.eager import EagerTarget, is_capturing
from torch_npu_ext.npu.varlen import packed, paged, paged_mask
from torch_npu_ext.npu.varlen.job import MOST_DECODED, RaggedJob
from torch_npu_ext.ops.attention import dropout_trial, paged_trials, trials
from torch_npu_ext.ops.attention.jobs import features_of
from torch_npu_ext.ops.attention.routes import VARLEN, Choice, choose


def eager_job(args: VarlenArguments, plan_for_ge: bool = False) -> RaggedJob:
    """Wherever the host may read the lengths, they are checked before any work."""
    program = meta.check_arguments(args)
    # A compiled decoding step is too short to repay a wait for the device.
    is_compiled_step = parse_hints(args.hints).in_graph and args.longest[0] <= MOST_DECODED
    is_blind = is_on_npu(args.query) and (plan_for_ge or is_compiled_step or is_capturing())
    target = EagerTarget(args.query.device)
    job = RaggedJob(target, args, args, program, may_read_host=not is_blind, under_ge=plan_for_ge)
    if job.may_read_host:
        job.lengths  # noqa: B018
    return job


def choose_route(job: RaggedJob) -> Choice:
    check_float8(VARLEN, job.known.key, job.known.value)
    return choose(
        VARLEN,
        job.known.query.device.type,
        job.args.route,
        is_empty=job.is_empty,
        features=features_of(job.known),
        plan=lambda route: _trusted_plan(route, job),
    )


def _trusted_plan(route: Route, job: RaggedJob) -> Any:
    if isinstance(plan := route.plan(job), Obstacle):
        return plan
    setting = (job.args.query, job.under_ge, job.args.route)
    if job.dropout and (obstacle := dropout_trial.obstacle(VARLEN, route, *setting)):
        return obstacle
    if route in (paged.ROUTE, paged_mask.ROUTE):
        return paged_trials.obstacle(route, job) or plan
    if route is packed.ROUTE:
        return trials.obstacle(route, plan.job, plan.launch.trials, VARLEN) or plan
    return plan
