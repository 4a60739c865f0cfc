"""Which keys some consecutive queries see. A sight may show too much, but never too little."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.sharding import Span
from torch_npu_ext.mods.bands import Band
from torch_npu_ext.portable.tiles import block_edges


class Sight(Protocol):
    def keys_among(self, keys: Span) -> list[Span]:
        """The runs of these keys that some query sees, in order."""

    def queries_seeing(self, keys: Span) -> Span:
        """From the first query that sees one of these keys to the last. There must be one."""


class BandSight(NamedTuple):
    """It needs no tensor, so it also serves while a graph is traced."""

    band: Band
    queries: Span

    def keys_among(self, keys: Span) -> list[Span]:
        low, high, prefix = self.band
        early = keys & Span(0, prefix or 0)
        first = keys.start if low is None else self.queries.start + low
        stop = keys.stop if high is None else self.queries.stop + high
        banded = Span(max(early.stop, keys.start), keys.stop) & Span(first, stop)
        return [run for run in (early, banded) if run.length]

    def queries_seeing(self, keys: Span) -> Span:
        low, high, prefix = self.band
        if keys.start < (prefix or 0):
            return self.queries
        first = self.queries.start if high is None else keys.start - high
        return self.queries & Span(first, self.queries.stop if low is None else keys.stop - low)


class RectangleSight:
    """Each argument has one bound of every rectangle of pairs. They broadcast, on the CPU."""

    def __init__(self, top: Tensor, bottom: Tensor, left: Tensor, right: Tensor) -> None:
        bounds = torch.stack(torch.broadcast_tensors(top, bottom, left, right)).flatten(1)
        bounds = bounds[:, (bounds[0] < bounds[1]) & (bounds[2] < bounds[3])]
        self._top, self._bottom, self._left, self._right = bounds[:, bounds[2].argsort()]
        reach = self._right.cummax(0).values
        opens = torch.ones_like(reach, dtype=torch.bool)
        opens[1:] = self._left[1:] > reach[:-1]
        self._runs = list(map(Span, self._left[opens].tolist(), reach[opens.roll(-1)].tolist()))

    @classmethod
    def of_blocks(
        cls, shown: Tensor, covered: Span, keys: int, block: tuple[int, int], queries: Span
    ) -> "RectangleSight":
        """`shown` is `[rows, columns]`, and its rows of blocks cover the queries of `covered`."""
        rows, columns = shown.nonzero().unbind(1)
        top, last_query = (edge + covered.start for edge in block_edges(covered.length, block[0]))
        left, last_key = block_edges(keys, block[1])
        top, bottom = (edge.clamp(*queries) for edge in (top, last_query + 1))
        return cls(top[rows], bottom[rows], left[columns], last_key[columns] + 1)

    def keys_among(self, keys: Span) -> list[Span]:
        return [part for run in self._runs if (part := run & keys).length]

    def queries_seeing(self, keys: Span) -> Span:
        meets = (self._left < keys.stop) & (self._right > keys.start)
        return Span(int(self._top[meets].min()), int(self._bottom[meets].max()))
