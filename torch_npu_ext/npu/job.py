"""One call on `npu` tensors, and the walk over its strips that every Ascend route shares."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from torch_npu_ext.meta.attention.flex_attention import (
    AttentionCall,
    Gradients,
    Results,
    Upstream,
    compute_dtype,
)
from torch_npu_ext.meta.attention.hints import ALL_PARTIAL, Hints
from torch_npu_ext.meta.attention.routes import Job
from torch_npu_ext.npu import strips
from torch_npu_ext.npu.facts import Facts
from torch_npu_ext.npu.pairs import Pairs, Renderer, Span, Strip
from torch_npu_ext.npu.targets.interface import Array, Target


class RowResults(NamedTuple):
    """The results of one strip. The last two are `[B, H, rows, 1]`."""

    out: Array
    row_max: Array
    row_sum: Array


class StripGradients(NamedTuple):
    """The gradients of one strip's queries, and of the keys and values that it sees."""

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
        self._renderer = Renderer(call.captures, known.query.device, target)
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
        self, parts: Sequence[Strip], pull_back: Callable[[Strip], StripGradients]
    ) -> Gradients:
        """Sums the strips' gradients. Those of captured tensors are left to the route."""
        query, key, value = self.call.qkv
        if len(parts) == 1 and self._has_all_keys(parts[0]):
            grad_query, grad_key, grad_value = pull_back(parts[0])
        else:
            rows = []
            grad_key, grad_value = (self.target.full(t.shape, 0, self.dtype) for t in (key, value))
            for strip in parts:
                if not strip.keys:
                    shape = (*query.shape[:2], strip.queries.length, query.shape[3])
                    rows.append(self.target.full(shape, 0, query.dtype))
                    continue
                part = pull_back(strip)
                rows.append(part.query.to(query.dtype))
                grad_key = self.pairs.add_to_keys(grad_key, strip, part.key.to(self.dtype))
                grad_value = self.pairs.add_to_keys(grad_value, strip, part.value.to(self.dtype))
            grad_query = self.target.cat(rows, 2)
        return Gradients(
            query=grad_query.to(query.dtype),
            key=grad_key.to(key.dtype),
            value=grad_value.to(value.dtype),
            tensors=[],
        )

    def _has_all_keys(self, strip: Strip) -> bool:
        keys = self.call.extents[3]
        return not isinstance(keys, int) or strip.keys == (Span(0, keys),)

    def results_of_nothing(self) -> Results:
        return self.forward([self.whole()], self._nothing_seen)

    def gradients_of_nothing(self, wanted: tuple[int, ...]) -> Gradients:
        inputs = [*self.call.qkv, *(self.call.captures.tensors[slot] for slot in wanted)]
        query, key, value, *tensors = (self.target.full(t.shape, 0, t.dtype) for t in inputs)
        return Gradients(query=query, key=key, value=value, tensors=tensors)
