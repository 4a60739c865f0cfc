"""`fused_padded` and `portable`: any mods, as calls of flex_attention's routes on padded groups."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_npu_ext.compat.tracing import known_true
from torch_npu_ext.meta.attention.flex_attention import (
    AttentionCall,
    Gradients,
    Results,
    Upstream,
    Wanted,
)
from torch_npu_ext.meta.attention.routes import (
    EVERY_FEATURE,
    FUSED,
    PORTABLE,
    VENDOR_FEATURES,
    Obstacle,
    Plan,
    Route,
)
from torch_npu_ext.mods.positions import faults_placed_by, with_padding
from torch_npu_ext.npu.facts import Facts
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.npu.memo import Memo
from torch_npu_ext.npu.routes import decode, portable, strips
from torch_npu_ext.npu.targets.interface import Array
from torch_npu_ext.npu.varlen.groups import Group, Rows, Scatter, groups_of, operands_of
from torch_npu_ext.npu.varlen.job import RaggedJob

# Gives a group's route and its plan.
Pick = Callable[[RaggedJob, NpuJob], tuple[Route, Any]]
_TABLES_OF_MODS = 4


def _known_call(job: RaggedJob, group: Group | None) -> AttentionCall:
    """The sizes of the group, or of all sequences as one. Only its tables have values."""
    known = job.known
    if group is None or group.on_host is None:
        count, most = known.cu_seq_q.shape[0] - 1, known.longest
        queries, keys = (
            bound if group is None or not isinstance(size, int) else size
            for size, bound in zip(group[1:3] if group else most, most, strict=True)
        )
        tables = [known.query.new_empty(count, dtype=torch.int64)] * _TABLES_OF_MODS
    else:
        count, queries, keys, _, _ = group
        tables = list(group.on_host[:_TABLES_OF_MODS])
    query, key, value = (
        tensor.new_empty(()).expand(count, tensor.shape[-2], length, tensor.shape[-1])
        for tensor, length in zip(known.qkv, (queries, keys, keys), strict=True)
    )
    captures = known.captures._replace(tensors=[*known.tensors, *tables])
    return AttentionCall(
        query, key, value, with_padding(job.program), captures, None, job.scale, job.dropout
    )


def _flex_job(job: RaggedJob, group: Group, qkv: Sequence[Array] | None = None) -> NpuJob:
    known = _known_call(job, group)
    tensors = [*job.args.tensors, *group.tables[:_TABLES_OF_MODS]]
    query, key, value = qkv or known.qkv
    captures = job.args.captures._replace(tensors=tensors)
    dropout = job.dropout and job.dropout._replace(entries=group.tables.numbers)
    if dropout and group.on_host:
        dropout = dropout.for_part(int(group.on_host.numbers[0]))
    return NpuJob(
        target=job.target,
        known=known,
        call=known._replace(query=query, key=key, value=value, captures=captures, dropout=dropout),
        hints=job.hints,
        under_ge=job.under_ge,
        may_read_host=job.may_read_host,
        requested=job.args.route,
        remember=lambda graph, _: job.memo_of_mod(graph, captures, known.extents),
    )


@contextlib.contextmanager
def _visit(job: RaggedJob, group: Group, queries: Rows, keys: Rows) -> Iterator[NpuJob]:
    tables = group.tables
    with faults_placed_by(lambda at: (int(tables.numbers[at]), int(tables.offsets[at]))):
        yield _flex_job(job, group, operands_of(job, group, queries, keys))


def _rows(job: RaggedJob) -> list[tuple[Group, Rows, Rows]]:
    return job.memo.get(
        "rows", lambda: [(g, Rows.of_queries(job, g), Rows.of_keys(job, g)) for g in groups_of(job)]
    )


def _scatter(job: RaggedJob, rows: Sequence[Rows], of_keys: bool) -> Scatter:
    total = job.sizes.key_rows if of_keys else job.sizes.tokens
    return job.memo.get(("scatter", of_keys), lambda: Scatter(job, rows, total))


def _forward(pick: Pick, job: RaggedJob, _plan: Plan) -> Results:
    if not (groups := _rows(job)):
        return job.results_of_nothing()
    parts = []
    for group in groups:
        with _visit(job, *group) as padded:
            route, plan = pick(job, padded)
            parts.append(route.forward(padded, plan))
    scatter = _scatter(job, [queries for _, queries, _ in groups], of_keys=False)
    out, _, row_max, row_sum = zip(*parts, strict=True)
    maxima, sums = scatter(row_max, -torch.inf).transpose(0, 1), scatter(row_sum, 0).transpose(0, 1)
    return Results(out=scatter(out, 0), lse=maxima + sums.log(), row_max=maxima, row_sum=sums)


def _upstream_of(job: RaggedJob, upstream: Upstream, rows: Rows) -> Upstream:
    """Padding gets the values of a row that sees nothing."""
    count, length = rows.places.shape
    parts = []
    for array, filler in zip(upstream, (0, 0, 0, -torch.inf, 0), strict=True):
        is_by_head = len(array.shape) == 2
        is_padding = (~rows.is_real).reshape(count, 1, length, *[1] * (not is_by_head))
        part = rows.gathered(job, array.transpose(0, 1) if is_by_head else array)
        parts.append(part.masked_fill(is_padding, filler))
    return Upstream(*parts)


def _backward(
    pick: Pick, job: RaggedJob, _plan: Plan, upstream: Upstream, wanted: Wanted
) -> Gradients:
    if not (groups := _rows(job)):
        return job.gradients_of_nothing(wanted)
    parts = []
    for group, queries, keys in groups:
        with _visit(job, group, queries, keys) as padded:
            route, plan = pick(job, padded)
            assert route.backward is not None
            parts.append(route.backward(padded, plan, _upstream_of(job, upstream, queries), wanted))
    *of_qkv, of_captures = zip(*parts, strict=True)
    _, queries_of, keys_of = zip(*groups, strict=True)
    query, key, value = (
        _scatter(job, keys_of if n else queries_of, of_keys=n > 0)(pieces, 0)
        if is_wanted
        else pieces[0]
        for n, (pieces, is_wanted) in enumerate(zip(of_qkv, wanted.qkv, strict=True))
    )
    tensors = [functools.reduce(operator.add, shares) for shares in zip(*of_captures, strict=True)]
    return Gradients(query=query, key=key, value=value, tensors=tensors)


def _count_pairs(pick: Pick, job: RaggedJob, _: Plan) -> int:
    jobs = [_flex_job(job, group) for group in groups_of(job)]
    picks = [pick(job, padded) for padded in jobs]
    return sum(route.count_pairs(j, plan) for j, (route, plan) in zip(jobs, picks, strict=True))


def _plan_fused(job: RaggedJob) -> Plan | Obstacle:
    calls = [_known_call(job, g) for g in (groups_of(job) if job.may_read_host else [None])]
    for call in calls:
        if obstacle := strips.obstacle(Facts(call, None, job.under_ge, False, Memo())):
            return obstacle
    groups = f"{len(calls)} padded group{'s' * (len(calls) != 1)}"
    return Plan(f"the vendor's attention on {groups} of sequences, with their keys gathered")


def _pick_fused(job: RaggedJob, padded: NpuJob) -> tuple[Route, Any]:
    is_plain = job.hints.ignores_row_max and not job.dropout
    may_decode = is_plain and known_true(padded.facts.call.extents[2] == 1)
    if may_decode and not isinstance(plan := decode.plan(padded), Obstacle):
        return decode.ROUTE, plan
    return strips.ROUTE, strips.plan(padded)


def _route(
    name: str, family: str, accepts: frozenset[str], plan: Callable[..., Any], pick: Pick
) -> Route:
    forward, backward, count_pairs = (
        functools.partial(function, pick) for function in (_forward, _backward, _count_pairs)
    )
    return Route(name, family, accepts, plan, forward, backward, count_pairs)  # type: ignore[arg-type]


FUSED_ROUTE = _route("fused_padded", FUSED, VENDOR_FEATURES, _plan_fused, _pick_fused)
PORTABLE_ROUTE = _route(
    PORTABLE,
    PORTABLE,
    EVERY_FEATURE,
    lambda job: Plan("ordinary ops on padded groups of sequences"),
    lambda job, padded: (portable.ROUTE, None),
)
