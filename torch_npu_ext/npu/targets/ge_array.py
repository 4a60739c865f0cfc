"""A value in a GE graph, with the part of the tensor interface that the Ascend routes use."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_npu_ext.compat.torchair import ge, ge_dtype
from torch_npu_ext.npu.targets.interface import Size, is_one, is_static


def constant(number: Any, dtype: torch.dtype) -> "GeArray":
    if isinstance(number, GeArray):
        return number.to(dtype)
    if dtype is torch.int32:
        number = (number + 2**31) % 2**32 - 2**31
    return GeArray(ge().Const(number, dtype=ge_dtype(dtype)), (), dtype)


def size_list(sizes: Sequence[Size]) -> Any:
    """The 1-D node by which GE takes a shape or a list of axes."""
    if is_static(*sizes):
        return ge().Const(list(sizes), dtype=ge_dtype(torch.int64))
    return ge().Pack([constant(size, torch.int64).node for size in sizes], N=len(sizes), axis=0)


def entry(vector: Any, position: int) -> "GeArray":
    return GeArray(ge().Gather(vector, constant(position, torch.int64).node), (), torch.int64)


def _broadcast(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    sizes = [[size for size in column if not is_one(size)] or [1] for column in columns]
    return tuple(next(filter(is_static, options), options[0]) for options in sizes)[::-1]


def _same(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(
        a is b or (is_static(a, b) and a == b) for a, b in zip(first, second, strict=True)
    )


def pointwise(name: str, *args: Any, dtype: torch.dtype | None = None) -> "GeArray":
    """Numbers among `args` take the dtype of the last array. GE promotes nothing."""
    like = [arg for arg in args if isinstance(arg, GeArray)][-1]
    arrays = [arg if isinstance(arg, GeArray) else constant(arg, like.dtype) for arg in args]
    node = getattr(ge(), name)(*(array.node for array in arrays))
    return GeArray(node, _broadcast(*(array.shape for array in arrays)), dtype or like.dtype)


def _operator(
    name: str, swapped: bool = False, dtype: torch.dtype | None = None
) -> Callable[["GeArray", Any], "GeArray"]:
    def method(array: "GeArray", other: Any) -> "GeArray":
        return pointwise(name, *((other, array) if swapped else (array, other)), dtype=dtype)

    return method


class GeArray:
    def __init__(self, node: Any, shape: Sequence[Size], dtype: torch.dtype) -> None:
        self.node, self.shape, self.dtype = node, tuple(shape), dtype

    def __bool__(self) -> bool:
        raise TypeError("The value of a GE node is not known while the graph is built.")

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("FloorDiv"), _operator("FloorDiv", swapped=True)
    __truediv__ = _operator("RealDiv")
    __lt__, __gt__ = _operator("Less", dtype=torch.bool), _operator("Greater", dtype=torch.bool)
    __le__ = _operator("LessEqual", dtype=torch.bool)
    __ge__ = _operator("GreaterEqual", dtype=torch.bool)
    __eq__ = _operator("Equal", dtype=torch.bool)  # type: ignore[assignment]
    __ne__ = _operator("NotEqual", dtype=torch.bool)  # type: ignore[assignment]
    __or__, __xor__ = _operator("LogicalOr"), _operator("BitwiseXor")
    clamp_min, clamp_max = _operator("Maximum"), _operator("Minimum")

    def __and__(self, other: Any) -> "GeArray":
        return pointwise("LogicalAnd" if self.dtype is torch.bool else "BitwiseAnd", self, other)

    def __invert__(self) -> "GeArray":
        return pointwise("LogicalNot", self)

    def exp(self) -> "GeArray":
        return pointwise("Exp", self)

    def log(self) -> "GeArray":
        return pointwise("Log", self)

    def reciprocal(self) -> "GeArray":
        return pointwise("RealDiv", 1, self)

    def to(self, dtype: torch.dtype) -> "GeArray":
        if dtype is self.dtype:
            return self
        return GeArray(ge().Cast(self.node, dst_type=ge_dtype(dtype)), self.shape, dtype)

    def where(self, condition: "GeArray", other: Any) -> "GeArray":
        if self.dtype is torch.bool:
            return condition & self | ~condition & other
        return pointwise("SelectV2", condition, self, other)

    def masked_fill(self, condition: "GeArray", number: float) -> "GeArray":
        return pointwise("SelectV2", condition, number, self)

    def reshape(self, *sizes: Size) -> "GeArray":
        shape = sizes[0] if sizes and isinstance(sizes[0], tuple) else sizes
        if _same(shape, self.shape):
            return self
        return GeArray(ge().Reshape(self.node, size_list(shape)), shape, self.dtype)

    def contiguous(self) -> "GeArray":
        return self

    def flatten(self) -> "GeArray":
        return self.reshape(math.prod(self.shape))

    def expand(self, *shape: Size) -> "GeArray":
        if _same(shape, self.shape):
            return self
        return GeArray(ge().BroadcastTo(self.node, size_list(shape)), shape, self.dtype)

    def _moved(self, move: Callable[[Any], Any], shape: Sequence[Size]) -> "GeArray":
        """GE's definitions of the ops that move data have no bool."""
        carrier = self.to(torch.uint8) if self.dtype is torch.bool else self
        return GeArray(move(carrier.node), shape, carrier.dtype).to(self.dtype)

    def narrow(self, dim: int, start: Size, length: Size) -> "GeArray":
        shape, offsets = list(self.shape), [0] * len(self.shape)
        shape[dim], offsets[dim] = length, start
        if _same(shape, self.shape):
            return self
        return self._moved(lambda x: ge().Slice(x, size_list(offsets), size_list(shape)), shape)

    def index_select(self, dim: int, indices: "GeArray") -> "GeArray":
        """Unlike torch's, it takes indices of any shape."""
        shape = (*self.shape[:dim], *indices.shape, *self.shape[dim + 1 :])
        return self._moved(lambda x: ge().GatherV2(x, indices.node, size_list([dim])), shape)

    def transpose(self, first: int, second: int) -> "GeArray":
        order = list(range(len(self.shape)))
        order[first], order[second] = order[second], order[first]
        shape = [self.shape[dim] for dim in order]
        return self._moved(lambda x: ge().Transpose(x, size_list(order)), shape)

    @property
    def mT(self) -> "GeArray":
        return self.transpose(-2, -1)

    def __matmul__(self, other: "GeArray") -> "GeArray":
        *batch, rows, depth = self.shape
        columns = other.shape[-1]
        if self.dtype is torch.float64:  # GE has no matrix product for it
            products = self.reshape(*batch, rows, depth, 1) * other.reshape(
                *batch, 1, depth, columns
            )
            return products.sum(-2)
        node = ge().BatchMatMul(self.node, other.node)
        return GeArray(node, (*batch, rows, columns), self.dtype)

    def _reduced(self, name: str, dims: int | Sequence[int], keepdim: bool) -> "GeArray":
        axes = [dim % len(self.shape) for dim in ([dims] if isinstance(dims, int) else dims)]
        shape = [1 if n in axes else size for n, size in enumerate(self.shape)]
        shape = [size for n, size in enumerate(shape) if keepdim or n not in axes]
        node = getattr(ge(), name)(self.node, size_list(axes), keep_dims=keepdim)
        return GeArray(node, shape, self.dtype)

    def sum(self, dims: int | Sequence[int], keepdim: bool = False) -> "GeArray":
        return self._reduced("ReduceSum", dims, keepdim)

    def amax(self, dim: int, keepdim: bool = False) -> "GeArray":
        return self._reduced("ReduceMax", dim, keepdim)

    def any(self, dim: int, keepdim: bool = False) -> "GeArray":
        return self._reduced("ReduceAny", dim, keepdim)

    def sum_to_size(self, shape: Sequence[Size]) -> "GeArray":
        axes = [n for n, size in enumerate(shape) if is_one(size) and not is_one(self.shape[n])]
        return self.sum(axes, keepdim=True) if axes else self
