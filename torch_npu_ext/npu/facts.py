"""What is true of a call on `npu` tensors, whichever route takes it."""

import functools

import torch

from torch_npu_ext.meta.attention.flex_attention import AttentionCall, shares_keys
from torch_npu_ext.meta.attention.hints import Mark
from torch_npu_ext.mods.affine import Affine, affine_form
from torch_npu_ext.mods.bands import Band, band_at_all_lengths, prove_band
from torch_npu_ext.mods.graph import needed_for
from torch_npu_ext.mods.lowering import LoweredMod, lower
from torch_npu_ext.mods.operations import FLOATS
from torch_npu_ext.npu.block_lists import lists_follow, read_lists
from torch_npu_ext.npu.renderer import Renderer
from torch_npu_ext.portable.tiles import BlockMap

_KEYS_COPIED_PER_QUERY = 4
# Pairs of a node's position in the mask and its value.
_Reading = tuple[tuple[int, int], ...]

_prove_for_numbers = functools.lru_cache(maxsize=1024)(
    lambda mask, ints, queries, keys, loaded: prove_band(mask, ints, queries, keys, dict(loaded))
)


class Facts:
    """Each is worked out when a route first asks, as some take a proof or a read by the host.

    In a converter, `call` holds fake tensors and SymInts. `reader` is None if the host may not read
    the device.
    """

    def __init__(
        self, call: AttentionCall, mark: Mark, under_ge: bool, reader: Renderer | None
    ) -> None:
        self.call, self.under_ge = call, under_ge
        self._mark, self._reader = mark, reader
        self._mask = lower(call.program, clamps=reader is None).mask

    @functools.cached_property
    def affine(self) -> Affine | None:
        """None unless the score mod is the score times a number, plus a bias."""
        return affine_form(self.call.program.score, self.call.captures)

    @functools.cached_property
    def blocks(self) -> BlockMap | None:
        """The block lists on the host, if there are any and it may read them."""
        return read_lists(self.call.lists) if self.call.lists and self._reader else None

    @functools.cached_property
    def bands(self) -> list[Band] | None:
        """What mask and lists together show: one band for all batch entries, or one for each."""
        bands = self._bands_of_mask()
        if bands is None or self.call.lists is None:
            return bands
        if self.blocks is not None:
            return bands if lists_follow(self.blocks, bands) else None
        made_from = band_at_all_lengths(self._mask, self.call.captures.ints)
        return bands if made_from is not None and made_from == self._mark else None

    @functools.cached_property
    def mask_differs_by_head(self) -> bool:
        mask, lists = self._mask, self.call.lists
        if mask is not None and "head" in _operations_behind(mask, [mask.result]):
            return True
        if lists is None or self.bands is not None:
            return False
        return any(counts.dim() > 1 and counts.shape[-2] != 1 for counts, _ in lists.pairs())

    @functools.cached_property
    def folds_batch(self) -> bool:
        """Whether the batch shares keys that are too long to copy for each entry.

        The vendor's ops then get the whole batch as the queries of one entry.
        """
        query, key = self.call.query, self.call.key
        query_rows, key_rows = (tensor.shape[1] * tensor.shape[2] for tensor in (query, key))
        return shares_keys(query, key) and bool(key_rows > _KEYS_COPIED_PER_QUERY * query_rows)

    def _bands_of_mask(self) -> list[Band] | None:
        mask, ints = self._mask, tuple(self.call.captures.ints)
        if mask is None:
            return [Band()]
        _, _, queries, keys = self.call.extents
        if not all(isinstance(number, int) for number in (*ints, queries, keys)):
            band = prove_band(mask, ints, queries, keys, {})
            return None if band is None else [band]
        readings: list[_Reading] = [()]
        # With one query the mask is a single row, which costs less than a wait for the device.
        if self._reader is not None and queries > 1:
            readings = _read_loads(mask, self._reader, self.call.extents[0])
        proofs = [_prove_for_numbers(mask, ints, queries, keys, reading) for reading in readings]
        bands = [band for band in proofs if band is not None]
        if len(bands) < len(proofs):
            return None
        return bands[:1] if len(set(bands)) == 1 else bands


def _operations_behind(mask: LoweredMod, outputs: list[int]) -> set[str]:
    return {mask.nodes[position].op for position in needed_for(mask.nodes, outputs)}


def _read_loads(mask: LoweredMod, reader: Renderer, batches: int) -> list[_Reading]:
    """For each batch entry, what the mask looks up, if no lookup depends on head, query or key."""
    loads = [position for position, node in enumerate(mask.nodes) if node.op == "load"]
    wanted = [*loads, *(check.failed for check in mask.checks)]
    if not loads or _operations_behind(mask, wanted) & {"head", "q_idx", "kv_idx"}:
        return [()]
    if any(mask.nodes[load].dtype in FLOATS for load in loads):
        return [()]
    batch = reader.target.arange(0, batches)
    values = reader.evaluate(mask.nodes, wanted, {"batch": batch})
    rows = torch.stack([value.long().expand(batch.shape) for value in values], 1).tolist()
    if any(any(row[len(loads) :]) for row in rows):
        return [()]  # A lookup is out of range. Evaluating the mask will say where.
    return [tuple(zip(loads, row, strict=False)) for row in rows]
