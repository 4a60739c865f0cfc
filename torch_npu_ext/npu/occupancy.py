"""Which blocks of 128 queries and 128 keys have a visible pair, as the host knows it."""

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.block_lists import BlockGrid
from torch_npu_ext.npu.block_lists import blocks_listed, blocks_touched
from torch_npu_ext.npu.budget import budget_bytes
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.npu.pairs import Span, Strip

BLOCK = 128
# Lists with larger blocks than this say too little, so the mask itself is asked what it hides.
_COARSE_BLOCK = 512


def grid_of(job: NpuJob) -> BlockGrid:
    return BlockGrid(*job.call.extents[2:], BLOCK, BLOCK)


def occupancy(job: NpuJob, may_scan: bool) -> Tensor | None:
    """`[B or 1, rows, columns]` on the CPU, over all heads. None if nothing is known.

    A scan evaluates the whole mask and waits for the device, which a short call does not repay.
    """
    facts, grid = job.facts, grid_of(job)
    if (intervals := facts.intervals) is not None:
        return job.memo.get("touched", lambda: blocks_touched(intervals, grid))
    blocks = facts.blocks
    is_coarse = blocks is None or max(blocks.grid.q_block, blocks.grid.kv_block) > _COARSE_BLOCK
    if is_coarse and may_scan and facts.may_read_host and facts.mods.mask:
        return job.memo.get("scanned", lambda: _scanned(job, grid))
    return None if blocks is None else job.memo.get("listed", lambda: blocks_listed(blocks, grid))


def _scanned(job: NpuJob, grid: BlockGrid) -> Tensor:
    width = grid.columns * BLOCK
    step = max(budget_bytes() // (job.mask_bytes_per_pair * BLOCK * width), 1)
    parts = []
    for first in range(0, grid.rows, step):
        count = min(step, grid.rows - first)
        indices = job.pairs.indices(Strip(Span(first * BLOCK, count * BLOCK), (Span(0, width),)))
        # Where a block overhangs the edge, its last position is repeated.
        for name, length in (("q_idx", grid.queries), ("kv_idx", grid.keys)):
            indices[name] = indices[name].clamp_max(length - 1)
        visible = job.pairs.visible(indices)
        assert visible is not None
        pairs = visible.any(1).expand(-1, count * BLOCK, width)
        parts.append(pairs.reshape(-1, count, BLOCK, grid.columns, BLOCK).any(4).any(2))
    return torch.cat(parts, 1).cpu()
