"""Adds up the results of pieces, each of which covers some rows, in the compute dtype."""

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.flex_attention import Results, compute_dtype, empty_like_heads
from torch_npu_ext.meta.attention.sharding import Span
from torch_npu_ext.parallel.link import joined
from torch_npu_ext.parallel.pieces import part_of
from torch_npu_ext.portable.tiles import shift_for


class Total:
    """A sum with the batch entries, heads, dtype and layout of `like`. It owns what it is given."""

    def __init__(self, like: Tensor, length: int, depth: int, is_traced: bool) -> None:
        self._like, self._is_traced = like, is_traced
        self._shape = (*like.shape[:2], length, depth)
        self._sum: Tensor | None = None

    def _zeros(self, dtype: torch.dtype) -> Tensor:
        if self._is_traced or self._shape[2] != self._like.shape[2]:
            return self._like.new_zeros(self._shape, dtype=dtype)
        return empty_like_heads(self._like, self._shape[3]).to(dtype).zero_()

    def add(self, rows: Span, part: Tensor, weights: tuple[Tensor, Tensor] | None = None) -> None:
        """`weights` are those of the sum so far and of `part`. A first part has the weight 1."""
        if self._sum is None and rows.length == self._shape[2]:
            self._sum = part
            return
        dtype = compute_dtype(self._like.dtype)
        self._sum = self._zeros(dtype) if self._sum is None else self._sum.to(dtype)
        held = part_of(self._sum, rows)
        if self._is_traced:
            part = part.to(dtype)
            new = held + part if weights is None else held * weights[0] + part * weights[1]
            self._sum = _replaced(self._sum, rows, new)
        elif weights is None:
            held.add_(part)
        else:
            held.mul_(weights[0]).addcmul_(part, weights[1])

    def result(self) -> Tensor:
        dtype = self._like.dtype
        return self._zeros(dtype) if self._sum is None else self._sum.to(dtype)


def _replaced(whole: Tensor, rows: Span, part: Tensor) -> Tensor:
    before, after = Span(0, rows.start), Span(rows.stop, whole.shape[2])
    parts = [part_of(whole, before), part, part_of(whole, after)]
    return joined([each for each in parts if each.shape[2]], 2)


class Softmax:
    """The attention over all the keys so far. It merges by maximum and sum, as kernels do."""

    def __init__(self, query: Tensor, value: Tensor, is_traced: bool) -> None:
        self._out = Total(query, query.shape[2], value.shape[3], is_traced)
        dtype = compute_dtype(query.dtype)
        self._max = query.new_full(query.shape[:3], -torch.inf, dtype=dtype)
        self._sum = query.new_zeros(query.shape[:3], dtype=dtype)

    def add(self, rows: Span, part: Results) -> None:
        old_max = part_of(self._max, rows)
        new_max = torch.maximum(old_max, part.row_max)
        shift = shift_for(new_max)
        old = part_of(self._sum, rows) * (old_max - shift).exp()
        added = part.row_sum * (part.row_max - shift).exp()
        new_sum = old + added
        divisor = new_sum.masked_fill(new_sum == 0, 1.0)
        self._out.add(rows, part.out, ((old / divisor)[..., None], (added / divisor)[..., None]))
        self._max = _replaced(self._max, rows, new_max)
        self._sum = _replaced(self._sum, rows, new_sum)

    def result(self) -> Results:
        lse = self._max + self._sum.log()
        return Results(out=self._out.result(), lse=lse, row_max=self._max, row_sum=self._sum)
