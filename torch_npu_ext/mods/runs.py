"""One run of keys for each query, and the ways to narrow all those runs at once, on the CPU.

A table by key is `[B, Skv]` and one by query `[B, Sq]`. A function raises NotOneRun if the keys
that it would leave to some query have a hole.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.mods.bands import Band


class NotOneRun(Exception):
    """The proof that each query sees one run of keys has failed."""


class Intervals(NamedTuple):
    """Query i of entry b sees the keys from `first[b, i]` to before `stop[b, i]`.

    Both are 0 for a query that sees nothing. B is 1 if all batch entries are alike.
    """

    first: Tensor
    stop: Tensor

    @property
    def sees(self) -> Tensor:
        return self.stop > self.first


def _intervals(first: Tensor, stop: Tensor) -> Intervals:
    return marked_queries(stop > first, Intervals(first, stop))


def _search(ascending: Tensor, values: Tensor, right: bool = False) -> Tensor:
    return torch.searchsorted(ascending.contiguous(), values.contiguous(), right=right)


def _running_total(steps: Tensor) -> Tensor:
    """It begins with a 0."""
    return torch.nn.functional.pad(steps.cumsum(1), (1, 0))


def marked_queries(marks: Tensor, within: Intervals) -> Intervals:
    return Intervals(within.first * marks, within.stop * marks)


def marked_keys(marks: Tensor, within: Intervals) -> Intervals:
    before = _running_total(marks)
    skipped, reached = (before.gather(1, end) for end in within)
    first, stop = _search(before, skipped, right=True) - 1, _search(before, reached)
    return _unbroken(first, stop, count=reached - skipped)


def _unbroken(first: Tensor, stop: Tensor, count: Tensor) -> Intervals:
    if ((count > 0) & (stop - first != count)).any():
        raise NotOneRun
    return marked_queries(count > 0, Intervals(first, stop))


def equal_keys(of_key: Tensor, of_query: Tensor, within: Intervals) -> Intervals:
    keys = of_key.shape[1]
    # Sorted by value and then by position, the keys that a query matches are neighbours.
    ordered, positions = (of_key * keys + torch.arange(keys, device="cpu")).sort(1)
    low, high = (_search(ordered, of_query * keys + end) for end in within)
    first, last = (positions.gather(1, at.clamp(0, keys - 1)) for at in (low, high - 1))
    return _unbroken(first, last + 1, count=high - low)


def keys_at_most(of_key: Tensor, limits: Tensor, within: Intervals) -> Intervals:
    """The values must only rise, or only fall, inside each run."""
    # The distance travelled never falls, so one search serves runs of both kinds.
    travelled = _running_total(of_key.diff().abs())
    ends = within.first, (within.stop - 1).clamp(min=0)
    at_first, at_last = (of_key.gather(1, end) for end in ends)
    start, finish = (travelled.gather(1, end) for end in ends)
    if (finish - start != (at_last - at_first).abs()).any():
        raise NotOneRun
    rises = at_last >= at_first
    stop = _search(travelled, start + limits - at_first, right=True).minimum(within.stop)
    first = _search(travelled, start + at_first - limits).maximum(within.first)
    return _intervals(within.first.where(rises, first), stop.where(rises, within.stop))


def ranks(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Small integers that are in the same order as the values."""
    values = torch.cat([left.flatten(), right.flatten()])
    if values.isnan().any():
        raise NotOneRun
    places = values.unique(return_inverse=True)[1]
    return places[: left.numel()].view(left.shape), places[left.numel() :].view(right.shape)


def union(x: Intervals, y: Intervals) -> Intervals:
    both = x.sees & y.sees
    if (both & ((x.first > y.stop) | (y.first > x.stop))).any():
        raise NotOneRun
    return Intervals(
        x.first.minimum(y.first).where(both, x.first + y.first), x.stop.maximum(y.stop)
    )


def without(part: Intervals, within: Intervals) -> Intervals:
    before = _intervals(within.first, part.first)
    return union(before, _intervals(part.stop.where(part.sees, within.first), within.stop))


def of_bands(bands: list[Band], queries: int, keys: int) -> Intervals:
    """For bands whose prefix, if they have one, touches the rest."""
    rows = torch.arange(queries, device="cpu")
    firsts, stops = [], []
    for low, high, prefix in bands:
        firsts.append((rows + (-queries if low is None else low)).clamp(0, keys))
        stops.append((rows + (keys if high is None else high + 1)).clamp(prefix or 0, keys))
    return _intervals(torch.stack(firsts), torch.stack(stops))


def as_bands(intervals: Intervals, keys: int) -> list[Band] | None:
    """One band for all batch entries or one for each, if every entry's runs form a band."""
    bands = []
    for first, stop in zip(*intervals, strict=True):
        if (band := _as_band(Intervals(first[None], stop[None]), keys)) is None:
            return None
        bands.append(band)
    return bands[:1] if len(set(bands)) == 1 else bands


def _as_band(intervals: Intervals, keys: int) -> Band | None:
    queries, sees = intervals.first.shape[1], intervals.sees
    if not sees.any():
        return None
    rows = torch.arange(queries, device="cpu")
    low = int((intervals.first - rows)[sees].min())
    high = int((intervals.stop - 1 - rows)[sees].max())
    tightest = Band(None if low == 1 - queries else low, None if high == keys - 1 else high)
    # The vendor has a prefix only before a causal part that is aligned to the last key.
    with_prefix = Band(None, keys - queries, int(intervals.stop[0, 0]))
    for band in (tightest, with_prefix):
        if all(map(torch.equal, of_bands([band], queries, keys), intervals)):
            return band
    return None
