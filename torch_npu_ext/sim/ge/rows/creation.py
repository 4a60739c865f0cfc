"""Ops that make a tensor from sizes and scalars, copy one, or measure one."""

import functools

import torch
from torch import Tensor

from torch_npu_ext.sim.ge.dtypes import torch_dtype
from torch_npu_ext.sim.ge.rows.operands import integers, require, scalar
from torch_npu_ext.sim.ge.table import row

row("Identity", "TensorMove")(lambda x: x.clone())
row("ZerosLike")(lambda x: torch.zeros_like(x))
row("OnesLike")(lambda x: torch.ones_like(x))
row("Shape")(lambda x, *, dtype: torch.tensor(x.shape, dtype=torch_dtype(dtype)))
row("Size")(lambda x, *, dtype: torch.tensor(x.numel(), dtype=torch_dtype(dtype)))


@row("Fill")
def fill(dims: Tensor, value: Tensor) -> Tensor:
    sizes = integers(dims)
    require(all(size >= 0 for size in sizes), f"the sizes {sizes} must not be negative.")
    return scalar(value).expand(sizes)


@row("Empty")
def empty(shape: Tensor, *, dtype: int, init: bool) -> Tensor:
    result = torch.zeros(integers(shape), dtype=torch_dtype(dtype))
    if init:
        return result
    # Anything but the zeros that code which forgot to fill the tensor would be hoping for.
    if result.is_floating_point():
        return result.fill_(torch.nan)
    return result.fill_(True if result.dtype == torch.bool else torch.iinfo(result.dtype).max)


@row("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """The bounds may differ in dtype: torchair's arange gives int32 constants beside any limit."""
    bounds = (start, limit, delta)
    dtype = functools.reduce(torch.promote_types, (bound.dtype for bound in bounds))
    first, last, step = (scalar(bound).item() for bound in bounds)
    return torch.arange(first, last, step, dtype=dtype)


@row("Assign", same_dtype=("ref", "value"))
def assign(ref: Tensor, value: Tensor) -> Tensor:
    require(ref.shape == value.shape, f"cannot assign {list(value.shape)} to {list(ref.shape)}.")
    return ref.copy_(value)
