"""Gathers and scatters. The device does not check indices, so a stray one is an error here."""

import torch
from torch import Tensor

from torch_npu_ext.sim.ge.rows.operands import (
    axis_of,
    integer,
    require,
    require_simulated,
    scalar,
    widened,
)
from torch_npu_ext.sim.ge.table import row


def checked_indices(indices: Tensor, size: int, *, from_end: bool = False) -> Tensor:
    """Gives int64 indices in [0, size). With `from_end`, negative ones count from the end."""
    indices = indices.long()
    lowest = -size if from_end else 0
    stray = indices[(indices < lowest) | (indices >= size)]
    if stray.numel():
        raise RuntimeError(f"the index {int(stray[0])} is outside [{lowest}, {size}).")
    return torch.where(indices < 0, indices + size, indices) if from_end else indices


def _take(x: Tensor, indices: Tensor, axis: int, from_end: bool) -> Tensor:
    dim = axis_of(axis, x.dim())
    taken = x.index_select(dim, checked_indices(indices, x.shape[dim], from_end=from_end).flatten())
    return taken.reshape((*x.shape[:dim], *indices.shape, *x.shape[dim + 1 :]))


def _require_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    require(tensor.shape == shape, f"{name} must be {list(shape)}, not {list(tensor.shape)}.")


@row("Gather")
def gather(x: Tensor, indices: Tensor, *, negative_index_support: bool) -> Tensor:
    return _take(x, indices, 0, negative_index_support)


@row("GatherV2")
def gather_axis(
    x: Tensor, indices: Tensor, axis: Tensor, *, negative_index_support: bool
) -> Tensor:
    return _take(x, indices, integer(axis), negative_index_support)


@row("GatherElements")
def gather_elements(x: Tensor, index: Tensor, *, dim: int) -> Tensor:
    return x.gather(dim, checked_indices(index, x.shape[dim]))


@row("IndexByTensor")
def index_by_tensors(x: Tensor, indices: list[Tensor], *, indices_mask: list[int]) -> Tensor:
    """torch's advanced indexing. The mask marks the dimensions that have an index."""
    mask = indices_mask or [1] * len(indices)
    dims = [dim for dim, indexed in enumerate(mask) if indexed]
    key: list[slice | Tensor] = [slice(None)] * len(mask)
    for dim, index in zip(dims, indices, strict=True):
        key[dim] = checked_indices(index, x.shape[dim], from_end=True)
    return x[tuple(key)]


@row("ScatterElements", same_dtype=("data", "updates"))
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str
) -> Tensor:
    require_simulated("reduction", reduction, "none", "add", "mul")
    _require_shape("updates", updates, indices.shape)
    # torchair's select_scatter passes a negative index on, and declares that supported.
    index = checked_indices(indices, data.shape[axis], from_end=True)
    if reduction == "none":
        return data.scatter(axis, index, updates)
    return data.scatter_reduce(axis, index, updates, "sum" if reduction == "add" else "prod")


@row("ScatterNdUpdate", same_dtype=("var", "updates"))
def scatter_nd_update(var: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    _require_shape("updates", updates, (*indices.shape[:-1], *var.shape[indices.shape[-1] :]))
    key = [checked_indices(index, var.shape[dim]) for dim, index in enumerate(indices.unbind(-1))]
    return var.index_put_(tuple(key), updates)


@row("InplaceIndexAdd", same_dtype=("var", "updates", "alpha"))
def index_add(
    var: Tensor, indices: Tensor, updates: Tensor, alpha: Tensor | None, *, axis: int
) -> Tensor:
    scaled = updates if alpha is None else updates * scalar(alpha)
    return var.index_add_(axis, checked_indices(indices, var.shape[axis]), scaled)


def _sum_by_index(x: Tensor, indices: Tensor, count: int) -> Tensor:
    _require_shape("the indices", indices, x.shape[: indices.dim()])
    slices = widened(x).reshape((indices.numel(), *x.shape[indices.dim() :]))
    sums = slices.new_zeros((count, *slices.shape[1:]))
    return sums.index_add_(0, checked_indices(indices, count).flatten(), slices)


@row("UnsortedSegmentSum")
def segment_sum(x: Tensor, segment_ids: Tensor, num_segments: Tensor) -> Tensor:
    return _sum_by_index(x, segment_ids, integer(num_segments)).to(x.dtype)


@row("EmbeddingDenseGrad")
def embedding_backward(
    grad: Tensor, indices: Tensor, *, num_weights: int, padding_idx: int
) -> Tensor:
    sums = _sum_by_index(grad, indices, num_weights)
    if padding_idx >= 0:
        sums[padding_idx] = 0
    return sums.to(grad.dtype)
