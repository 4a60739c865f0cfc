"""`fused_paged`: any mix of decoding and prefill, with no mask or a band, in one launch.

The op wants each row in a sequence, and each sequence to have a key. So the rows of padding form
one more sequence, and the results of rows that should see nothing are overwritten.
"""

import itertools
from typing import Any, NamedTuple

import torch

from torch_npu_ext.meta.attention.routes import Obstacle
from torch_npu_ext.mods.bands import Band
from torch_npu_ext.npu.routes.band import MODE_NAMES
from torch_npu_ext.npu.targets.interface import (
    ANY_DISTANCE,
    BAND,
    BOTTOM_RIGHT,
    WHOLE_MASK,
    Array,
    Masking,
    PagedLaunch,
)
from torch_npu_ext.npu.varlen import inference
from torch_npu_ext.npu.varlen.inference import PagedPlan
from torch_npu_ext.npu.varlen.job import RaggedJob, Tokens
from torch_npu_ext.npu.vendor_attention import MAX_LENGTH, not_this_route

_DEPTHS, _MAX_PAGE_SIZE = (64, 128), 128
MAX_SEQUENCES = 4095  # The op takes one more, which is the padding.


class _Paging(NamedTuple):
    table: Array | None  # None stands for the call's own.
    query_ends: Any
    key_lengths: Any
    empty_rows: Array | None


def plan(job: RaggedJob, scale: float) -> PagedPlan | Obstacle:
    if not (job.may_read_host or job.under_ge):
        reason = "the op takes its lengths on the host, which this graph does not read"
        return not_this_route("graph", reason)
    if (band := job.band) is None:
        return not_this_route("mask", "the mask is not proved to be a band around the diagonal")
    _, page_size, _, depth = job.known.key.shape
    if depth not in _DEPTHS or page_size > _MAX_PAGE_SIZE:
        reason = f"its head dim is 64 or 128, and its page size at most {_MAX_PAGE_SIZE}"
        return not_this_route("size", reason)
    if job.known.cu_seq_q.shape[0] - 1 > MAX_SEQUENCES or job.known.query.shape[0] >= MAX_LENGTH:
        reason = f"it takes {MAX_SEQUENCES} sequences, and fewer than {MAX_LENGTH} tokens"
        return not_this_route("size", reason)
    masking = _sparse_mode(band)
    return PagedPlan(
        f"one launch of the vendor's paged attention, with {MODE_NAMES[masking.sparse_mode]}",
        launch=lambda: _launch(job, scale, band, masking),
        count_pairs=lambda: _count_pairs(job, band),
    )


def _sparse_mode(band: Band) -> Masking:
    if band.shows_all:
        return Masking()
    if band == Band(high=0):
        return Masking(sparse_mode=BOTTOM_RIGHT, next_tokens=0)
    before = ANY_DISTANCE if band.low is None else min(-band.low, ANY_DISTANCE)
    after = ANY_DISTANCE if band.high is None else min(band.high, ANY_DISTANCE)
    return Masking(sparse_mode=BAND, pre_tokens=before, next_tokens=after)


def _launch(
    job: RaggedJob, scale: float, band: Band, masking: Masking
) -> tuple[PagedLaunch, Array | None]:
    target, (query, key, value) = job.target, job.args.qkv
    if masking.sparse_mode != WHOLE_MASK:
        masking = masking._replace(hidden=target.compressed_mask(with_prefix=False))
    if job.may_read_host:
        paging = job.memo.get(("paging", band.high), lambda: _from_host(job, band))
    else:
        paging = _from_device(job, band)
        query = target.cat([query, query.narrow(0, 0, 1)], 0)
    table, ends, lengths, empty_rows = paging
    table = job.args.block_table if table is None else table
    return PagedLaunch(query, key, value, table, ends, lengths, scale, masking), empty_rows


def _sees_nothing(tokens: Tokens, band: Band) -> Array:
    empty = tokens.keys == 0
    empty = empty if band.high is None else empty | (tokens.position + band.high < 0)
    return empty.reshape(empty.shape[0], 1)


def _from_host(job: RaggedJob, band: Band) -> _Paging:
    _, queries, _, keys = job.lengths
    padding = job.sizes.tokens - sum(queries)
    table: Any = job.args.block_table
    if all(0 < rows <= seen for rows, seen in zip(queries, keys, strict=True)) and not padding:
        # The memo must not hold the caller's tensor, or it would never be freed.
        table = None if table.dtype is torch.int32 else table.int()
        return _Paging(table, list(itertools.accumulate(queries)), keys, None)
    kept = [number for number, rows in enumerate(queries) if rows]
    pages = job.on_host["block_table"][kept + [0] * bool(padding)]
    return _Paging(
        table=job.uploaded(pages.clamp(0, job.args.key.shape[0] - 1), torch.int32),
        query_ends=list(itertools.accumulate(filter(None, (*queries, padding)))),
        key_lengths=[max(keys[number], 1) for number in kept] + [1] * bool(padding),
        empty_rows=job.uploaded(_sees_nothing(job.tokens_on_host(), band), torch.bool),
    )


def _from_device(job: RaggedJob, band: Band) -> _Paging:
    """The padding gets a spare row, so that it is never an empty sequence."""
    target, (count, tokens, *_) = job.target, job.sizes
    starts, queries, _, keys = job.on_device
    # Each end is the largest so far. The op would leave its tensors if one were to fall.
    order = target.arange(0, count)
    so_far = (starts + queries).reshape(1, count).masked_fill(order > order.reshape(count, 1), 0)
    one, table = target.full((1,), 1, torch.int64), job.pages_on_device()
    return _Paging(
        table=target.cat([table, table.narrow(0, 0, 1)], 0),
        query_ends=target.cat([so_far.amax(1), one + tokens], 0),
        key_lengths=target.cat([keys.clamp_min(1), one], 0),
        empty_rows=_sees_nothing(job.tokens_on_device(), band),
    )


def _count_pairs(job: RaggedJob, band: Band) -> int:
    first, stop = job.tokens_on_host().runs_in(band)
    return int(job.sizes.heads * (stop - first).clamp_min(0).sum())


ROUTE = inference.route("fused_paged", plan)
