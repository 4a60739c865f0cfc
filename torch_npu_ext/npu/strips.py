"""Cuts a call into strips of queries, each with only the keys that it may see."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torch_npu_ext.mods.bands import Band
from torch_npu_ext.npu.budget import budget_bytes
from torch_npu_ext.npu.job import MAX_GE_STRIPS, NpuJob
from torch_npu_ext.npu.occupancy import BLOCK, occupancy
from torch_npu_ext.npu.pairs import Span, Strip
from torch_npu_ext.npu.targets.interface import Size, is_static


def cut(job: NpuJob, bytes_per_pair: Size, pairs_per_strip: float = math.inf) -> list[Strip]:
    """As few strips as the budget allows, or more where each saves `pairs_per_strip` pairs.

    A strip exceeds the budget only to keep BLOCK rows, so memory stays linear in the length.
    """
    if not is_static(bytes_per_pair, *job.call.extents[2:]):
        return [job.whole()]
    most = budget_bytes() // bytes_per_pair
    return job.memo.get(("strips", most, pairs_per_strip), lambda: _cut(job, most, pairs_per_strip))


def _cut(job: NpuJob, most_pairs: int, pairs_per_strip: float) -> list[Strip]:
    _, _, queries, keys = job.call.extents
    height = BLOCK
    if job.facts.under_ge:
        height *= -(-queries // (BLOCK * MAX_GE_STRIPS))
    rows = [Span(start, min(height, queries - start)) for start in range(0, queries, height)]
    bands = job.facts.bands
    may_be_several = len(rows) > 1 and queries * keys > min(most_pairs, pairs_per_strip)
    if bands and all(bound is None or is_static(bound) for band in bands for bound in band):
        strips = [Strip(span, _keys_in_bands(span, bands, keys)) for span in rows]
    elif not job.facts.under_ge and (seen := occupancy(job, may_be_several)) is not None:
        strips = list(map(Strip, rows, _keys_in_blocks(seen.any(0), keys)))
    else:
        strips = [Strip(span, (Span(0, keys),)) for span in rows]
    strips = _merged(strips, most_pairs, pairs_per_strip)
    # Picking keys copies them, which for a single strip only pays if most are left behind.
    fits_whole = len(rows) == 1 or queries * keys <= most_pairs
    if len(strips) == 1 and fits_whole and 2 * strips[0].pairs() > queries * keys:
        return [job.whole()]
    return strips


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


def _keys_in_blocks(seen: Tensor, keys: int) -> list[tuple[Span, ...]]:
    """For each row of blocks, its runs of keys."""
    runs: list[list[Span]] = [[] for _ in seen]
    edges = torch.nn.functional.pad(seen, (1, 1)).diff().nonzero().tolist()
    for (row, first), (_, stop) in zip(edges[::2], edges[1::2], strict=True):
        runs[row].append(Span(first * BLOCK, min(stop * BLOCK, keys) - first * BLOCK))
    return list(map(tuple, runs))


def _merged(strips: list[Strip], most_pairs: int, most_wasted: float) -> list[Strip]:
    merged, needed = [strips[0]], strips[0].pairs()
    for strip in strips[1:]:
        last = merged[-1]
        queries = Span(last.queries.start, last.queries.length + strip.queries.length)
        both = Strip(queries, _union([*last.keys, *strip.keys]))
        needed += strip.pairs()
        if both.pairs() <= min(most_pairs, needed + most_wasted):
            merged[-1] = both
        else:
            merged.append(strip)
            needed = strip.pairs()
    return merged
