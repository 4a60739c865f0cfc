"""The `fused` route: the vendor's attention ops, and what makes their results those of flex."""

import torch

from torch_npu_ext.meta.flex_attention import Results
from torch_npu_ext.npu.job import Job, RowResults, Upstream
from torch_npu_ext.npu.pairs import Strip
from torch_npu_ext.npu.target import Array, Launch, Masking, is_one, is_static

_STATISTIC_COLUMNS = 8
# The vendor gives hidden pairs the lowest float32. A visible one must stay above that.
_LOWEST_BIAS = -3.4028233e38


def strips(job: Job) -> list[Strip]:
    plan, whole = job.plan, job.whole()
    if plan.sparse is not None:
        return [whole]
    parts = job.strips(plan.per_head or plan.affine.has_bias)
    # Picking keys out of a cache copies them, which only pays if most are left behind.
    if plan.decodes and is_static(whole.pairs()) and 2 * parts[0].pairs() > whole.pairs():
        return [whole]
    return parts


def forward(job: Job) -> Results:
    return job.forward(strips(job), lambda strip: _attend(job, strip))


def backward(job: Job, upstream: Upstream) -> tuple[Array, Array, Array]:
    return job.backward(strips(job), lambda strip: _pull_back(job, strip, upstream))


def _attend(job: Job, strip: Strip) -> RowResults:
    launch = _launch(job, strip)
    if job.plan.decodes:
        out, row_max = job.target.decode(launch)
        row_sum = job.target.full(row_max.shape, 1, torch.float32)
    else:
        out, *statistics = job.target.attention(launch)
        row_max, row_sum = (columns.narrow(3, 0, 1) for columns in statistics)
    out = out.narrow(3, 0, job.call.value.shape[3]).to(job.call.query.dtype)
    if (empty := launch.masking.empty_rows) is None:
        return out, row_max, row_sum
    return (
        out.masked_fill(empty, 0),
        row_max.masked_fill(empty, -torch.inf),
        row_sum.masked_fill(empty, 0),
    )


def _pull_back(job: Job, strip: Strip, upstream: Upstream) -> tuple[Array, Array, Array]:
    launch, target = _launch(job, strip), job.target
    grad_out, grad_lse, out, row_max, row_sum = upstream.rows(strip.queries)
    rows, dtype = row_max.shape, launch.query.dtype
    grad_lse, row_max, row_sum = (t.reshape(*rows, 1) for t in (grad_lse, row_max, row_sum))
    grad_out = grad_out.to(dtype)
    if job.lse_columns:
        # The op takes no gradient of lse. It computes weight * (grad_out . (value - out)), so one
        # more column, with 1 in the values, 0 in `out` and grad_lse in `grad_out`, adds it.
        grad_out = target.cat([grad_out, grad_lse.to(dtype)], 3)
    if (empty := launch.masking.empty_rows) is not None:
        # These statistics give each hidden pair the weight 0.
        row_max, row_sum = row_max.masked_fill(empty, 0), row_sum.masked_fill(empty, 1)
        grad_out = grad_out.masked_fill(empty, 0)
    grad_query, grad_key, grad_value = target.attention_backward(
        launch,
        *(_padded(job, array, launch.value.shape[3]) for array in (grad_out, out.to(dtype))),
        *(column.expand(*rows, _STATISTIC_COLUMNS) for column in (row_max, row_sum)),
    )
    if launch.bias is not None:
        grad_query = grad_query * _scale(job)
    depth, value_depth = job.call.query.shape[3], job.call.value.shape[3]
    return (
        grad_query.narrow(3, 0, depth),
        grad_key.narrow(3, 0, depth),
        grad_value.narrow(3, 0, value_depth),
    )


def _scale(job: Job) -> float:
    return job.call.scale * job.plan.affine.slope


def _launch(job: Job, strip: Strip) -> Launch:
    query = job.call.query.narrow(2, *strip.queries)
    key, value = (job.pairs.keys_of(array, strip) for array in job.call[1:3])
    scale = _scale(job)
    masking, bias = _mask_and_bias(job, strip)
    if masking.sparse_mode and job.plan.offset is not None:
        # A graph from cache_compile runs without its guards. At other lengths this reshape fails,
        # where the sparse mode would silently shift the band.
        query = query.reshape(*query.shape[:2], key.shape[2] - job.plan.offset, query.shape[3])
    if bias is not None:
        # The op takes its bias in the dtype of the queries, and adds it before it scales.
        query, key, value = (array.to(torch.float32) for array in (query, key, value))
        query, scale = query * scale, 1.0
    if job.lse_columns:
        ones = job.target.full((*value.shape[:3], job.lse_columns), 1, value.dtype)
        value = job.target.cat([value, ones], 3)
    # The keys must be as deep as the values, and float32 is only safe in multiples of 4.
    step = 4 if query.dtype is torch.float32 else 1
    depth, value_depth = (-(-array.shape[3] // step) * step for array in (query, value))
    query, key = (_padded(job, array, max(depth, value_depth)) for array in (query, key))
    return Launch(query, key, _padded(job, value, value_depth), scale, masking, bias)


def _padded(job: Job, array: Array, depth: int) -> Array:
    if array.shape[3] == depth:
        return array
    zeros = job.target.full((*array.shape[:3], depth - array.shape[3]), 0, array.dtype)
    return job.target.cat([array, zeros], 3)


def _mask_and_bias(job: Job, strip: Strip) -> tuple[Masking, Array | None]:
    if job.plan.sparse is not None:
        return _sparse_masking(job, job.plan.sparse), None
    pairs, (batches, heads, _, _) = job.pairs, job.call.extents
    indices = pairs.indices(strip)
    matrix = (indices["q_idx"].shape[2], indices["kv_idx"].shape[3])
    visible, bias = pairs.visible(indices), None
    if job.plan.affine.has_bias:
        assert pairs.score_mod is not None
        zero = job.target.scalar(0.0, torch.float32)
        bias = pairs.evaluate(pairs.score_mod, {**indices, "score": zero}, visible)
        # What the op makes of an infinite bias is not documented, even at a hidden pair.
        is_finite = bias != -torch.inf
        visible = is_finite if visible is None else visible & is_finite
        bias = bias.clamp_min(_LOWEST_BIAS).where(visible, 0)
        bias = bias.expand(bias.shape[0], heads, *matrix)
    if visible is None:
        return Masking(), bias
    # A mask for each head must also be one for each batch entry.
    planes = (visible.shape[0], 1) if is_one(visible.shape[1]) else (batches, heads)
    hidden = (~visible).expand(*planes, *matrix)
    return Masking(hidden, empty_rows=~visible.any(3, keepdim=True)), bias


def _sparse_masking(job: Job, sparse: Masking) -> Masking:
    if not sparse.sparse_mode:
        return sparse
    sparse = sparse._replace(hidden=job.target.compressed_mask(sparse.prefixes is not None))
    if not job.plan.has_empty_rows:
        return sparse
    _, _, queries, keys = job.call.extents
    diagonal = job.target.arange(keys - queries, queries).reshape(queries, 1)
    ends_too_soon = diagonal + sparse.next_tokens < 0
    starts_too_late = diagonal - sparse.pre_tokens >= keys
    return sparse._replace(empty_rows=ends_too_soon | starts_too_late)
