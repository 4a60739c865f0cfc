"""`fused_paged_mask`: a decoding step with any mask that the heads share, in one launch.

Each token is a batch entry of its own. Where the host may not read the lengths, the op is told that
every entry fills its row of the table, and the mask hides the rest. So an aclgraph needs no update.
"""

import torch

from torch_npu_ext.meta.attention.routes import Obstacle
from torch_npu_ext.mods.lowering import Safe, lower
from torch_npu_ext.mods.positions import faults_placed_by, with_padding
from torch_npu_ext.npu.pairs import Pairs, Span, Strip
from torch_npu_ext.npu.renderer import Renderer
from torch_npu_ext.npu.targets.interface import Array, Masking, PagedLaunch, Size
from torch_npu_ext.npu.varlen import inference
from torch_npu_ext.npu.varlen.inference import PagedPlan
from torch_npu_ext.npu.varlen.job import MOST_DECODED, RaggedJob, Tokens
from torch_npu_ext.npu.vendor_attention import MAX_DEPTH, not_this_route

_MAX_PAGE_SIZE, _MAX_TOKENS, _MAX_KEYS = 512, 65536, 262144


def plan(job: RaggedJob, scale: float) -> PagedPlan | Obstacle:
    known = job.known
    if not job.is_decoding:
        return not_this_route("queries", f"max_q is above {MOST_DECODED}")
    if (mask := lower(job.program).mask) and "head" in mask.varies_with:
        return not_this_route("mask", "the mask may differ between heads")
    _, page_size, _, depth = known.key.shape
    if depth % 16 or not 0 < depth <= MAX_DEPTH or page_size > _MAX_PAGE_SIZE:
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
    tokens, table = job.memo.get("tokens", lambda: _tokens_and_pages(job))
    count, keys = job.sizes.tokens, _columns(job) * job.args.key.shape[1]
    visible = _visible(job, tokens, keys).expand(count, 1, 1, keys)
    launch = PagedLaunch(
        *job.args.qkv, table, None, _key_lengths(job), scale, Masking(hidden=~visible)
    )
    return launch, ~visible.reshape(count, keys).any(1, keepdim=True)


def _tokens_and_pages(job: RaggedJob) -> tuple[Tokens, Array]:
    if job.may_read_host:
        tokens = Tokens(*job.uploaded(torch.stack(job.tokens_on_host())))
    else:
        tokens = job.tokens_on_device()
    pages = job.pages_on_device().narrow(1, 0, _columns(job))
    return tokens, job.target.lookup(pages, [tokens.sequence])


def _visible(job: RaggedJob, tokens: Tokens, keys: Size) -> Array:
    count, is_checked = job.sizes.tokens, job.may_read_host
    tables = (tokens.sequence, tokens.position, tokens.keys.clamp_max(1), tokens.keys)
    captures = job.args.captures._replace(tensors=[*job.args.tensors, *tables])
    extents = (count, 1, 1, keys)
    safe = Safe(frozenset(("batch", len(job.args.tensors) + n, 0) for n in range(len(tables))))
    mods = lower(with_padding(job.program), not is_checked, safe)
    renderer = Renderer(captures, job.known.query.device, job.target, extents)
    pairs = Pairs(renderer, mods, extents, None, is_checked)
    indices = pairs.indices(Strip(Span(0, 1), (Span(0, keys),)))
    assert mods.mask is not None
    is_real = (tokens.keys > 0).reshape(count, 1, 1, 1) if mods.mask.checks else None
    with faults_placed_by(lambda row: (int(tokens.sequence[row]), int(tokens.position[row]))):
        return pairs.evaluate(mods.mask, indices, is_real)


ROUTE = inference.route("fused_paged_mask", plan)
