"""`fused_paged_mask`: a decoding step with any mask that the heads share, in one launch.

Each token is a batch entry of its own. Where the host may not read the lengths, the op is told that
every entry fills its row of the table, and the mask hides the rest. So an aclgraph needs no update.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_npu_ext.meta.attention.routes import Obstacle
from torch_npu_ext.mods.graph import Captures
from torch_npu_ext.mods.lowering import Safe, lower
from torch_npu_ext.mods.positions import faults_placed_by, with_padding
from torch_npu_ext.npu.pairs import Pairs, Span, Strip
from torch_npu_ext.npu.renderer import Renderer
from torch_npu_ext.npu.targets.interface import Array, Masking, PagedLaunch, Size
from torch_npu_ext.npu.varlen import inference
from torch_npu_ext.npu.varlen.inference import PagedPlan
from torch_npu_ext.npu.varlen.job import MOST_DECODED, RaggedJob
from torch_npu_ext.npu.vendor_attention import MAX_DEPTH, not_this_route

_MAX_PAGE_SIZE, _MAX_TOKENS, _MAX_KEYS = 512, 65536, 262144


def takes_sizes(depth: int, page_size: int) -> bool:
    limits = ((depth, MAX_DEPTH), (page_size, _MAX_PAGE_SIZE))
    return all(0 < size <= most and size % inference.PAGE_STEP == 0 for size, most in limits)


def plan(job: RaggedJob, scale: float) -> PagedPlan | Obstacle:
    known = job.known
    if not job.is_decoding:
        return not_this_route("queries", f"max_q is above {MOST_DECODED}")
    if (mask := lower(job.program).mask) and "head" in mask.varies_with:
        return not_this_route("mask", "the mask may differ between heads")
    _, page_size, _, depth = known.key.shape
    if not takes_sizes(depth, page_size):
        reason = f"its head dim and page size are multiples of 16 up to {MAX_DEPTH}"
        return not_this_route("size", reason)
    assert known.block_table is not None
    if known.query.shape[0] > _MAX_TOKENS or known.block_table.shape[1] * page_size > _MAX_KEYS:
        reason = f"it takes {_MAX_TOKENS} tokens, and a table with room for {_MAX_KEYS} keys each"
        return not_this_route("size", reason)
    return PagedPlan(
        "one launch of the vendor's paged attention, with a mask for each query",
        launch=lambda: _launch(job, scale),
        count_pairs=lambda: job.sizes.heads * sum(_key_lengths(job, for_each_token=True)),
    )


def _columns(job: RaggedJob) -> Size:
    page_size = job.args.key.shape[1]
    return (job.most_keys + (page_size - 1)) // page_size


def _key_lengths(job: RaggedJob, for_each_token: bool = False) -> list[Size]:
    if job.may_read_host:
        return job.memo.get("keys", lambda: job.tokens_on_host().keys.clamp_min(1).tolist())
    return [_columns(job) * job.args.key.shape[1]] * (job.sizes.tokens if for_each_token else 1)


def _launch(job: RaggedJob, scale: float) -> tuple[PagedLaunch, Array]:
    tables, pages = job.memo.get("tokens", lambda: _tables_and_pages(job))
    captures = job.args.captures._replace(tensors=[*job.args.tensors, *tables])
    extents = (job.sizes.tokens, 1, 1, _columns(job) * job.args.key.shape[1])
    memo = job.memo_of_mod(with_padding(job.program).mask, captures, extents)
    hidden, empty_rows = memo.get("hidden", lambda: _hidden(job, captures, extents))
    masking = Masking(hidden=hidden)
    return PagedLaunch(*job.args.qkv, pages, None, _key_lengths(job), scale, masking), empty_rows


def _tables_and_pages(job: RaggedJob) -> tuple[Sequence[Array], Array]:
    """Each token's entry in the tables of `with_padding`, and its row of the block table."""
    sequence, position, keys = job.tokens_on_host() if job.may_read_host else job.tokens_on_device()
    tables: Any = (sequence, position, keys.clamp_max(1), keys)
    if job.may_read_host:
        tables = tuple(job.uploaded(torch.stack(tables)))
    pages = job.pages_on_device().narrow(1, 0, _columns(job))
    return tables, job.target.lookup(pages, [tables[0]])


def _hidden(job: RaggedJob, captures: Captures, extents: Sequence[Size]) -> tuple[Array, Array]:
    (count, _, _, width), is_checked = extents, job.may_read_host
    *_, sequence, position, _, keys = captures.tensors
    safe = Safe.of(captures, extents) if is_checked else Safe()
    mods = lower(with_padding(job.program), not is_checked, safe)
    renderer = Renderer(captures, job.known.query.device, job.target, extents)
    pairs = Pairs(renderer, mods, extents, None, is_checked)
    indices = pairs.indices(Strip(Span(0, 1), (Span(0, width),)))
    assert mods.mask is not None
    is_real = (keys > 0).reshape(count, 1, 1, 1) if mods.mask.checks else None
    with faults_placed_by(lambda row: (int(sequence[row]), int(position[row]))):
        visible = pairs.evaluate(mods.mask, indices, is_real).expand(count, 1, 1, width)
    return ~visible, ~visible.reshape(count, width).any(1, keepdim=True)


ROUTE = inference.route("fused_paged_mask", plan)
