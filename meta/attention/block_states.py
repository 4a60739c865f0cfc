"""Checks and fake kernel of block_states, the op behind create_block_mask."""

import numbers
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.compat.tracing import holds, unassuming
from torch_npu_ext.meta.attention.block_lists import BlockGrid
from torch_npu_ext.meta.attention.captures import checked_program
from torch_npu_ext.meta.attention.hints import parse_hints
from torch_npu_ext.mods.graph import Captures

SIZE_NAMES = ("B", "H", "Q_LEN", "KV_LEN", "BLOCK_SIZE[0]", "BLOCK_SIZE[1]")


class MaskSizes(NamedTuple):
    """The op's `sizes`, in their order."""

    batches: int
    heads: int
    queries: int
    keys: int
    q_block: int
    kv_block: int

    @property
    def extents(self) -> tuple[int, int, int, int]:
        return self.batches, self.heads, self.queries, self.keys

    @property
    def grid(self) -> BlockGrid:
        return BlockGrid(
            queries=self.queries, keys=self.keys, q_block=self.q_block, kv_block=self.kv_block
        )

    @property
    def states_shape(self) -> tuple[int, int, int, int]:
        return self.batches, self.heads, self.grid.rows, self.grid.columns


def check_sizes(sizes: Sequence[int]) -> None:
    for name, size in zip(SIZE_NAMES, sizes, strict=True):
        lowest = 1 if name.startswith("BLOCK") else 0
        if isinstance(size, bool) or not isinstance(size, (numbers.Integral, torch.SymInt)):
            raise TypeError(f"create_block_mask: {name} is {size!r}. Pass an int.")
        if holds(size < lowest):
            raise ValueError(f"create_block_mask: {name} is {size}. Pass at least {lowest}.")


def empty_states(
    like: Tensor,
    mods: str,
    tensors: Sequence[Tensor],
    ints: Sequence[int],
    floats: Sequence[float],
    sizes: Sequence[int],
    hints: str = "",
) -> Tensor:
    parse_hints(hints)
    check_sizes(sizes)
    checked_program(mods, Captures(tensors=tensors, ints=ints, floats=floats), like.device)
    batches, heads, *blocks = MaskSizes(*sizes).states_shape
    return like.new_empty((batches, heads, *map(_as_traced, blocks)), dtype=torch.uint8)


def _as_traced(blocks: int) -> int:
    """Export would assume that a dynamic count of blocks is never 1, and refuse short lengths."""
    is_at_risk = not isinstance(blocks, int) and torch.compiler.is_exporting()
    return unassuming(blocks) if is_at_risk else blocks
