"""What the fused routes share: the limits of the vendor's ops, and how to get flex's results."""

import torch

from torch_npu_ext.meta.attention.flex_attention import Upstream, shares_keys
from torch_npu_ext.meta.attention.routes import Obstacle
from torch_npu_ext.npu import budget
from torch_npu_ext.npu.facts import Facts
from torch_npu_ext.npu.job import NpuJob, RowResults, StripGradients
from torch_npu_ext.npu.pairs import Strip
from torch_npu_ext.npu.shared_keys import fitted_to_batch, folded, unfolded
from torch_npu_ext.npu.targets.interface import (
    STATISTIC_COLUMNS,
    Array,
    Launch,
    Masking,
    Size,
    is_one,
    is_static,
)
from torch_npu_ext.portable.tiles import grouped, ungrouped

MAX_DEPTH = 512
# This many more columns of the values carry the gradient of lse through the vendor's backward.
LSE_COLUMNS = 16
_MAX_HEADS, MAX_LENGTH, MAX_BATCH = 256, 1 << 20, 2 << 20
# In float16, a head's largest gradient is brought between these. The lower one is no higher, so
# that a key which gathers the gradient of very many queries does not overflow.
_SMALLEST_GRADIENT, _LARGEST_LSE_GRADIENT = 2.0**-6, 2.0**14
# The vendor gives hidden pairs the lowest float32. A visible one must stay above that.
_LOWEST_BIAS = -3.4028233e38
_ABOVE_ALL_SCORES = 1e30


def not_this_route(cause: str, reason: str) -> Obstacle:
    return Obstacle(cause, reason, "Another fused route serves such calls.")


def obstacle(facts: Facts) -> Obstacle | None:
    """What keeps the call from all of the vendor's attention ops, if anything does."""
    call, affine, dtype = facts.call, facts.affine, facts.call.query.dtype
    batches, heads, queries, keys = call.extents
    use_16_bits = "Use float16 or bfloat16, or call under torch.autocast."
    if affine is None:
        reason = "score_mod is not the score times a number, plus a bias"
        return Obstacle("nonlinear", reason, "The vendor's ops have no other kind of score_mod.")
    if dtype is torch.float64:
        return Obstacle("dtype", "the vendor's op has no float64", "Convert the inputs to 16 bits.")
    if facts.under_ge and dtype is torch.float32:
        return Obstacle("dtype", "under GE the vendor's op has no float32", use_16_bits)
    if not 1e-30 < call.scale * affine.slope < 1e30:
        reason = f"the scores are scaled by {call.scale * affine.slope}, not by a positive number"
        return Obstacle("scale", reason, "Multiply the queries by that factor instead.")
    if facts.folds_batch:
        batches, queries = 1, batches * queries
    for what, size, limit in (
        ("head_dim", call.query.shape[3], MAX_DEPTH),
        ("value's head_dim", call.value.shape[3], MAX_DEPTH),
        ("the head count", heads, _MAX_HEADS),
        ("the batch size", batches, MAX_BATCH),
        ("the query length", queries, MAX_LENGTH),
        ("the key length", keys, MAX_LENGTH),
    ):
        if not 1 <= size <= limit:
            reason = f"{what} is {int(size)}, and the vendor's op takes 1 to {limit}"
            return Obstacle("size", reason, "Keep to that range, or split the call.")
    return None


def has_bias(facts: Facts) -> bool:
    return facts.affine is not None and facts.affine.has_bias


def mask_bytes_per_pair(facts: Facts) -> Size:
    """Of the mask that the op takes. One for each head must also be one for each batch entry."""
    varies_with = facts.mask_varies_with
    if "head" in varies_with or facts.folds_batch:
        varies_with |= {"batch"}
    return budget.planes(varies_with, facts.call.extents)


def dropout_bytes(facts: Facts, pairs: Size) -> Size:
    """The op's dropout takes a bit for each of these pairs of a launch, hidden or not."""
    return (pairs + 7) // 8 if facts.call.dropout else 0


def explicit_masking(job: NpuJob, strip: Strip) -> Masking:
    """The mask at every pair of the strip."""
    if not is_static(strip.pairs()):
        return _hiding(job, strip, job.visible(strip))
    name = ("masking", strip)
    return job.memo.get(name, lambda: _hiding(job, strip, job.visible(strip)))


def masking_with_bias(job: NpuJob, strip: Strip) -> Masking:
    """The mask, and the score mod's bias, at every pair of the strip."""
    pairs, heads = job.pairs, job.call.extents[1]
    assert pairs.score_mod is not None
    visible, zero = job.remembered_visible(strip), job.target.scalar(0.0, torch.float32)
    bias = pairs.evaluate(pairs.score_mod, {**pairs.indices(strip), "score": zero}, visible)
    # What the op makes of an infinite bias is not documented, even at a hidden pair.
    is_finite = bias != -torch.inf
    visible = is_finite if visible is None else visible & is_finite
    bias = bias.clamp_min(_LOWEST_BIAS).where(visible, 0)
    masking = _hiding(job, strip, visible, may_be_empty=True)
    return masking._replace(bias=bias.expand(bias.shape[0], heads, *strip.shape))


