"""Cuts the score matrix into tiles, and leaves out those that the block lists hide."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.block_lists import (
    FULL,
    HIDDEN,
    PARTIAL,
    BlockGrid,
    BlockLists,
    listed_entries,
)
from torch_npu_ext.meta.attention.flex_attention import Upstream, shares_keys

TILE_QUERIES = 128
_PAIRS_PER_TILE = 128 * 512  # For each head.


class Tile(NamedTuple):
    """Covers all batch entries and heads."""

    queries: slice
    keys: slice

    def pairs(self) -> int:
        return int((self.queries.stop - self.queries.start) * (self.keys.stop - self.keys.start))

    def indices(self, batches: int, heads: int, device: torch.device) -> dict[str, Tensor]:
        """The mods' arguments, shaped to broadcast to [batches, heads, queries, keys]."""
        queries, keys = (torch.arange(part.start, part.stop, device=device) for part in self)
        return {
            "batch": torch.arange(batches, device=device).view(-1, 1, 1, 1),
            "head": torch.arange(heads, device=device).view(1, -1, 1, 1),
            "q_idx": queries.view(1, 1, -1, 1),
            "kv_idx": keys.view(1, 1, 1, -1),
        }


class BlockMap(NamedTuple):
    """The lists as HIDDEN, PARTIAL or FULL for each block: `[B or 1, H or 1, rows, columns]`."""

    grid: BlockGrid
    states: Tensor

    @classmethod
    def of(cls, lists: BlockLists) -> "BlockMap":
        rows, columns = lists.grid.rows, lists.grid.columns
        shape = (*lists.tensors[0].shape[:2], rows, columns + 1)
        states = lists.tensors[0].new_full(shape, HIDDEN, dtype=torch.uint8)
        for state, (counts, indices) in zip((PARTIAL, FULL), lists.pairs(), strict=False):
            counts, indices = counts[:, :, :rows], indices[:, :, :rows]
            # Entries beyond a row's count go to a spare column.
            targets = torch.where(listed_entries(counts, indices), indices, columns)
            states = states.scatter(3, targets.long(), state)
        return cls(lists.grid, states[..., :columns])

    def by_pair(self, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        rows = self.states.index_select(2, q_idx.flatten() // self.grid.q_block)
        return rows.index_select(3, kv_idx.flatten() // self.grid.kv_block)

    def is_full(self, tile: Tile) -> bool:
        rows = _blocks(tile.queries, self.grid.q_block)
        columns = _blocks(tile.keys, self.grid.kv_block)
        return bool((self.states[:, :, rows, columns] == FULL).all())

    def listed_keys(self, queries: slice) -> list[slice]:
        """The runs of keys that any of these queries may see. Reads the states on the host."""
        strip = self.states[:, :, _blocks(queries, self.grid.q_block)]
        runs: list[slice] = []
        for column in strip.amax((0, 1, 2)).nonzero().flatten().tolist():
            start = column * self.grid.kv_block
            stop = min(start + self.grid.kv_block, self.grid.keys)
            # A small gap costs less to compute than another tile costs to launch.
            if runs and start - runs[-1].stop < 64:
                start = runs.pop().start
            runs.append(slice(start, stop))
        return runs


def block_edges(
    length: int, block: int, device: torch.device | str = "cpu"
) -> tuple[Tensor, Tensor]:
    """The first and the last position of each block."""
    first = torch.arange(0, length, block, device=device)
    return first, (first + block).clamp(max=length) - 1


def regridded(listed: Tensor, own: BlockGrid, wanted: BlockGrid) -> Tensor:
    """For each block of another grid, whether a part of it is listed. `listed` ends in its grid."""
    for dim, length, old, new in (
        (-2, own.queries, own.q_block, wanted.q_block),
        (-1, own.keys, own.kv_block, wanted.kv_block),
    ):
        if old != new:
            first, last = (edge // old for edge in block_edges(length, new, listed.device))
            so_far = listed.cumsum(dim, dtype=torch.int32)
            later = so_far.index_select(dim, last) > so_far.index_select(dim, first)
            listed = listed.index_select(dim, first) | later
    return listed


def _blocks(positions: slice, size: int) -> slice:
    return slice(positions.start // size, (positions.stop - 1) // size + 1)


def pieces(whole: slice, size: int) -> Iterator[slice]:
    for start in range(whole.start, whole.stop, size):
        yield slice(start, min(start + size, whole.stop))


def tiles_of_strip(queries: slice, keys: int, blocks: BlockMap | None) -> Iterator[Tile]:
    width = _PAIRS_PER_TILE // (queries.stop - queries.start)
    for run in blocks.listed_keys(queries) if blocks else [slice(0, keys)]:
        for piece in pieces(run, width):
            yield Tile(queries, piece)


def grouped(per_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """[B, H, n, D] with all the rows that share keys in one matrix, so that no key is repeated."""
    batches, heads, rows, depth = per_head.shape
    kv_heads = per_kv_head.shape[1]
    if shares_keys(per_head, per_kv_head):
        rows_of_group = heads // kv_heads * batches * rows
        return per_head.transpose(0, 1).reshape(1, kv_heads, rows_of_group, depth)
    return per_head.reshape(batches, kv_heads, heads // kv_heads * rows, depth)


def ungrouped(groups: Tensor, per_head: Tensor) -> Tensor:
    """Undoes `grouped(per_head, ...)`, for an array of any depth."""
    batches, heads, rows, _ = per_head.shape
    if shares_keys(per_head, groups):
        return groups.reshape(heads, batches, rows, groups.shape[3]).transpose(0, 1)
    return groups.reshape(batches, heads, rows, groups.shape[3])


def per_head_product(per_head: Tensor, per_kv_head: Tensor) -> Tensor:
    return ungrouped(grouped(per_head, per_kv_head) @ per_kv_head, per_head)


def per_key_product(per_pair: Tensor, per_query: Tensor, keys: Tensor) -> Tensor:
    """For each key, the sum over the queries that use it of `per_pair` times `per_query`."""
    return grouped(per_pair, keys).mT @ grouped(per_query, keys)


def shift_for(row_max: Tensor) -> Tensor:
    # A row that sees nothing has max -inf, and -inf minus -inf is NaN. With 0 its weights are 0.
    return row_max.masked_fill(row_max == -torch.inf, 0.0)


def row_terms(upstream: Upstream) -> tuple[Tensor, Tensor, Tensor]:
    """The `shift`, `inverse_sum` and `delta` of each row, for backward.

    A weight is exp(score - shift) * inverse_sum, and its score's gradient is
    weight * (grad_out . value - delta).
    """
    grad_out, grad_lse, out, row_max, row_sum = upstream
    is_empty = row_sum == 0
    delta = (grad_out.to(row_sum.dtype) * out.to(row_sum.dtype)).sum(-1) - grad_lse
    inverse_sum = row_sum.reciprocal().masked_fill(is_empty, 0.0)
    return shift_for(row_max), inverse_sum, delta.masked_fill(is_empty, 0.0)
