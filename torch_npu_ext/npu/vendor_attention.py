"""What the fused routes share: the limits of the vendor's ops, and how to get flex's results."""

import torch

from torch_npu_ext.meta.attention.flex_attention import Upstream
from torch_npu_ext.meta.attention.routes import Obstacle
from torch_npu_ext.npu.facts import Facts
from torch_npu_ext.npu.job import NpuJob, RowResults, StripGradients
from torch_npu_ext.npu.pairs import Strip
from torch_npu_ext.npu.targets.interface import Array, Launch, Masking, is_one

MAX_DEPTH = 512
# This many more columns of the values carry the gradient of lse through the vendor's backward.
LSE_COLUMNS = 16
_MAX_HEADS, _MAX_LENGTH, _MAX_BATCH = 256, 1 << 20, 2 << 20
_STATISTIC_COLUMNS = 8
# The vendor gives hidden pairs the lowest float32. A visible one must stay above that.
_LOWEST_BIAS = -3.4028233e38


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
    if facts.under_ge and affine.has_bias:
        reason = "under GE the vendor's op would round the bias to 16 bits"
        return Obstacle("bias", reason, "Run this call in eager or under Inductor.")
    if not 1e-30 < call.scale * affine.slope < 1e30:
        reason = f"the scores are scaled by {call.scale * affine.slope}, not by a positive number"
        return Obstacle("scale", reason, "Multiply the queries by that factor instead.")
    for what, size, limit in (
        ("head_dim", call.query.shape[3], MAX_DEPTH),
        ("value's head_dim", call.value.shape[3], MAX_DEPTH),
        ("the head count", heads, _MAX_HEADS),
        ("the batch size", batches, _MAX_BATCH),
        ("the query length", queries, _MAX_LENGTH),
        ("the key length", keys, _MAX_LENGTH),
    ):
        if not 1 <= size <= limit:
            reason = f"{what} is {int(size)}, and the vendor's op takes 1 to {limit}"
            return Obstacle("size", reason, "Keep to that range, or split the call.")
    return None


def has_bias(facts: Facts) -> bool:
    return facts.affine is not None and facts.affine.has_bias


def explicit_masking(job: NpuJob, strip: Strip) -> Masking:
    """Evaluates the mask, and the score mod's bias, at every pair of the strip."""
    pairs, (batches, heads, _, _) = job.pairs, job.call.extents
    indices = pairs.indices(strip)
    matrix = (indices["q_idx"].shape[2], indices["kv_idx"].shape[3])
    visible, bias = pairs.visible(indices), None
    if has_bias(job.facts):
        assert pairs.score_mod is not None
        zero = job.target.scalar(0.0, torch.float32)
        bias = pairs.evaluate(pairs.score_mod, {**indices, "score": zero}, visible)
        # What the op makes of an infinite bias is not documented, even at a hidden pair.
        is_finite = bias != -torch.inf
        visible = is_finite if visible is None else visible & is_finite
        bias = bias.clamp_min(_LOWEST_BIAS).where(visible, 0)
        bias = bias.expand(bias.shape[0], heads, *matrix)
    if visible is None:
        return Masking()
    # A mask for each head must also be one for each batch entry.
    planes = (visible.shape[0], 1) if is_one(visible.shape[1]) else (batches, heads)
    hidden = (~visible).expand(*planes, *matrix)
    return Masking(hidden=hidden, bias=bias, empty_rows=~visible.any(3, keepdim=True))


def attend(job: NpuJob, strip: Strip, masking: Masking) -> RowResults:
    """One launch of the training op."""
    out, *statistics = job.target.attention(launch_for(job, strip, masking))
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
    """One launch of the training op's backward, or two if lse's columns do not fit the values.

    The op takes no gradient of lse. It computes weight * (grad_out . (value - out)), so a column
    with 1 in the values, 0 in `out` and grad_lse in `grad_out` adds that gradient.
    """
    rows, target = job.rows_of(upstream, strip), job.target
    values, value_depth = job.pairs.keys_of(job.call.value, strip), job.call.value.shape[3]
    if not job.has_lse_gradient:
        return _launch_backward(job, strip, masking, values, rows)
    ones = target.full((*values.shape[:3], LSE_COLUMNS), 1, values.dtype)
    dtype = _launch_dtype(job, masking)
    grad_lse = rows.grad_lse.reshape(*rows.grad_lse.shape, 1).to(dtype)
    if value_depth + LSE_COLUMNS <= MAX_DEPTH:
        both = rows._replace(grad_out=target.cat([rows.grad_out.to(dtype), grad_lse], 3))
        gradients = _launch_backward(job, strip, masking, target.cat([values, ones], 3), both)
        return gradients._replace(value=gradients.value.narrow(3, 0, value_depth))
    of_out = _launch_backward(job, strip, masking, values, rows)
    only_lse = rows._replace(grad_out=grad_lse, out=target.full(grad_lse.shape, 0, dtype))
    of_lse = _launch_backward(job, strip, masking, ones, only_lse)
    return of_out._replace(query=of_out.query + of_lse.query, key=of_out.key + of_lse.key)


def _launch_backward(
    job: NpuJob, strip: Strip, masking: Masking, values: Array, rows: Upstream
) -> StripGradients:
    launch = launch_for(job, strip, masking, values)
    shape, dtype, value_depth = rows.row_max.shape, launch.query.dtype, launch.value.shape[3]
    row_max, row_sum = (column.reshape(*shape, 1) for column in (rows.row_max, rows.row_sum))
    grad_out = rows.grad_out.to(dtype)
    if (empty := masking.empty_rows) is not None:
        # These statistics give each hidden pair the weight 0.
        row_max, row_sum = row_max.masked_fill(empty, 0), row_sum.masked_fill(empty, 1)
        grad_out = grad_out.masked_fill(empty, 0)
    grad_query, grad_key, grad_value = job.target.attention_backward(
        launch,
        grad_out=_padded(job, grad_out, value_depth),
        out=_padded(job, rows.out.to(dtype), value_depth),
        row_max=row_max.expand(*shape, _STATISTIC_COLUMNS),
        row_sum=row_sum.expand(*shape, _STATISTIC_COLUMNS),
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


def launch_for(job: NpuJob, strip: Strip, masking: Masking, values: Array | None = None) -> Launch:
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
    # The keys must be as deep as the values, and float32 is only safe in multiples of 4.
    step = 4 if query.dtype is torch.float32 else 1
    depth, value_depth = (-(-array.shape[3] // step) * step for array in (query, value))
    return Launch(
        query=_padded(job, query, max(depth, value_depth)),
        key=_padded(job, key, max(depth, value_depth)),
        value=_padded(job, value, value_depth),
        scale=scale,
        masking=masking,
    )


def _padded(job: NpuJob, array: Array, depth: int) -> Array:
    if array.shape[3] == depth:
        return array
    zeros = job.target.full((*array.shape[:3], depth - array.shape[3]), 0, array.dtype)
    return job.target.cat([array, zeros], 3)
