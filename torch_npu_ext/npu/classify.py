"""Finds the hidden, partial and full blocks of a mask inside a graph, with no host read."""

import torch

from torch_npu_ext.meta.attention.block_states import MaskSizes
from torch_npu_ext.mods.graph import Program
from torch_npu_ext.mods.lowering import lower
from torch_npu_ext.npu.budget import budget_bytes
from torch_npu_ext.npu.job import MAX_GE_STRIPS
from torch_npu_ext.npu.pairs import Pairs, Span, Strip
from torch_npu_ext.npu.renderer import Renderer
from torch_npu_ext.npu.targets.interface import Array, Size, is_static


def _smaller(first: Size, second: Size) -> Size:
    if is_static(first, second):
        return min(first, second)
    return second.clamp_max(first) if is_static(first) else first.clamp_max(second)


def block_states(renderer: Renderer, program: Program, sizes: MaskSizes, under_ge: bool) -> Array:
    """uint8 for each block: 0 hidden, 1 partial, 2 full."""
    pairs = Pairs(renderer, lower(program, clamps=True), sizes.extents, lists=None, checked=False)
    batches, heads, grid = sizes.batches, sizes.heads, sizes.grid
    rows, columns = grid.rows, grid.columns
    height, width = _smaller(grid.q_block, grid.queries), _smaller(grid.kv_block, grid.keys)
    pairs_per_row = batches * heads * height * columns * width
    block_rows = [Span(0, rows)]
    if is_static(rows, pairs_per_row):
        step = max(budget_bytes() // (torch.int64.itemsize * pairs_per_row), 1)
        step = max(step, -(-rows // MAX_GE_STRIPS)) if under_ge else step
        block_rows = [Span(first, min(step, rows - first)) for first in range(0, rows, step)]

    states = []
    for first, count in block_rows:
        indices = pairs.indices(
            Strip(Span(first * height, count * height), (Span(0, columns * width),))
        )
        visible = (indices["q_idx"] < grid.queries) & (indices["kv_idx"] < grid.keys)
        if (by_mod := pairs.visible(indices)) is not None:
            visible = visible & by_mod
        blocks = visible.reshape(*visible.shape[:2], count, height, columns, width)
        some, some_hidden = (marks.any(5).any(3) for marks in (blocks, ~blocks))
        # As in torch, a block that overhangs the edge is never full.
        is_whole = (
            pairs.target.scalar(height * width - grid.q_block * grid.kv_block, torch.int64) == 0
        )
        state = some.to(torch.int32) + (~some_hidden & is_whole).to(torch.int32)
        states.append(state.to(torch.uint8).expand(batches, heads, count, columns))
    return pairs.target.cat(states, 2)
