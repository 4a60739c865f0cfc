"""The lists of a BlockMask as the ops take them, and their checks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The limit of every length. torch also gives this block size to a mask that fits any length.
MAX_LENGTH = 1 << 30

HIDDEN, PARTIAL, FULL = 0, 1, 2
LIST_NAMES = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


class BlockGrid(NamedTuple):
    queries: int
    keys: int
    q_block: int
    kv_block: int

    @property
    def rows(self) -> int:
        return (self.queries + self.q_block - 1) // self.q_block

    @property
    def columns(self) -> int:
        return (self.keys + self.kv_block - 1) // self.kv_block


class BlockLists(NamedTuple):
    """Counts `[B, H, rows]` and indices `[B, H, rows, n]`, in the order of LIST_NAMES.

    All are int32 and share B and H, which may be 1. The two for full blocks may be missing.
    """

    grid: BlockGrid
    tensors: tuple[Tensor, ...]

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.tensors[::2], self.tensors[1::2], strict=True))


def check_list_shapes(tensors: Sequence[Tensor], grid: Sequence[int], query: Tensor) -> None:
    if (len(tensors), len(grid)) not in ((0, 0), (2, 4), (4, 4)):
        raise ValueError(
            f"flex_attention: got {len(tensors)} block_lists and {len(grid)} numbers in "
            "block_grid. Pass none of either, or 2 or 4 lists with 4 numbers."
        )
    if grid and (grid[2] < 1 or grid[3] < 1):
        raise ValueError(
            f"flex_attention: block_mask has BLOCK_SIZE {tuple(grid[2:])}. Use positive sizes."
        )
    device = query.device
    for name, tensor in zip(LIST_NAMES, tensors, strict=False):
        if tensor.device != device:
            raise ValueError(
                f"flex_attention: block_mask.{name} is on {tensor.device} but query is on "
                f"{device}. Move the mask with block_mask.to(query.device)."
            )
        if tensor.dtype not in (torch.int32, torch.int64):
            raise TypeError(
                f"flex_attention: block_mask.{name} is {tensor.dtype}. Use torch.int32."
            )
    for counts, indices in zip(tensors[::2], tensors[1::2], strict=True):
        if not 1 <= counts.dim() <= 3 or indices.shape[:-1] != counts.shape:
            raise ValueError(
                f"flex_attention: block_mask has block counts of shape {tuple(counts.shape)} and "
                f"indices of shape {tuple(indices.shape)}. Use [B, H, rows] and [B, H, rows, n]."
            )
        batches, heads = _batches_and_heads(counts)
        for what, letter, has, needs in (
            ("batch size", "B", batches, query.shape[0]),
            ("head count", "H", heads, query.shape[1]),
        ):
            if has != 1 and has != needs:
                raise ValueError(
                    f"flex_attention: block_mask has {what} {has} but query has {needs}. "
                    f"Create it with {letter}={needs}, or {letter}=None if the mask ignores it."
                )


def _batches_and_heads(counts: Tensor) -> tuple[int, ...]:
    return (1, 1, *counts.shape[:-1])[-2:]


def fitted_grid(
    tensors: Sequence[Tensor], mask_grid: Sequence[int], queries: int, keys: int
) -> BlockGrid:
    """Checks that the mask was made for these lengths.

    No fake kernel calls this. It would tie the mask's sizes to dynamic lengths, and Dynamo would
    turn the ValueError into one of its own.
    """
    made_for = BlockGrid(*mask_grid)
    q_block, kv_block = made_for.q_block, made_for.kv_block
    fits = (made_for.queries, made_for.keys) == (queries, keys)
    if not fits and (q_block, kv_block) != (MAX_LENGTH, MAX_LENGTH):
        raise ValueError(
            f"flex_attention: block_mask was made for {int(made_for.queries)} queries and "
            f"{int(made_for.keys)} keys, but the call has {int(queries)} queries and {int(keys)} "
            "keys. Create a mask for these lengths, or pass the function itself as mask_mod=."
        )
    grid = BlockGrid(
        queries=queries,
        keys=keys,
        q_block=min(q_block, MAX_LENGTH),
        kv_block=min(kv_block, MAX_LENGTH),
    )
    for counts in tensors[::2]:
        if counts.shape[-1] < grid.rows:
            raise ValueError(
                f"flex_attention: block_mask lists {counts.shape[-1]} rows of blocks, but "
                f"{queries} queries in blocks of {q_block} need {grid.rows}. List them all."
            )
    return grid


def fitted_lists(
    tensors: Sequence[Tensor], mask_grid: Sequence[int], queries: int, keys: int
) -> BlockLists | None:
    if not tensors:
        return None
    grid = fitted_grid(tensors, mask_grid, queries, keys)
    lists = [_as_int32(tensor) for tensor in tensors]
    if lists[0].dim() != 3 or lists[0].shape != lists[-2].shape:
        partial, full = _batches_and_heads(lists[0]), _batches_and_heads(lists[-2])
        shared = [b if a == 1 else a for a, b in zip(partial, full, strict=True)]
        lists = [t.expand(*shared, *t.shape[-1 - n % 2 :]) for n, t in enumerate(lists)]
    return BlockLists(grid=grid, tensors=tuple(lists))


def _as_int32(tensor: Tensor) -> Tensor:
    # Clamping keeps a bad value bad, where narrowing could wrap it into range.
    return tensor if tensor.dtype is torch.int32 else tensor.clamp(-(2**31), 2**31 - 1).int()


def listed_entries(counts: Tensor, indices: Tensor) -> Tensor:
    return torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]


def check_list_values(lists: BlockLists) -> None:
    """Reads the lists on the host."""
    rows, columns = lists.grid.rows, lists.grid.columns
    for position, (counts, indices) in enumerate(lists.pairs()):
        counts, indices = counts[:, :, :rows], indices[:, :, :rows]
        too_many = (counts < 0) | (counts > indices.shape[-1])
        outside = listed_entries(counts, indices) & ((indices < 0) | (indices >= columns))
        for name, values, is_bad, highest in (
            (LIST_NAMES[2 * position], counts, too_many, indices.shape[-1]),
            (LIST_NAMES[2 * position + 1], indices, outside, columns - 1),
        ):
            if is_bad.any():
                where = is_bad.nonzero()[0].tolist()
                raise ValueError(
                    f"flex_attention: block_mask.{name}{where} is {int(values[tuple(where)])}, "
                    f"which is out of range. With {lists.grid.keys} keys in blocks of "
                    f"{lists.grid.kv_block}, use values from 0 to {highest}."
                )
