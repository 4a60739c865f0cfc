"""Checks and fake kernel of block_states, the op behind create_block_mask."""

import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu_ext.meta.block_lists import BlockGrid
from torch_npu_ext.meta.captures import checked_program
from torch_npu_ext.meta.hints import parse_hints
from torch_npu_ext.mods.graph import Captures

SIZE_NAMES = ("B", "H", "Q_LEN", "KV_LEN", "BLOCK_SIZE[0]", "BLOCK_SIZE[1]")


def check_sizes(sizes: Sequence[int]) -> None:
    for name, size in zip(SIZE_NAMES, sizes, strict=True):
        lowest = 1 if name.startswith("BLOCK") else 0
        if isinstance(size, bool) or not isinstance(size, (numbers.Integral, torch.SymInt)):
            raise TypeError(f"create_block_mask: {name} is {size!r}. Pass an int.")
        if size < lowest:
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
    checked_program(mods, Captures(tensors, ints, floats), like.device)
    grid = BlockGrid(*sizes[2:])
    return like.new_empty((sizes[0], sizes[1], grid.rows, grid.columns), dtype=torch.uint8)
