"""Reductions, scans and sorting."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_npu_ext.sim.ge.dtypes import UNDEFINED, torch_dtype
from torch_npu_ext.sim.ge.rows.operands import axis_of, integer, integers, require, widened
from torch_npu_ext.sim.ge.table import row

_Reduction = Callable[[Tensor, list[int]], Tensor]


def _product(x: Tensor, dims: list[int]) -> Tensor:
    for dim in sorted(dims, reverse=True):
        x = x.prod(dim)
    return x


def _reduce(function: _Reduction, x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    """With no axes GE reduces nothing, where torch would reduce everything."""
    dims = [axis_of(axis, x.dim()) for axis in axes]
    if not dims:
        return x
    result = function(widened(x), dims).to(x.dtype)
    kept = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return result.reshape(kept) if keep_dims else result


def _register(op_type: str, function: _Reduction) -> None:
    row(op_type)(lambda x, axes, *, keep_dims: _reduce(function, x, integers(axes), keep_dims))


_register("ReduceSum", torch.sum)
_register("ReduceMean", torch.mean)
_register("ReduceProd", _product)
_register("ReduceMax", torch.amax)
_register("ReduceMin", torch.amin)
_register("ReduceAny", torch.any)
_register("ReduceAll", torch.all)
# Without the shift by the maximum, which torchair's converter applies before this op.
_register("ReduceLogSumExp", lambda x, dims: x.exp().sum(dims).log())
row("ReduceProdD")(lambda x, *, axes, keep_dims: _reduce(_product, x, axes, keep_dims))
row("ArgMaxV2")(lambda x, dimension, *, dtype: x.argmax(integer(dimension)).to(torch_dtype(dtype)))
row("ArgMin")(lambda x, dimension, *, dtype: x.argmin(integer(dimension)).to(torch_dtype(dtype)))


@row("ReduceMeanWithCast")
def mean_with_cast(x: Tensor, axes: Tensor, *, keep_dims: bool, dtype: int) -> Tensor:
    cast = x if dtype == UNDEFINED else x.to(torch_dtype(dtype))
    return _reduce(torch.mean, cast, integers(axes), keep_dims)


@row("LpNormV2")
def norm(x: Tensor, *, p: float, axes: list[int], keepdim: bool, epsilon: float) -> Tensor:
    order = math.copysign(math.inf, p) if abs(p) >= 2**31 - 1 else p  # int32's ends mean infinity
    norms = torch.linalg.vector_norm(widened(x), order, axes or None, keepdim)
    return norms.clamp(min=epsilon).to(x.dtype)


@row("ArgMaxWithValue")
def max_with_index(x: Tensor, *, dimension: int, keep_dims: bool) -> tuple[Tensor, Tensor]:
    values, indices = x.max(dimension, keep_dims)
    return indices.int(), values


@row("ArgMinWithValue")
def min_with_index(x: Tensor, *, dimension: int, keep_dims: bool) -> tuple[Tensor, Tensor]:
    values, indices = x.min(dimension, keep_dims)
    return indices.int(), values


@row("Cumsum")
def cumsum(x: Tensor, axis: Tensor, *, exclusive: bool, reverse: bool) -> Tensor:
    dim = integer(axis)
    sums = widened(x.flip(dim) if reverse else x).cumsum(dim).to(x.dtype)
    if exclusive and sums.numel():
        sums = sums.roll(1, dim)
        sums.select(dim, 0).zero_()
    return sums.flip(dim) if reverse else sums


@row("Sort")
def sort(x: Tensor, *, axis: int, descending: bool, stable: bool) -> tuple[Tensor, Tensor]:
    # torchair's converter transposes any other axis to the end.
    require(axis in (-1, x.dim() - 1), f"only the last axis can be sorted, not axis {axis}.")
    values, indices = x.sort(dim=-1, descending=descending, stable=stable)
    return values, indices.int()


@row("TopKV2")
def top_k(x: Tensor, k: Tensor, *, sorted: bool, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    values, indices = x.topk(integer(k), dim, largest, sorted)
    return values, indices.int()
