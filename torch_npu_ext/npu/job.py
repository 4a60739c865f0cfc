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
from torch_npu_ext.npu import strips
from torch_npu_ext.npu.facts import Facts
from torch_npu_ext.npu.pairs import Pairs, Span, Strip
from torch_npu_ext.npu.renderer import Renderer
from torch_npu_ext.npu.targets.interface import Array, Target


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
    ) -> None:
        if hints.mark == ALL_PARTIAL:
            known, call = known._replace(lists=None), call._replace(lists=None)
        super().__init__(call)
        self.target, self.dtype = target, compute_dtype(call.query.dtype)
        self.has_lse_gradient = not hints.no_lse_grad  # It means nothing in forward.
        self._renderer = Renderer(call.captures, known.query.device, target, call.extents)
        self._may_read_host = may_read_host
        self.facts = Facts(known, hints.mark, under_ge, self._renderer if may_read_host else None)

    @functools.cached_property
    def pairs(self) -> Pairs:
        # A band is only proved if the lists add nothing to the mask mod, so they can be left out.
        lists = self.call.lists if self.facts.bands is None else None
        return Pairs(
            self._renderer, self.call.program, self.call.extents, lists, checked=self._may_read_host
        )

    def whole(self) -> Strip:
        _, _, queries, keys = self.call.extents
        return Strip(queries=Span(0, queries), keys=(Span(0, keys),))

    def strips(self, per_head: bool) -> list[Strip]:
        """`per_head` says whether the temporaries have a matrix for each head."""
        batches, heads, _, _ = self.call.extents
        return strips.cut(self.pairs, self.facts, planes=batches * heads if per_head else batches)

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
        dtype = self.call.query.dtype
        query, key, value = (
            total.to(dtype) if is_wanted else self.target.full(UNWANTED_SHAPE, 0, dtype)
            for total, is_wanted in zip(totals, wanted.qkv, strict=True)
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