def _hiding(
    job: NpuJob, strip: Strip, visible: Array | None, may_be_empty: bool = False
) -> Masking:
    if visible is None:
        return Masking()
    planes = (visible.shape[0], 1) if is_one(visible.shape[1]) else job.call.extents[:2]
    hidden = (~visible).expand(*planes, *strip.shape).contiguous()
    intervals = job.facts.intervals
    if not may_be_empty and intervals is not None and intervals.sees.all():
        return Masking(hidden=hidden)
    return Masking(hidden=hidden, empty_rows=~visible.any(3, keepdim=True))


def attend(job: NpuJob, strip: Strip, masking: Masking) -> RowResults:
    """One launch of the training op."""
    launch = _training_launch(job, strip, masking)
    results = job.target.attention(fitted_to_batch(job.facts, launch))
    out, *statistics = (unfolded(job.facts, array, launch) for array in results)
    row_max, row_sum = (columns.narrow(3, 0, 1) for columns in statistics)
    return as_flex(job, RowResults(out=out, row_max=row_max, row_sum=row_sum), masking)


def as_flex(job: NpuJob, rows: RowResults, masking: Masking) -> RowResults:
    """Drops the padding, and overwrites the rows that see nothing, which the op does not mark."""
    out = rows.out.narrow(3, 0, job.call.value.shape[3]).to(job.call.query.dtype)
    if (empty := masking.empty_rows) is None:
        return rows._replace(out=out)
    return RowResults(
        out=out.masked_fill(empty, 0),
        row_max=rows.row_max.masked_fill(empty, -torch.inf),
        row_sum=rows.row_sum.masked_fill(empty, 0),
    )


def pull_back(job: NpuJob, strip: Strip, masking: Masking, upstream: Upstream) -> StripGradients:
    rows = job.rows_of(upstream, strip)
    if not job.has_lse_gradient:
        return _launch_backward(job, strip, masking, job.pairs.keys_of(job.call.value, strip), rows)
    if _launch_dtype(job, masking) is not torch.float16:
        return _pull_back_with_lse(job, strip, masking, rows)
    # lse is float32, so its gradient may lie outside the range of float16. Backward is linear in
    # the two incoming gradients: they are scaled into that range, and the results scaled back.
    grad_lse = rows.grad_lse.reshape(*rows.grad_lse.shape, 1)
    if masking.empty_rows is not None:
        grad_lse = grad_lse.masked_fill(masking.empty_rows, 0)
    by_group = [grouped(g.to(torch.float32), job.call.key) for g in (rows.grad_out, grad_lse)]
    factor = _factor_into_float16(job, *by_group)
    grad_out, grad_lse = (ungrouped(gradient * factor, rows.out) for gradient in by_group)
    rows = rows._replace(grad_out=grad_out, grad_lse=grad_lse.reshape(*rows.grad_lse.shape))
    query, key, value = (
        g.to(torch.float32) for g in _pull_back_with_lse(job, strip, masking, rows)
    )
    return StripGradients(
        query=ungrouped(grouped(query, job.call.key) / factor, query),
        key=key / factor,
        value=value / factor,
    )


def _factor_into_float16(job: NpuJob, grad_out: Array, grad_lse: Array) -> Array:
    """One for each key head. It is exactly 1 for gradients of an ordinary size."""

    def largest(gradient: Array) -> Array:
        size = job.target.apply("abs", gradient)
        return size.where(size < torch.inf, 0).amax(3, keepdim=True).amax(2, keepdim=True)

    of_lse = largest(grad_lse)
    of_both = largest(grad_out).clamp_min(of_lse).clamp_min(1e-30)
    excess = (of_lse / _LARGEST_LSE_GRADIENT).clamp_min(1)
    return (excess * (of_both / _SMALLEST_GRADIENT).clamp_max(1)).reciprocal()


def _pull_back_with_lse(
    job: NpuJob, strip: Strip, masking: Masking, rows: Upstream
) -> StripGradients:
    """One launch of the training op's backward, or two if lse's columns do not fit the values.

    The op takes no gradient of lse. It computes weight * (grad_out . (value - out)), so a column
    with 0 in the values, -1 in `out` and grad_lse in `grad_out` adds that gradient. Dropout acts on
    the values' term alone, and so leaves it whole.
    """
    target, dtype = job.target, _launch_dtype(job, masking)
    values = job.pairs.keys_of(job.call.value, strip).to(dtype)
    value_depth = values.shape[3]
    zeros = target.full((*values.shape[:3], LSE_COLUMNS), 0, dtype)
    grad_lse = rows.grad_lse.reshape(*rows.grad_lse.shape, 1).to(dtype)
    only_lse = rows._replace(grad_out=grad_lse, out=target.full(grad_lse.shape, -1, dtype))
    if value_depth + LSE_COLUMNS <= MAX_DEPTH:
        both = rows._replace(
            grad_out=target.cat([rows.grad_out.to(dtype), grad_lse], 3),
            out=target.cat([rows.out.to(dtype), only_lse.out], 3),
        )
        gradients = _launch_backward(job, strip, masking, target.cat([values, zeros], 3), both)
        return gradients._replace(value=gradients.value.narrow(3, 0, value_depth))
    of_out = _launch_backward(job, strip, masking, values, rows)
    of_lse = _launch_backward(job, strip, masking, zeros, only_lse)
    return of_out._replace(query=of_out.query + of_lse.query, key=of_out.key + of_lse.key)


