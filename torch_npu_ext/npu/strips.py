"""Cuts a call into strips of queries, each with only the keys that it may see."""

from collections.abc import Iterable, Sequence

import torch

from torch_npu_ext.mods.bands import Band
from torch_npu_ext.npu.facts import Facts
from torch_npu_ext.npu.pairs import Pairs, Span, Strip
from torch_npu_ext.npu.targets.interface import is_static
from torch_npu_ext.portable.tiles import BlockMap

BLOCK = 128
# The size of one temporary. A strip exceeds it only to keep BLOCK rows, so memory stays linear in
# the length.
ELEMENTS_PER_STRIP = 1 << 22
# Each strip adds its own nodes to a GE graph, and GE's compile time grows with them.
MAX_GE_STRIPS = 16
# Two strips become one if that computes at most this many times their pairs.
_MERGED_EXCESS = 1.25
# Lists with larger blocks than this say too little, so the mask itself is asked what it hides.
_COARSE_BLOCK = 512


def cut(pairs: Pairs, facts: Facts, planes: int) -> list[Strip]:
    """`planes` is the number of [queries, keys] matrices in a temporary."""
    _, _, queries, keys = pairs.extents
    bands, blocks, everything = facts.bands, facts.blocks, (Span(0, keys),)
    if not is_static(planes, queries, keys):
        return [Strip(Span(0, queries), everything)]
    height = BLOCK
    if facts.under_ge:
        height *= -(-queries // (BLOCK * MAX_GE_STRIPS))
    rows = [Span(start, min(height, queries - start)) for start in range(0, queries, height)]

    if bands and all(bound is None or is_static(bound) for band in bands for bound in band):
        strips = [Strip(span, _keys_in_bands(span, bands, keys)) for span in rows]
    elif blocks:
        strips = [Strip(span, _keys_in_lists(span, blocks)) for span in rows]
    else:
        strips = [Strip(span, everything) for span in rows]
    is_coarse = not bands and (
        blocks is None or max(blocks.grid.q_block, blocks.grid.kv_block) > _COARSE_BLOCK
    )
    if is_coarse and pairs.checked and pairs.mask_mod and len(strips) > 1:
        strips = _scanned(pairs, strips)
    return _merged(strips, planes)


def _union(spans: Iterable[Span]) -> tuple[Span, ...]:
    runs: list[Span] = []
    for start, length in sorted(span for span in spans if span.length > 0):
        stop = start + length
        if runs and start <= sum(runs[-1]):
            start, stop = runs[-1].start, max(stop, sum(runs.pop()))
        runs.append(Span(start, stop - start))
    return tuple(runs)


def _keys_in_bands(queries: Span, bands: Sequence[Band], keys: int) -> tuple[Span, ...]:
    spans = []
    for low, high, prefix in bands:
        start = 0 if low is None else max(queries.start + low, 0)
        stop = keys if high is None else min(sum(queries) + high, keys)
        spans += [Span(start, stop - start), Span(0, min(prefix or 0, keys))]
    return _union(spans)


def _keys_in_lists(queries: Span, blocks: BlockMap) -> tuple[Span, ...]:
    runs = blocks.listed_keys(slice(queries.start, sum(queries)))
    return tuple(Span(run.start, run.stop - run.start) for run in runs)


def _scanned(pairs: Pairs, strips: list[Strip]) -> list[Strip]:
    """Evaluates the mask, and reads which blocks of keys each strip sees with one host read."""
    keys = pairs.extents[3]
    columns = -(-keys // BLOCK)
    counts = []
    for strip in strips:
        if not strip.keys:
            counts.append(pairs.target.full((columns,), 0, torch.float32))
            continue
        indices = pairs.indices(strip)
        visible, positions = pairs.visible(indices), indices["kv_idx"].flatten()
        assert visible is not None
        seen = visible.flatten(0, 2).any(0).expand(positions.shape).float()
        counts.append(pairs.target.segment_sum(seen, positions // BLOCK, columns))
    blocks = [Span(start, min(BLOCK, keys - start)) for start in range(0, keys, BLOCK)]
    return [
        Strip(strip.queries, _union(span for span, n in zip(blocks, row, strict=True) if n))
        for strip, row in zip(strips, torch.stack(counts).tolist(), strict=True)
    ]


def _merged(strips: list[Strip], planes: int) -> list[Strip]:
    """Joins neighbours while that wastes little, since each strip costs several launches."""
    merged, needed = [strips[0]], strips[0].pairs()
    for strip in strips[1:]:
        last = merged[-1]
        queries = Span(last.queries.start, last.queries.length + strip.queries.length)
        both = Strip(queries, _union([*last.keys, *strip.keys]))
        needed += strip.pairs()
        if both.pairs() <= min(_MERGED_EXCESS * needed, ELEMENTS_PER_STRIP // planes):
            merged[-1] = both
        else:
            merged.append(strip)
            needed = strip.pairs()
    return merged
