"""Ops that rearrange elements by their position."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu_ext.sim.ge.dtypes import torch_dtype
from torch_npu_ext.sim.ge.rows.operands import axis_of, integer, integers, require, scalar
from torch_npu_ext.sim.ge.table import row

row("Reshape", reshapes=True)(lambda x, shape: x.view(integers(shape)))
row("ExpandDims", reshapes=True)(lambda x, axis: x.unsqueeze(integer(axis)))
row("FlattenV2", reshapes=True)(lambda x, *, axis, end_axis: x.flatten(axis, end_axis))
row("Transpose")(lambda x, perm: x.permute(integers(perm)))
row("ReverseV2")(lambda x, axis: x.flip(integers(axis)))
row("Tile")(lambda x, multiples: x.tile(integers(multiples)))
row("Tril")(lambda x, *, diagonal: x.tril(diagonal))
row("Triu")(lambda x, *, diagonal: x.triu(diagonal))
row("BroadcastTo")(lambda x, shape: x.expand(integers(shape)))


@row("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    """Unlike BroadcastTo, a size of 1 in `shape` gives way to the tensor's."""
    return x.expand(torch.broadcast_shapes(x.shape, integers(shape)))


@row("Bitcast", reshapes=True)
def bitcast(x: Tensor, *, type: int) -> Tensor:
    dtype = torch_dtype(type)
    if dtype.itemsize != x.dtype.itemsize:
        raise NotImplementedError("a change of the element size is not simulated.")
    return x.view(dtype)


@row("Squeeze", reshapes=True)
def squeeze(x: Tensor, *, axis: list[int]) -> Tensor:
    for dim in axis:
        require(x.shape[dim] == 1, f"cannot squeeze axis {dim} of {list(x.shape)}.")
    return x.squeeze(axis) if axis else x.squeeze()


@row("Unsqueeze", reshapes=True)
def unsqueeze(x: Tensor, *, axes: list[int]) -> Tensor:
    rank = x.dim() + len(axes)
    for axis in sorted(axis_of(axis, rank) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _require_count(name: str, stated: int, actual: int) -> None:
    require(stated == actual, f"{name} is {stated}, but there are {actual} parts.")


@row("ConcatV2", same_dtype=("x",))
def concatenate(x: list[Tensor], concat_dim: Tensor, *, N: int) -> Tensor:
    _require_count("N", N, len(x))
    # torchair joins scalars this way to make the counter of a random op.
    return torch.cat([torch.atleast_1d(part) for part in x], integer(concat_dim))


@row("Pack")
def pack(x: list[Tensor], *, axis: int, N: int) -> Tensor:
    _require_count("N", N, len(x))
    dtypes = {part.dtype for part in x}
    # torchair packs a dynamic shape from int32 sizes and int64 constants.
    is_shape = dtypes == {torch.int32, torch.int64} and x[0].dim() == 0
    require(len(dtypes) == 1 or is_shape, "x must have one dtype. GE does not promote: add a Cast.")
    return torch.stack(x, axis)


@row("Unpack")
def unpack(x: Tensor, *, num: int, axis: int) -> list[Tensor]:
    _require_count("num", num, x.shape[axis])
    return list(x.unbind(axis))


@row("SplitV")
def split(x: Tensor, size_splits: Tensor, split_dim: Tensor, *, num_split: int) -> list[Tensor]:
    sizes, dim = integers(size_splits), integer(split_dim)
    _require_count("num_split", num_split, len(sizes))
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[dim] - sum(sizes) - 1
    return list(x.split_with_sizes(sizes, dim))


@row("Slice")
def slice_by_size(x: Tensor, offsets: Tensor, size: Tensor) -> Tensor:
    for dim, (full, start, length) in enumerate(
        zip(x.shape, integers(offsets), integers(size), strict=True)
    ):
        require(start >= 0, f"the offset {start} is negative.")
        x = x.narrow(dim, start, full - start if length == -1 else length)
    return x


@row("StridedSliceV2")
def slice_axes(
    x: Tensor, begin: Tensor, end: Tensor, axes: Tensor | None, strides: Tensor | None
) -> Tensor:
    starts = integers(begin)
    dims = range(len(starts)) if axes is None else integers(axes)
    steps = [1] * len(starts) if strides is None else integers(strides)
    for dim, start, stop, step in zip(dims, starts, integers(end), steps, strict=True):
        kept = range(x.shape[dim])[start:stop:step]
        x = x.index_select(dim, kept.start + kept.step * torch.arange(len(kept)))
    return x


@row("StridedSlice")
def slice_leading_axes(x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    return slice_axes(x, begin, end, None, strides)


@row("PadV3")
def pad(x: Tensor, paddings: Tensor, constant_values: Tensor | None) -> Tensor:
    """`paddings` holds (before, after) for each dimension, from the first."""
    require(paddings.numel() == 2 * x.dim(), f"paddings needs {2 * x.dim()} elements.")
    value = 0 if constant_values is None else scalar(constant_values).item()
    return F.pad(x, integers(paddings.view(-1, 2).flip(0).flatten()), value=value)


def _strided(x: Tensor, size: Tensor, stride: Tensor, offset: Tensor) -> Tensor:
    """Counts from the start of `x`, and stays inside it, wherever `x` lies in its storage."""
    sizes, strides, start = integers(size), integers(stride), integer(offset)
    last = start + sum((length - 1) * step for length, step in zip(sizes, strides, strict=True))
    require(
        0 in sizes or 0 <= start <= last < x.numel(),
        f"the view covers elements {start} to {last} of a tensor that has {x.numel()}.",
    )
    return x.as_strided(sizes, strides, int(x.storage_offset()) + start)


@row("AsStrided")
def as_strided(x: Tensor, size: Tensor, stride: Tensor, storage_offset: Tensor) -> Tensor:
    return _strided(x, size, stride, storage_offset)


@row("ViewCopy", same_dtype=("dst", "src"))
def view_copy(
    dst: Tensor,
    dst_size: Tensor,
    dst_stride: Tensor,
    dst_storage_offset: Tensor,
    src: Tensor,
    src_size: Tensor,
    src_stride: Tensor,
    src_storage_offset: Tensor,
) -> Tensor:
    source = _strided(src, src_size, src_stride, src_storage_offset).clone()
    _strided(dst, dst_size, dst_stride, dst_storage_offset).copy_(source)
    return dst
