"""The `portable` route on an NPU: ordinary ops on strips of queries, with a recomputing backward.

It differs from the tiles of `portable/` in needing no host read, so a graph can hold it.
"""

import functools
import math
from collections.abc import Mapping

import torch

from torch_npu_ext.meta.attention.flex_attention import Gradients, Results, Upstream, Wanted
from torch_npu_ext.meta.attention.routes import (
    EVERY_FEATURE,
    PORTABLE,
    Plan,
    Route,
)
from torch_npu_ext.mods.derivatives import differentiate
from torch_npu_ext.npu import budget, prices, strips
from torch_npu_ext.npu.job import NpuJob, RowResults, StripGradients
from torch_npu_ext.npu.pairs import Strip
from torch_npu_ext.npu.targets.interface import Array, is_static
from torch_npu_ext.portable import dropout
from torch_npu_ext.portable.mod_values import through_score_mod
from torch_npu_ext.portable.tiles import per_head_product, per_key_product, row_terms, shift_for

# For both ways: the launches of one strip, and how often they read or write each score.
_LAUNCHES_PER_STRIP, _PASSES = 70, 50
# The prices are rough, so a strip is only split where that saves several times what it costs.
_MARGIN = 4


def _strips(job: NpuJob) -> list[Strip]:
    if not is_static(*job.call.extents):
        return [job.whole()]
    scores = math.prod(job.call.extents[:2]) * job.dtype.itemsize
    width = max(scores, budget.bytes_per_pair(job.facts.mods.score, job.call.extents))
    if job.call.dropout:
        width = max(width, math.prod(job.call.extents[:2]) * dropout.BYTES_PER_PAIR)
    worth = _MARGIN * _LAUNCHES_PER_STRIP * prices.LAUNCH / prices.traffic(_PASSES * scores)
    return strips.cut(job, width, pairs_per_strip=worth)


def _operands(job: NpuJob, strip: Strip) -> tuple[Array, Array, Array]:
    queries = job.call.query.narrow(2, *strip.queries).to(job.dtype) * job.call.scale
    keys, values = (
        job.pairs.keys_of(array, strip).to(job.dtype) for array in (job.call.key, job.call.value)
    )
    return queries, keys, values


def _modified(job: NpuJob, strip: Strip, scores: Array, indices: Mapping[str, Array]) -> Array:
    pairs, visible = job.pairs, job.remembered_visible(strip)
    if pairs.score_mod:
        result = pairs.evaluate(pairs.score_mod, {**indices, "score": scores}, visible)
        scores = result.expand(*scores.shape)
    return scores if visible is None else scores.where(visible, -torch.inf)


def attend(job: NpuJob, strip: Strip) -> RowResults:
    (queries, keys, values), indices = _operands(job, strip), job.pairs.indices(strip)
    scores = _modified(job, strip, per_head_product(queries, keys.mT), indices)
    row_max = scores.amax(3, keepdim=True)
    weights = (scores - shift_for(row_max)).exp()
    row_sum = weights.sum(3, keepdim=True)
    weights = dropout.dropping(job.call.dropout, indices)(weights)
    out = (per_head_product(weights, values) / row_sum).masked_fill(row_sum == 0, 0)
    return RowResults(out=out.to(job.call.query.dtype), row_max=row_max, row_sum=row_sum)


def forward(job: NpuJob, plan: object) -> Results:
    return job.forward(_strips(job), functools.partial(attend, job))


def pull_back(
    job: NpuJob, upstream: Upstream, wanted: Wanted, totals: dict[int, Array], strip: Strip
) -> StripGradients:
    """Adds the strip's share to `totals`, the flat gradients of the captured tensors."""
    pairs = job.pairs
    (queries, keys, values), indices = _operands(job, strip), pairs.indices(strip)
    rows = job.rows_of(upstream, strip)
    shift, inverse_sum, delta = (term.reshape(*term.shape, 1) for term in row_terms(rows))
    grad_rows = rows.grad_out.to(job.dtype)
    scores = per_head_product(queries, keys.mT)
    weights = (_modified(job, strip, scores, indices) - shift).exp() * inverse_sum
    drop = dropout.dropping(job.call.dropout, indices)
    grad = (drop(per_head_product(grad_rows, values.mT)) - delta) * weights
    if pairs.score_mod:
        gradient = differentiate(pairs.score_mod, wanted.tensors)
        inputs = {**indices, "score": scores, "grad": grad}
        origin = job.target.full((1, 1, 1, 1), 0, torch.int64)
        grad, shares = through_score_mod(
            pairs.renderer, gradient, inputs, weights != 0, origin, job.dtype
        )
        for slot, offsets, share in shares:
            size = math.prod(job.call.captures.tensors[slot].shape)
            if not (is_static(size) and size == 0):
                totals[slot] = totals[slot] + job.target.segment_sum(share, offsets, size)
    return StripGradients(
        query=per_head_product(grad, keys) * job.call.scale if wanted.query else None,
        key=per_key_product(grad, queries, keys) if wanted.key else None,
        value=per_key_product(drop(weights), grad_rows, keys) if wanted.value else None,
    )


def backward(job: NpuJob, plan: object, upstream: Upstream, wanted: Wanted) -> Gradients:
    tensors = {slot: job.call.captures.tensors[slot] for slot in wanted.tensors}
    totals = {
        slot: job.target.full((math.prod(tensor.shape),), 0, job.dtype)
        for slot, tensor in tensors.items()
    }
    of_strip = functools.partial(pull_back, job, upstream, wanted, totals)
    gradients = job.backward(_strips(job), of_strip, wanted)
    of_captures = [
        job.target.cast(totals[slot], tensor.dtype).reshape(tuple(tensor.shape))
        for slot, tensor in tensors.items()
    ]
    return gradients._replace(tensors=of_captures)


ROUTE = Route(
    name=PORTABLE,
    family=PORTABLE,
    accepts=EVERY_FEATURE,
    plan=lambda job: Plan("ordinary ops on strips of queries"),
    forward=forward,
    backward=backward,
    count_pairs=lambda job, plan: job.count_pairs(_strips(job)),
)
