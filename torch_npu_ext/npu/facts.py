"""What is true of a call on `npu` tensors, whichever route takes it."""

import functools
from typing import NamedTuple

import torch

from torch_npu_ext.meta.attention.block_lists import BlockLists, check_list_values
from torch_npu_ext.meta.attention.flex_attention import AttentionCall, shares_keys
from torch_npu_ext.meta.attention.hints import Mark
from torch_npu_ext.mods.affine import Affine, affine_form
from torch_npu_ext.mods.bands import Band, band_at_all_lengths, hides_later_keys, prove_band
from torch_npu_ext.mods.graph import Captures
from torch_npu_ext.mods.intervals import may_be_intervals, prove_intervals
from torch_npu_ext.mods.lowering import Safe, lower
from torch_npu_ext.mods.runs import Intervals, as_bands
from torch_npu_ext.npu.block_lists import fills_later_keys, lists_follow, lists_follow_intervals
from torch_npu_ext.npu.host_reads import on_host
from torch_npu_ext.npu.memo import Memo
from torch_npu_ext.portable.tiles import BlockMap

_KEYS_COPIED_PER_QUERY = 4
# No table with more entries is brought to the host, and no more positions are evaluated there.
_MAX_ON_HOST = 1 << 22

_prove_for_numbers = functools.lru_cache(maxsize=1024)(prove_band)


class _Read(NamedTuple):
    """What one read by the host has shown of the lists and of the mask's tables."""

    blocks: BlockMap | None
    intervals: Intervals | None


class Facts:
    """Each is worked out when a route first asks, as some take a proof or a read by the host.

    In a converter, `call` holds fake tensors and SymInts.
    """

    def __init__(
        self, call: AttentionCall, mark: Mark, under_ge: bool, may_read_host: bool, memo: Memo
    ) -> None:
        self.call, self.under_ge, self.may_read_host = call, under_ge, may_read_host
        self._mark, self._memo = mark, memo
        self.mods = lower(call.program, not may_read_host, Safe.of(call.captures, call.extents))

    @functools.cached_property
    def affine(self) -> Affine | None:
        """None unless the score mod is the score times a number, plus a bias."""
        return affine_form(self.call.program.score, self.call.captures)

    @property
    def blocks(self) -> BlockMap | None:
        """The block lists on the host, if there are any and it may read them."""
        return self._read().blocks if self.call.lists else None

    @property
    def intervals(self) -> Intervals | None:
        """What mask and lists together show, if it is one run of keys for each query."""
        return self._read().intervals if self._band is None else None

    @property
    def bands(self) -> list[Band] | None:
        """What mask and lists together show: one band for all batch entries, or one for each."""
        return self._memo.get("bands", self._find_bands)

    @property
    def needs_lists(self) -> bool:
        """A band or a run is only proved if the lists add nothing to the mask mod."""
        return self.call.lists is not None and self.bands is None and self.intervals is None

    @property
    def is_causal(self) -> bool:
        """Whether it is proved that no query sees a key after its own position."""
        return self._memo.get("is_causal", self._find_causal)

    @functools.cached_property
    def mask_varies_with(self) -> frozenset[str]:
        found = set(self.mods.mask.varies_with if self.mods.mask else ())
        if self.call.lists and self.needs_lists:
            for counts, _ in self.call.lists.pairs():
                sizes = zip(("head", "batch"), reversed(counts.shape[:-1]), strict=False)
                found |= {name for name, size in sizes if size != 1}
        return frozenset(found)

    @functools.cached_property
    def folds_batch(self) -> bool:
        """Whether the batch shares keys that are too long to copy for each entry.

        The vendor's ops then get the whole batch as the queries of one entry.
        """
        query, key = self.call.query, self.call.key
        query_rows, key_rows = (tensor.shape[1] * tensor.shape[2] for tensor in (query, key))
        return shares_keys(query, key) and bool(key_rows > _KEYS_COPIED_PER_QUERY * query_rows)

    @functools.cached_property
    def _band(self) -> Band | None:
        """What the graph of the mask mod proves alone."""
        if (mask := self.mods.mask) is None:
            return Band()
        ints, (_, _, queries, keys) = tuple(self.call.captures.ints), self.call.extents
        is_fixed = all(isinstance(number, int) for number in (*ints, queries, keys))
        return (_prove_for_numbers if is_fixed else prove_band)(mask, ints, queries, keys)

    def _find_bands(self) -> list[Band] | None:
        if (band := self._band) is None:
            intervals = self.intervals
            return None if intervals is None else as_bands(intervals, self.call.extents[3])
        if self.call.lists is None:
            return [band]
        if self.blocks is not None:
            return [band] if lists_follow(self.blocks, [band]) else None
        made_from = band_at_all_lengths(self.mods.mask, self.call.captures.ints)
        return [band] if made_from is not None and made_from == self._mark else None

    def _find_causal(self) -> bool:
        if self.bands is not None:
            return all(band.is_causal for band in self.bands)
        if (intervals := self.intervals) is not None:
            rows = torch.arange(self.call.extents[2], device="cpu")
            return bool((intervals.stop <= rows + 1).all())
        lists, mask = self.call.lists, self.mods.mask
        if lists and len(lists.pairs()) > 1 and (not self.blocks or fills_later_keys(self.blocks)):
            return False
        return mask is not None and hides_later_keys(
            mask, self.call.captures.ints, *self.call.extents[2:]
        )

    def _read(self) -> _Read:
        if not self.may_read_host:
            return _Read(blocks=None, intervals=None)
        return self._memo.get("read", self._read_once)

    def _read_once(self) -> _Read:
        mask, lists, captures = self.mods.mask, self.call.lists, self.call.captures
        batches, _, queries, keys = self.call.extents
        slots = self._tables_worth_reading()
        tables = [captures.tensors[slot] for slot in slots or ()]
        read = on_host([*tables, *(lists.tensors if lists else ())])
        blocks = intervals = None
        if lists:
            lists = BlockLists(lists.grid, tuple(read[len(tables) :]))
            check_list_values(lists)
            blocks = BlockMap.of(lists)
        if mask is not None and slots is not None:
            by_slot = dict(zip(slots, read, strict=False))
            tensors = [by_slot.get(slot, tensor) for slot, tensor in enumerate(captures.tensors)]
            here = Captures(tensors, captures.ints, captures.floats)
            intervals = prove_intervals(mask, here, batches, queries, keys)
        if blocks and intervals and not lists_follow_intervals(blocks, intervals):
            intervals = None
        return _Read(blocks=blocks, intervals=intervals)

    def _tables_worth_reading(self) -> list[int] | None:
        """Their positions among the captures. None if the proof of intervals is not to be tried."""
        mask, (batches, _, queries, keys) = self.mods.mask, self.call.extents
        # With one query the mask is a single row, which costs less than a wait for the device.
        if mask is None or self._band is not None or queries == 1 or not may_be_intervals(mask):
            return None
        slots = sorted({node.attr for node in mask.nodes if node.op == "load"})
        sizes = [self.call.captures.tensors[slot].numel() for slot in slots]
        positions = (batches if "batch" in mask.varies_with else 1) * max(queries, keys)
        return slots if max([positions, *sizes]) <= _MAX_ON_HOST else None
