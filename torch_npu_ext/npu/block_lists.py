"""What eager learns from a BlockMask's lists, by reading them on the host once for each mask."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_npu_ext.compat.autograd import version_of
from torch_npu_ext.meta.attention.block_lists import (
    FULL,
    HIDDEN,
    MAX_LENGTH,
    BlockLists,
    check_list_values,
)
from torch_npu_ext.mods.bands import Band
from torch_npu_ext.portable.tiles import BlockMap


class _Entry(NamedTuple):
    tensors: list[weakref.ref[Tensor]]
    versions: list[int]
    blocks: BlockMap


_read = WeakIdKeyDictionary()


def read_lists(lists: BlockLists) -> BlockMap:
    """The lists as a map on the CPU. Raises ValueError if an entry is out of range."""
    versions = list(map(version_of, lists.tensors))
    entry: _Entry | None = _read.get(lists.tensors[0])
    if (
        entry is not None
        and (entry.versions, entry.blocks.grid) == (versions, lists.grid)
        and all(known() is now for known, now in zip(entry.tensors, lists.tensors, strict=True))
    ):
        return entry.blocks
    on_host = BlockLists(lists.grid, tuple(tensor.cpu() for tensor in lists.tensors))
    check_list_values(on_host)
    blocks = BlockMap.of(on_host)
    # An inference tensor has no version by which a change would show.
    if not any(tensor.is_inference() for tensor in lists.tensors):
        _read[lists.tensors[0]] = _Entry(list(map(weakref.ref, lists.tensors)), versions, blocks)
    return blocks


def lists_follow(blocks: BlockMap, bands: list[Band]) -> bool:
    """Whether the lists hide only what the bands hide, and fill only what they show.

    `bands` has one for all batch entries, or one for each.
    """
    queries, keys, q_block, kv_block = blocks.grid
    first_query = torch.arange(0, queries, q_block, device="cpu")[:, None]
    first_key = torch.arange(0, keys, kv_block, device="cpu")
    last_query = (first_query + q_block).clamp(max=queries) - 1
    last_key = (first_key + kv_block).clamp(max=keys) - 1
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
    shows_some, shows_all = overlaps | (first_key < prefix), inside | (last_key < prefix)
    states = blocks.states
    return not bool(((states == HIDDEN) & shows_some | (states == FULL) & ~shows_all).any())
