"""One call on `npu` tensors: its operands, its plan and its strips."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from torch_npu_ext.meta.flex_attention import AttentionCall, Results, compute_dtype
from torch_npu_ext.meta.hints import ALL_PARTIAL, Hints
from torch_npu_ext.npu import strips
from torch_npu_ext.npu.pairs import Pairs, Span, Strip
from torch_npu_ext.npu.plan import LSE_COLUMNS, make_plan
from torch_npu_ext.npu.target import Array, Target


class Upstream(NamedTuple):
    """The backward op's own arguments."""

    grad_out: Array
    grad_lse: Array
    out: Array
    row_max: Array
    row_sum: Array

    def rows(self, queries: Span) -> "Upstream":
        return Upstream(*(array.narrow(2, *queries) for array in self))


RowResults = tuple[Array, Array, Array]  # out, then row_max and row_sum as [B, H, rows, 1]


class Job:
    """`known` is what the planner may look at, and `call` what the target computes on.

    In eager they are the same. In a converter one holds fake tensors, and the other GE nodes.
    """

    def __init__(
        self,
        target: Target,
        known: AttentionCall,
        call: AttentionCall,
        hints: Hints,
        may_read_host: bool,
    ) -> None:
        if hints.mark == ALL_PARTIAL:
            known, call = known._replace(lists=None), call._replace(lists=None)
        self.target, self.call = target, call
        self.dtype = compute_dtype(call.query.dtype)
        self.lse_columns = 0 if hints.no_lse_grad else LSE_COLUMNS
        self.pairs = Pairs(
            target, known.query.device, call.program, call.captures, call.extents, may_read_host
        )
        self.plan = make_plan(known, hints, self.pairs, self.lse_columns)
        if self.plan.bands is None:
            self.pairs.lists = call.lists

    def whole(self) -> Strip:
        return Strip(Span(0, self.call.extents[2]), (Span(0, self.call.extents[3]),))

    def strips(self, per_head: bool) -> list[Strip]:
        """`per_head` says whether the temporaries have a matrix for each head."""
        batches, heads, _, _ = self.call.extents
        planes = batches * heads if per_head else batches
        return strips.cut(self.pairs, planes, self.plan.bands, self.plan.blocks)

    def forward(self, parts: Iterable[Strip], attend: Callable[[Strip], RowResults]) -> Results:
        return self.assemble([(attend if s.keys else self.nothing_seen)(s) for s in parts])

    def assemble(self, pieces: list[RowResults]) -> Results:
        out, row_max, row_sum = (self.target.cat(rows, 2) for rows in zip(*pieces, strict=True))
        row_max, row_sum = (rows.reshape(*self.call.extents[:3]) for rows in (row_max, row_sum))
        return Results(out, row_max + row_sum.log(), row_max, row_sum)

    def nothing_seen(self, strip: Strip) -> RowResults:
        rows = (*self.call.extents[:2], strip.queries.length)
        return (
            self.target.full((*rows, self.call.value.shape[3]), 0, self.call.query.dtype),
            self.target.full((*rows, 1), -torch.inf, self.dtype),
            self.target.full((*rows, 1), 0, self.dtype),
        )

    def backward(
        self, parts: list[Strip], pull_back: Callable[[Strip], tuple[Array, Array, Array]]
    ) -> tuple[Array, Array, Array]:
        """`pull_back` gives the gradients of a strip's queries, keys and values."""
        query, key, value = self.call[:3]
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
                for_queries, for_keys, for_values = pull_back(strip)
                rows.append(for_queries.to(query.dtype))
                grad_key = self.pairs.add_to_keys(grad_key, strip, for_keys.to(self.dtype))
                grad_value = self.pairs.add_to_keys(grad_value, strip, for_values.to(self.dtype))
            grad_query = self.target.cat(rows, 2)
        return grad_query.to(query.dtype), grad_key.to(key.dtype), grad_value.to(value.dtype)

    def _has_all_keys(self, strip: Strip) -> bool:
        keys = self.call.extents[3]
        return not isinstance(keys, int) or strip.keys == (Span(0, keys),)
