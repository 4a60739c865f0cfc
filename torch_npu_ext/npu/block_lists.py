"""What eager learns from a BlockMask's lists, once they are on the host."""

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.block_lists import FULL, HIDDEN, MAX_LENGTH, BlockGrid
from torch_npu_ext.mods.bands import Band
from torch_npu_ext.mods.runs import Intervals
from torch_npu_ext.portable.tiles import BlockMap, block_edges, regridded


def _agrees(blocks: BlockMap, shows_some: Tensor, shows_all: Tensor) -> bool:
    states = blocks.states
    return not bool(((states == HIDDEN) & shows_some | (states == FULL) & ~shows_all).any())


def lists_follow(blocks: BlockMap, bands: list[Band]) -> bool:
    """Whether the lists hide only what the bands hide, and fill only what they show.

    `bands` has one for all batch entries, or one for each.
    """
    queries, keys, q_block, kv_block = blocks.grid
    first_query, last_query = (edge[:, None] for edge in block_edges(queries, q_block))
    first_key, last_key = block_edges(keys, kv_block)
    low, high, prefix = (
        torch.tensor([default if bound is None else bound for bound in bounds], device="cpu").view(
            -1, 1, 1, 1
        )
        for bounds, default in zip(
            zip(*bands, strict=True), (-MAX_LENGTH, MAX_LENGTH, 0), strict=True
        )
    )
    overlaps = (last_key - first_query >= low) & (first_key - last_query <= high) & (low <= high)
    first_banded = torch.maximum(first_key, prefix)
    inside = (first_banded - last_query >= low) & (last_key - first_query <= high)
    return _agrees(blocks, overlaps | (first_key < prefix), inside | (last_key < prefix))


def lists_follow_intervals(blocks: BlockMap, intervals: Intervals) -> bool:
    grid = blocks.grid
    first_key, last_key = block_edges(grid.keys, grid.kv_block)
    rows = (torch.arange(grid.queries, device="cpu") // grid.q_block).expand_as(intervals.first)
    latest_first, earliest_stop = (
        ends.new_zeros(len(ends), grid.rows).scatter_reduce(1, rows, ends, how, include_self=False)
        for ends, how in zip(intervals, ("amax", "amin"), strict=True)
    )
    shows_all = (latest_first[..., None] <= first_key) & (last_key < earliest_stop[..., None])
    return _agrees(blocks, blocks_touched(intervals, grid)[:, None], shows_all[:, None])


def blocks_touched(intervals: Intervals, grid: BlockGrid) -> Tensor:
    """`[B or 1, rows, columns]`: whether a block has a visible pair."""
    batches, width = len(intervals.first), grid.columns + 1
    rows = torch.arange(grid.queries, device="cpu") // grid.q_block * width
    # Each run adds 1 at its first block and takes it away after its last.
    changes = torch.zeros(batches, grid.rows * width, dtype=torch.int32, device="cpu")
    step = intervals.sees.int()
    changes.scatter_add_(1, rows + intervals.first // grid.kv_block, step)
    changes.scatter_add_(1, rows + (intervals.stop + grid.kv_block - 1) // grid.kv_block, -step)
    return changes.view(batches, grid.rows, width).cumsum_(2)[..., :-1] > 0


def blocks_listed(blocks: BlockMap, grid: BlockGrid) -> Tensor:
    """`[B or 1, rows, columns]` of another grid: whether any head lists a part of a block."""
    return regridded((blocks.states != HIDDEN).any(1), blocks.grid, grid)


def fills_later_keys(blocks: BlockMap) -> bool:
    """Whether a full block, which skips the mask mod, shows a query a key after its own."""
    queries, keys, q_block, kv_block = blocks.grid
    crosses = block_edges(keys, kv_block)[1] > block_edges(queries, q_block)[0][:, None]
    return bool(((blocks.states == FULL) & crosses).any())
