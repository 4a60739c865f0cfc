"""Evaluates the mods and the block lists over some queries and keys."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from torch_npu_ext.meta.attention.block_lists import BlockLists
from torch_npu_ext.mods.lowering import LoweredMod, LoweredProgram
from torch_npu_ext.mods.operations import INDICES
from torch_npu_ext.npu.renderer import Renderer
from torch_npu_ext.npu.targets.interface import Array, Size, is_one
from torch_npu_ext.portable.mod_values import evaluate_checked


class Span(NamedTuple):
    start: Size
    length: Size


class Strip(NamedTuple):
    """Some queries of all batch entries and heads, and the runs of keys that they may see."""

    queries: Span
    keys: tuple[Span, ...]

    @property
    def shape(self) -> tuple[Size, Size]:
        first, *others = [span.length for span in self.keys] or [0]
        return self.queries.length, sum(others, first)

    def pairs(self) -> Size:
        return math.prod(self.shape)


class Pairs:
    """With `checked`, a lookup out of range raises, by a host read. Otherwise it is clamped."""

    def __init__(
        self,
        renderer: Renderer,
        mods: LoweredProgram,
        extents: Sequence[Size],
        lists: BlockLists | None,
        checked: bool,
    ) -> None:
        self.renderer, self.target, self.captures = renderer, renderer.target, renderer.captures
        self.extents, self.lists, self.checked = extents, lists, checked
        self.score_mod, self.mask_mod = mods

    def indices(self, strip: Strip) -> dict[str, Array]:
        """The mods' arguments, shaped to broadcast to [batches, heads, queries, keys]."""
        spans = (
            [Span(0, self.extents[0])],
            [Span(0, self.extents[1])],
            [strip.queries],
            strip.keys,
        )
        indices = {}
        for dim, (name, runs) in enumerate(zip(INDICES, spans, strict=True)):
            index = self.target.cat([self.target.arange(*span) for span in runs], 0)
            indices[name] = index.reshape(*[1] * dim, index.shape[0], *[1] * (3 - dim))
        return indices

    def evaluate(self, mod: LoweredMod, inputs: Mapping[str, Array], counts: Array | None) -> Array:
        """The mod's value, with four dimensions. Faults matter only where `counts`."""
        if self.checked and mod.checks:
            result = evaluate_checked(self.renderer, mod, inputs, counts)
        else:
            (result,) = self.renderer.evaluate(mod.nodes, [mod.result], inputs)
        return result if result.shape else result.reshape(1, 1, 1, 1)

    def visible(self, indices: Mapping[str, Array]) -> Array | None:
        """Which pairs are visible, or None if all are."""
        if self.lists is None:
            return self.evaluate(self.mask_mod, indices, None) if self.mask_mod else None
        rows = indices["q_idx"] // self.lists.grid.q_block
        columns = indices["kv_idx"] // self.lists.grid.kv_block
        partial, *full = (self._by_pair(blocks, indices, rows, columns) for blocks in self._listed)
        if self.mask_mod:
            # A block that is in both lists is full.
            partial = partial & ~full[0] if full and self.checked else partial
            partial = partial & self.evaluate(self.mask_mod, indices, partial)
        return partial | full[0] if full else partial

    def _by_pair(
        self, blocks: Array, indices: Mapping[str, Array], rows: Array, columns: Array
    ) -> Array:
        if is_one(rows.shape[0]):
            return blocks.index_select(2, rows.flatten()).index_select(3, columns.flatten())
        # Each entry of the batch has positions of its own, so they do not form a grid.
        batch, head = (
            indices[name] if size > 1 else self.target.scalar(0, torch.int64)
            for name, size in zip(INDICES, blocks.shape[:2], strict=False)
        )
        return self.target.lookup(blocks, [batch, head, rows, columns])

    @functools.cached_property
    def _listed(self) -> list[Array]:
        assert self.lists is not None
        return [self._blocks(*pair, self.lists.grid.columns) for pair in self.lists.pairs()]

    def _blocks(self, counts: Array, indices: Array, columns: Size) -> Array:
        """Which blocks a list names: `[B or 1, H or 1, rows, columns]`."""
        rows, width = math.prod(counts.shape), indices.shape[-1]
        is_listed = self.target.arange(0, width) < counts.to(torch.int64).reshape(rows, 1)
        named = indices.to(torch.int64).reshape(rows, width).clamp_min(0).clamp_max(columns - 1)
        places = self.target.arange(0, rows).reshape(rows, 1) * columns + named
        times = self.target.segment_sum(
            is_listed.to(torch.float32).flatten(), places.flatten(), rows * columns
        )
        return (times > 0).reshape(*(1, 1, *counts.shape)[-3:], columns)

    def keys_of(self, array: Array, strip: Strip) -> Array:
        return self.target.cat([array.narrow(2, *span) for span in strip.keys], 2)

    def add_to_keys(self, total: Array, strip: Strip, part: Array) -> Array:
        done = 0
        for start, length in strip.keys:
            total = self.target.add_to_rows(total, start, part.narrow(2, done, length))
            done = done + length
        return total
