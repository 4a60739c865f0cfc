"""Tells the kernels which tiles to visit, and in which of them the mask hides nothing."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.block_lists import FULL, HIDDEN, PARTIAL, BlockGrid
from torch_npu_ext.mods.bands import Band
from torch_npu_ext.portable.tiles import BlockMap, regridded
from torch_npu_ext.triton.integers import LIMIT
from torch_npu_ext.triton.spec import LARGEST_TILE, SMALLEST_TILE, largest_tile_in

# No two positions lie this far apart.
_OPEN = 4 * LIMIT


class Walk(NamedTuple):
    """`largest_tile` has the most queries and keys that a tile may have, to lie in one block."""

    kind: Literal["band", "lists", "fine_lists"]
    numbers: dict[str, int]
    tensors: tuple[Tensor, ...] = ()
    largest_tile: tuple[int, int] = (LARGEST_TILE, LARGEST_TILE)

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        return dict(zip(("key_lists", "row_lists", "states"), self.tensors, strict=False))


def along_band(band: Band, is_exact: bool) -> Walk:
    """The mask hides all pairs outside the band. Unless `is_exact`, it may hide any inside too."""
    ends = (-_OPEN if band.low is None else band.low, _OPEN if band.high is None else band.high)
    low, high = (max(min(end, _OPEN), -_OPEN) for end in ends)
    return Walk("band", {"low": low, "high": high, "is_exact": int(is_exact)})


def _block_sizes(grid: BlockGrid) -> list[int]:
    """A block that covers its whole axis may as well be a little larger."""
    return [
        -(-length // LARGEST_TILE) * LARGEST_TILE if block >= length else block
        for length, block in ((grid.queries, grid.q_block), (grid.keys, grid.kv_block))
    ]


def along_lists(blocks: BlockMap, device: torch.device) -> Walk:
    """The states may be on the host or on the device."""
    grid, states = blocks
    q_block, kv_block = _block_sizes(grid)
    is_fine = min(largest_tile_in(q_block), largest_tile_in(kv_block)) < SMALLEST_TILE
    numbers, extra = {}, []
    if is_fine:
        numbers = {"fine_q_block": q_block, "fine_kv_block": kv_block}
        extra, q_block, kv_block = [states.to(torch.int8)], LARGEST_TILE, LARGEST_TILE
        tiles = BlockGrid(grid.queries, grid.keys, q_block, kv_block)
        states = regridded(states != HIDDEN, grid, tiles) * PARTIAL
    tensors = [_lists(states), _lists(states.mT), *extra]
    return Walk(
        "fine_lists" if is_fine else "lists",
        numbers | {"q_block": q_block, "kv_block": kv_block},
        tuple(tensor.contiguous().to(device) for tensor in tensors),
        (largest_tile_in(q_block), largest_tile_in(kv_block)),
    )


def _lists(states: Tensor) -> Tensor:
    """For each row: how many blocks are full, how many are partial, and then both in order."""
    counts = [
        (states == state).sum(-1, keepdim=True, dtype=torch.int32) for state in (FULL, PARTIAL)
    ]
    # Ascend sorts integers on its slow CPU.
    order = states.float().sort(dim=-1, descending=True, stable=True).indices
    return torch.cat([*counts, order.int()], -1)


def count_pairs(walk: Walk, tile: tuple[int, int], queries: int, keys: int, offset: int = 0) -> Any:
    """The scores in forward's tiles for one sequence, as `[B or 1, H or 1]` or as a number."""
    first = torch.arange(0, queries, tile[0], device="cpu")
    heights = (queries - first).clamp_max(tile[0])
    if walk.kind == "band":
        low, high = (walk.numbers[end] + offset for end in ("low", "high"))
        begin = (first + low).clamp_min(0) // tile[1] * tile[1]
        end = ((first + heights + high).clamp(0, keys) + tile[1] - 1) // tile[1] * tile[1]
        return (heights * (end.clamp_max(keys) - begin).clamp_min(0)).sum()
    lists, block = walk.tensors[0].cpu().long(), walk.numbers["kv_block"]
    widths = (keys - lists[..., 2:] * block).clamp_max(block)
    is_listed = torch.arange(widths.shape[-1], device="cpu") < lists[..., :2].sum(-1, keepdim=True)
    seen = (widths * is_listed).sum(-1)
    return (seen[..., first // walk.numbers["q_block"]] * heights).sum(-1)
