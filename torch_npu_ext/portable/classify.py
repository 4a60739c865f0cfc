"""Finds the hidden, partial and full blocks of a mask, a bounded number of pairs at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.block_lists import FULL, HIDDEN, PARTIAL, BlockGrid
from torch_npu_ext.mods.graph import Captures, Program
from torch_npu_ext.mods.lowering import lower
from torch_npu_ext.mods.torch_renderer import TorchRenderer
from torch_npu_ext.portable.mod_values import evaluate_checked
from torch_npu_ext.portable.tiles import Tile, pieces

_PAIRS_AT_ONCE = 1 << 20


def classify(program: Program, captures: Captures, grid: BlockGrid, states: Tensor) -> None:
    renderer, mask = TorchRenderer(captures, states.device), lower(program).mask

    def visible(indices: dict[str, Tensor]) -> Tensor:
        if mask is None:
            return states.new_ones((), dtype=torch.bool)
        return evaluate_checked(renderer, mask, indices, None)

    classify_with(visible, grid, states)


def classify_with(
    visible: Callable[[dict[str, Tensor]], Tensor], grid: BlockGrid, states: Tensor
) -> None:
    batches, heads = states.shape[:2]
    budget = max(_PAIRS_AT_ONCE // (batches * heads), 1)
    width = min(grid.keys, max(budget // grid.q_block // grid.kv_block, 1) * grid.kv_block)
    height = max(budget // width, 1)
    if height > grid.q_block:
        height -= height % grid.q_block
    some_visible = torch.zeros_like(states, dtype=torch.bool)
    all_visible = torch.ones_like(some_visible)

    # A block that is taller than the budget allows is visited in several pieces.
    for strip in pieces(slice(0, grid.queries), max(height, grid.q_block)):
        for queries in pieces(strip, height):
            for keys in pieces(slice(0, grid.keys), width):
                indices = Tile(queries, keys).indices(batches, heads, states.device)
                pairs, _, _ = torch.broadcast_tensors(
                    visible(indices), indices["q_idx"], indices["kv_idx"]
                )
                blocks = _in_blocks(pairs, grid)
                row, column = queries.start // grid.q_block, keys.start // grid.kv_block
                rows = slice(row, row + blocks.shape[2])
                columns = slice(column, column + blocks.shape[4])
                some_visible[:, :, rows, columns] |= blocks.amax(3).amax(-1).bool()
                all_visible[:, :, rows, columns] &= blocks.amin(3).amin(-1).bool()

    # As in torch, a block that overhangs the edge is never full.
    all_visible[:, :, grid.queries // grid.q_block :] = False
    all_visible[:, :, :, grid.keys // grid.kv_block :] = False
    states.copy_(torch.where(all_visible, FULL, torch.where(some_visible, PARTIAL, HIDDEN)))


def _in_blocks(pairs: Tensor, grid: BlockGrid) -> Tensor:
    """[B, H, queries, keys] -> [B, H, rows, queries of a block, columns, keys of a block]."""
    queries, keys = pairs.shape[2:]
    height, width = min(grid.q_block, queries), min(grid.kv_block, keys)
    padded = torch.nn.functional.pad(
        pairs.to(torch.uint8), (0, -keys % width, 0, -queries % height)
    )
    return padded.unflatten(3, (-1, width)).unflatten(2, (-1, height))