def _launch_backward(
    job: NpuJob, strip: Strip, masking: Masking, values: Array, rows: Upstream
) -> StripGradients:
    launch = _training_launch(job, strip, masking, values)
    shape, dtype, value_depth = rows.row_max.shape, launch.query.dtype, launch.value.shape[3]
    row_max, row_sum = (column.reshape(*shape, 1) for column in (rows.row_max, rows.row_sum))
    grad_out = rows.grad_out.to(dtype)
    if (empty := masking.empty_rows) is not None:
        # These statistics give each pair the weight 0. A packing leaves such rows some pairs that
        # are not hidden, so there the maximum has to lie above any score.
        above = 0 if masking.layout is None else _ABOVE_ALL_SCORES
        row_max, row_sum = row_max.masked_fill(empty, above), row_sum.masked_fill(empty, 1)
        grad_out = grad_out.masked_fill(empty, 0)
    grad_query, grad_key, grad_value = job.target.attention_backward(
        fitted_to_batch(job.facts, launch),
        grad_out=folded(job.facts, _padded(job, grad_out, value_depth)),
        out=folded(job.facts, _padded(job, rows.out.to(dtype), value_depth)),
        row_max=folded(job.facts, row_max.expand(*shape, STATISTIC_COLUMNS)),
        row_sum=folded(job.facts, row_sum.expand(*shape, STATISTIC_COLUMNS)),
    )
    grad_query = unfolded(job.facts, grad_query, launch)
    if shares_keys(launch.query, launch.key) and not job.facts.folds_batch:
        grad_key, grad_value = (
            g.to(torch.float32).sum(0, keepdim=True) for g in (grad_key, grad_value)
        )
    if masking.bias is not None:
        grad_query = grad_query * _scale(job)
    depth = job.call.query.shape[3]
    return StripGradients(
        query=grad_query.narrow(3, 0, depth),
        key=grad_key.narrow(3, 0, depth),
        value=grad_value.narrow(3, 0, values.shape[3]),
    )


def _scale(job: NpuJob) -> float:
    assert job.facts.affine is not None
    return job.call.scale * job.facts.affine.slope


def _launch_dtype(job: NpuJob, masking: Masking) -> torch.dtype:
    """The op takes its bias in the dtype of the queries, so a bias takes them all to float32."""
    return job.call.query.dtype if masking.bias is None else torch.float32


def operands(job: NpuJob, strip: Strip, masking: Masking, values: Array | None = None) -> Launch:
    """`values` replaces those of the strip's keys."""
    query, key = job.call.query.narrow(2, *strip.queries), job.pairs.keys_of(job.call.key, strip)
    value = job.pairs.keys_of(job.call.value, strip) if values is None else values
    query, key, value = (array.to(_launch_dtype(job, masking)) for array in (query, key, value))
    scale = _scale(job)
    if masking.extra_keys is not None:
        # A graph from cache_compile runs without its guards. At other lengths this reshape fails,
        # where the sparse mode would silently shift the band.
        query = query.reshape(*query.shape[:2], key.shape[2] - masking.extra_keys, query.shape[3])
    if masking.bias is not None:
        # The op adds the bias before it scales, and a score mod adds it after.
        query, scale = query * scale, 1.0
    return Launch(query=query, key=key, value=value, scale=scale, masking=masking)


def _training_launch(
    job: NpuJob, strip: Strip, masking: Masking, values: Array | None = None
) -> Launch:
    launch = operands(job, strip, masking, values)
    depth, value_depth = _launch_depths(job, launch.query, launch.value)
    dropout = job.call.dropout
    return launch._replace(
        dropout=dropout and dropout.for_part(strip.queries.start),
        query=_padded(job, launch.query, depth),
        key=_padded(job, launch.key, depth),
        value=_padded(job, launch.value, value_depth),
    )


def _launch_depths(job: NpuJob, query: Array, value: Array) -> tuple[int, int]:
    """The op needs keys as deep as the values, and float32 is only safe in multiples of 4."""
    step = 4 if query.dtype is torch.float32 else 1
    depth, value_depth = (-(-array.shape[3] // step) * step for array in (query, value))
    depth = max(depth, value_depth)
    if not job.facts.under_ge:
        return depth, value_depth
    # In eager, the vendor's wrapper pads like this. A GE node skips the wrapper, and its kernels
    # would then read the values with the keys' depth, and report no error.
    step = 16 if depth < 196 or depth == 448 else 128
    depth = -(-depth // step) * step
    return depth, depth


def _padded(job: NpuJob, array: Array, depth: int) -> Array:
    if array.shape[3] == depth:
        return array
    zeros = job.target.full((*array.shape[:3], depth - array.shape[3]), 0, array.dtype)
    return job.target.cat([array, zeros], 3)
