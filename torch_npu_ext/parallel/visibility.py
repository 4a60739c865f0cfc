"""Finds what a mask shows to a rank's queries, by the cheapest means that fits the mask."""

import contextlib
import functools

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.block_lists import (
    HIDDEN,
    BlockLists,
    check_list_values,
    fitted_lists,
)
from torch_npu_ext.meta.attention.hints import parse_hints
from torch_npu_ext.meta.attention.sharded import ShardedArguments
from torch_npu_ext.meta.attention.sharding import Span
from torch_npu_ext.mods.bands import Band, band_at_all_lengths
from torch_npu_ext.mods.intervals import may_be_intervals, prove_intervals
from torch_npu_ext.mods.lowering import lower
from torch_npu_ext.mods.positions import enclosing_band
from torch_npu_ext.mods.runs import Intervals
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.npu.block_lists import lists_follow, lists_follow_intervals
from torch_npu_ext.npu.host_reads import on_host
from torch_npu_ext.parallel.pieces import entries_and_heads, offsets_of, own_planes, shifted_to
from torch_npu_ext.parallel.sights import BandSight, RectangleSight, Sight
from torch_npu_ext.portable.tiles import BlockMap

# A mask that no proof can follow is evaluated in blocks: at most so large, and at least so many.
_LARGEST_BLOCK, _FEWEST_BLOCKS = 128, 64


@functools.lru_cache(maxsize=1024)
def _band_of(mods: str, ints: tuple[int, ...]) -> Band | None:
    return band_at_all_lengths(lower(parse(mods)).mask, ints)


def known_band(args: ShardedArguments) -> Band | None:
    """What mask and lists together show, if that is known without reading a tensor."""
    band = _band_of(args.mods, tuple(args.ints))
    return band if not args.block_lists or band == parse_hints(args.hints).mark else None


def _lists_of(args: ShardedArguments) -> BlockLists | None:
    return fitted_lists(args.block_lists, args.block_grid, *args.extents[2:])


class BlindVisibility:
    """Reads no tensor, so every rank can work out what every other one sees.

    `blocks` holds the lists on the device, unless they add nothing to the mask mod.
    """

    def __init__(self, args: ShardedArguments) -> None:
        lists, band = _lists_of(args), known_band(args)
        self.is_exact = band is not None
        self.blocks = None if lists is None or self.is_exact else BlockMap.of(lists)
        if band is None and (lists is None or len(lists.pairs()) == 1):  # A full block has no mod.
            band, _ = enclosing_band(parse(args.mods), tuple(args.ints), 0)
        self._band = Band() if band is None else band

    def sight_of(self, queries: Span) -> Sight:
        return BandSight(self._band, queries)


class ReadVisibility:
    """Reads the mask's tensors on the host, where `blocks` then lies."""

    def __init__(self, args: ShardedArguments) -> None:
        self._args, self._mask = args, lower(parse(args.mods)).mask
        self._band = _band_of(args.mods, tuple(args.ints))
        self._intervals = self._read_intervals() if self._band is None else None
        self.blocks: BlockMap | None = None
        if lists := _lists_of(args):
            lists = BlockLists(lists.grid, tuple(on_host(lists.tensors)))
            check_list_values(lists)
            blocks = BlockMap.of(lists)
            self.blocks = None if self._adds_nothing(blocks) else blocks

    def _read_intervals(self) -> Intervals | None:
        mask, args = self._mask, self._args
        if mask is None or not may_be_intervals(mask):
            return None
        slots = sorted({node.attr for node in mask.nodes if node.op == "load"})
        read = dict(zip(slots, on_host([args.tensors[slot] for slot in slots]), strict=True))
        tensors = [read.get(slot, tensor) for slot, tensor in enumerate(args.tensors)]
        batches, _, queries, keys = args.extents
        captures = args.captures._replace(tensors=tensors)
        return prove_intervals(mask, captures, batches, queries, keys)

    def _adds_nothing(self, blocks: BlockMap) -> bool:
        if self._band is not None:
            return lists_follow(blocks, [self._band])
        return self._intervals is not None and lists_follow_intervals(blocks, self._intervals)

    def sight_of(self, queries: Span) -> Sight:
        _, _, all_queries, keys = self._args.extents
        if self.blocks is not None:
            shown = _shown(own_planes(self._args, self.blocks.states, 2))
            block = self.blocks.grid.q_block, self.blocks.grid.kv_block
            return RectangleSight.of_blocks(shown, Span(0, all_queries), keys, block, queries)
        if self._band is not None:
            return BandSight(self._band, queries)
        if self._intervals is not None:
            rows = torch.arange(*queries, device="cpu")
            left, right = (own_planes(self._args, ends[:, None], 1) for ends in self._intervals)
            return RectangleSight(rows, rows + 1, left[..., rows], right[..., rows])
        # The attention itself meets the same fault, and reports it with the right indices.
        with contextlib.suppress(IndexError, ZeroDivisionError):
            return self._evaluated(queries)
        return BandSight(Band(), queries)

    def _evaluated(self, queries: Span) -> Sight:
        args, keys = self._args, self._args.extents[3]
        assert self._mask is not None
        planes = [
            span.length if name in self._mask.varies_with else 1
            for name, span in zip(("batch", "head"), entries_and_heads(args), strict=True)
        ]
        size = min(max(keys // _FEWEST_BLOCKS, 1), _LARGEST_BLOCK)
        local = shifted_to(args, args.for_flex(), (*offsets_of(args, None)[:2], queries.start, 0))
        sizes = [*planes, queries.length, keys, size, size]
        states = torch.ops.npu_ext.block_states(args.query, local.mods, *local.captures, sizes)
        return RectangleSight.of_blocks(_shown(states.cpu()), queries, keys, (size, size), queries)


def _shown(states: Tensor) -> Tensor:
    return (states != HIDDEN).flatten(0, 1).any(0)
