"""One call on `npu` tensors, and the walk over its strips that every Ascend route shares."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from torch_npu_ext.meta.attention.flex_attention import (
    UNWANTED_SHAPE,
    AttentionCall,
    Gradients,
    Results,
    Upstream,
    Wanted,
    compute_dtype,
)
from torch_npu_ext.meta.attention.hints import ALL_PARTIAL, Hints
from torch_npu_ext.meta.attention.routes import Job
from torch_npu_ext.mods.graph import Graph
from torch_npu_ext.npu import budget
from torch_npu_ext.npu.facts import Facts
from torch_npu_ext.npu.memo import Memo
from torch_npu_ext.npu.pairs import Pairs, Span, Strip
from torch_npu_ext.npu.renderer import Renderer
from torch_npu_ext.npu.targets.interface import Array, Target, is_static

# Each strip adds its own nodes to a GE graph, and GE's compile time grows with them.
MAX_GE_STRIPS = 16
_FEWEST_ROWS = 128
# Takes a mod's graph, and whether the block lists belong to it.
Remember = Callable[[Graph | None, bool], Memo]


class RowResults(NamedTuple):
    """The results of one strip. The last two are `[B, H, rows, 1]`."""

    out: Array
    row_max: Array
    row_sum: Array


class StripGradients(NamedTuple):
    """The gradients of one strip's queries, and of the keys and values that it sees.

    One that is not wanted may be None.
    """

    query: Array
    key: Array
    value: Array


class NpuJob(Job):
    """A route plans from `facts`, which look at `known`, and then computes on `call`.

    In eager the two are the same. In a converter `known` holds fake tensors, and `call` GE nodes.
    """

    def __init__(
        self,
        *,
        target: Target,
        known: AttentionCall,
        call: AttentionCall,
        hints: Hints,
        under_ge: bool,
        may_read_host: bool,
        requested: str,
        remember: Remember | None = None,
    ) -> None:
        """`requested` names a route. Without `remember`, nothing outlasts the job."""
        if hints.mark == ALL_PARTIAL:
            known, call = known._replace(lists=None), call._replace(lists=None)
        super().__init__(call)
        self.target, self.dtype = target, compute_dtype(call.query.dtype)
        self.has_lse_gradient = not hints.no_lse_grad  # It means nothing in forward.
        self._renderer = Renderer(call.captures, known.query.device, target, call.extents)
        self.requested, self._remember = requested, remember
        self.memo = self._memo_of(known.program.mask, known.lists is not None)
        self.facts = Facts(known, hints.mark, under_ge, may_read_host, self.memo)

    def _memo_of(self, graph: Graph | None, with_lists: bool) -> Memo:
        if self._remember is None or (graph is None and not with_lists):
            return Memo()
        return self._remember(graph, with_lists)

    @functools.cached_property
    def score_memo(self) -> Memo:
        return self._memo_of(self.call.program.score, with_lists=False)

    def keep_memos_for(self, holder: object) -> None:
        self.memo.keep_for(holder)
        if "score_memo" in vars(self):
            self.score_memo.keep_for(holder)

    @functools.cached_property
    def pairs(self) -> Pairs:
        facts = self.facts
        lists = self.call.lists if facts.needs_lists else None
        return Pairs(self._renderer, facts.mods, self.call.extents, lists, facts.may_read_host)

    def whole(self) -> Strip:
        _, _, queries, keys = self.call.extents
        return Strip(queries=Span(0, queries), keys=(Span(0, keys),))

    @property
    def mask_bytes_per_pair(self) -> int:
        """Of the largest temporary while the mask is evaluated. All sizes must be static."""
        extents = self.call.extents
        of_mod = budget.bytes_per_pair(self.facts.mods.mask, extents)
        return int(max(of_mod, budget.planes(self.facts.mask_varies_with, extents)))

    def visible(self, strip: Strip) -> Array | None:
        """The mask over the strip, or None if it hides nothing.

        It is evaluated in pieces, since its integers may take eight times the memory of its result.
        """
        pairs, (start, length) = self.pairs, strip.queries
        if pairs.mask_mod is None and pairs.lists is None:
            return None
        if not is_static(*self.call.extents):
            return pairs.visible(pairs.indices(strip))
        keys = strip.shape[1]
        height = max(budget.budget_bytes() // (self.mask_bytes_per_pair * keys), _FEWEST_ROWS)
        if self.facts.under_ge:
            height = max(height, -(-self.call.extents[2] // MAX_GE_STRIPS))
        if height >= length or not ("q_idx" in self.facts.mask_varies_with or pairs.lists):
            return pairs.visible(pairs.indices(strip))
        spans = [Span(start + at, min(height, length - at)) for at in range(0, length, height)]
        return self.target.cat(
            [pairs.visible(pairs.indices(Strip(s, strip.keys))) for s in spans], 2
        )

    def remembered_visible(self, strip: Strip) -> Array | None:
        if not is_static(strip.pairs()):
            return self.visible(strip)
        return self.memo.get(("visible", strip), lambda: self.visible(strip))

    def count_pairs(self, parts: Iterable[Strip]) -> int:
        batches, heads, _, _ = self.call.extents
        return int(batches * heads * sum(strip.pairs() for strip in parts))

    def forward(self, parts: Iterable[Strip], attend: Callable[[Strip], RowResults]) -> Results:
        pieces = [(attend if strip.keys else self._nothing_seen)(strip) for strip in parts]
        out, row_max, row_sum = (self.target.cat(rows, 2) for rows in zip(*pieces, strict=True))
        row_max, row_sum = (rows.reshape(*self.call.extents[:3]) for rows in (row_max, row_sum))
        return Results(out=out, lse=row_max + row_sum.log(), row_max=row_max, row_sum=row_sum)

    def _nothing_seen(self, strip: Strip) -> RowResults:
        rows = (*self.call.extents[:2], strip.queries.length)
        return RowResults(
            out=self.target.full((*rows, self.call.value.shape[3]), 0, self.call.query.dtype),
            row_max=self.target.full((*rows, 1), -torch.inf, self.dtype),
            row_sum=self.target.full((*rows, 1), 0, self.dtype),
        )

    def rows_of(self, upstream: Upstream, strip: Strip) -> Upstream:
        return Upstream(*(array.narrow(2, *strip.queries) for array in upstream))

    def backward(
        self, parts: Sequence[Strip], pull_back: Callable[[Strip], StripGradients], wanted: Wanted
    ) -> Gradients:
        """Sums the strips' gradients. Those of captured tensors are left to the route."""
        if len(parts) == 1 and self._has_all_keys(parts[0]):
            totals = pull_back(parts[0])
        else:
            totals = self._summed(parts, pull_back, wanted)
        query, key, value = (
            total.to(like.dtype) if is_wanted else self.target.full(UNWANTED_SHAPE, 0, like.dtype)
            for total, like, is_wanted in zip(totals, self.call.qkv, wanted.qkv, strict=True)
        )
        return Gradients(query=query, key=key, value=value, tensors=[])

    def _summed(
        self, parts: Sequence[Strip], pull_back: Callable[[Strip], StripGradients], wanted: Wanted
    ) -> StripGradients:
        query, rows = self.call.query, []
        by_key = {
            name: self.target.full(getattr(self.call, name).shape, 0, self.dtype)
            for name in ("key", "value")
            if getattr(wanted, name)
        }
        for strip in parts:
            if not strip.keys:
                shape = (*query.shape[:2], strip.queries.length, query.shape[3])
                rows.append(self.target.full(shape, 0, query.dtype))
                continue
            part = pull_back(strip)
            if wanted.query:
                rows.append(part.query.to(query.dtype))
            for name, total in by_key.items():
                share = getattr(part, name).to(self.dtype)
                by_key[name] = self.pairs.add_to_keys(total, strip, share)
        return StripGradients(
            query=self.target.cat(rows, 2) if wanted.query else None,
            key=by_key.get("key"),
            value=by_key.get("value"),
        )

    def _has_all_keys(self, strip: Strip) -> bool:
        keys = self.call.extents[3]
        return not isinstance(keys, int) or strip.keys == (Span(0, keys),)

    def results_of_nothing(self) -> Results:
        return self.forward([self.whole()], self._nothing_seen)

    def gradients_of_nothing(self, wanted: Wanted) -> Gradients:
        query, key, value = (
            self.target.full(array.shape if is_wanted else UNWANTED_SHAPE, 0, array.dtype)
            for array, is_wanted in zip(self.call.qkv, wanted.qkv, strict=True)
        )
        learned = [self.call.captures.tensors[slot] for slot in wanted.tensors]
        tensors = [self.target.full(array.shape, 0, array.dtype) for array in learned]
        return Gradients(query=query, key=key, value=value, tensors=tensors)
