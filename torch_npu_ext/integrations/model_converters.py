"""The converters that torchair needs for a transformers model, where it has none that works."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_npu_ext.compat.torchair import back_up_converter, batch_matmul_converter, ge
from torch_npu_ext.npu.targets.ge import GeTarget, array_of, sizes_of
from torch_npu_ext.npu.targets.ge_array import GeArray


@functools.cache
def supply_model_converters() -> None:
    # A static cache is written with the first, and its sliding window moved with the others.
    back_up_converter("index_copy", _index_copy)
    back_up_converter("roll", _roll)
    back_up_converter("index_put", _index_put)
    back_up_converter("repeat_interleave", _repeat_interleave, "self_int")  # for experts
    batch_matmul_converter()


def _index_copy(target: Any, dim: int, index: Any, source: Any) -> Any:
    rank = len(target.meta.shape)
    if rank == 0 or len(source.meta.shape) != rank:
        raise NotImplementedError("index_copy: torchair cannot compile it for 0-dim tensors.")
    shape, dim = array_of(source).shape, dim % rank
    places = array_of(index).reshape(*(shape[n] if n == dim else 1 for n in range(rank)))
    return ge().ScatterElements(target, places.expand(*shape).node, source, axis=dim)


def _roll(source: Any, shifts: Any, dims: Sequence[int] = ()) -> Any:
    whole = array_of(source)
    rolled = whole if dims else whole.flatten()
    for shift, given_dim in zip(sizes_of(shifts), dims or [0], strict=True):
        dim = given_dim % len(rolled.shape)
        places = GeTarget().arange(0, size := rolled.shape[dim]) - shift
        rolled = rolled.index_select(dim, places - places // size * size)
    return rolled.reshape(*whole.shape).node


def _repeat_interleave(source: Any, repeats: Any, dim: int | None = None) -> Any:
    array = array_of(source).flatten() if dim is None else array_of(source)
    dim = (dim or 0) % len(array.shape)
    times = repeats if isinstance(repeats, int) else GeArray(repeats, (), torch.int64)
    return array.index_select(dim, GeTarget().arange(0, array.shape[dim] * times) // times).node


def _index_put(target: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    are_integers = all(indices[dim].meta.dtype in (torch.int32, torch.int64) for dim in dims)
    if not are_integers or dims != list(range(dims[0], dims[-1] + 1)):
        raise NotImplementedError(
            "index_put: torchair can only compile it for integer indices of adjacent dimensions."
        )
    whole, offsets = array_of(target), GeTarget().scalar(0, torch.int64)
    for dim in dims:
        index, size = array_of(indices[dim]).to(torch.int64), whole.shape[dim]
        offsets = offsets * size + index.where(index >= 0, index + size)
    before, after = whole.shape[: dims[0]], whole.shape[dims[-1] + 1 :]
    count, room = math.prod(offsets.shape), math.prod(whole.shape[dims[0] : dims[-1] + 1])
    updates = array_of(values).to(whole.dtype)
    full = (*before, *offsets.shape, *after)
    updates = updates.reshape(*updates.shape[-len(full) :]) if full else updates.reshape()
    places = offsets.reshape(*[1] * len(before), count, *[1] * len(after))
    written = ge().ScatterElements(
        whole.reshape(*before, room, *after).node,
        places.expand(*before, count, *after).node,
        updates.expand(*full).reshape(*before, count, *after).node,
        axis=len(before),
        reduction="add" if accumulate else "none",
    )
    return GeArray(written, (*before, room, *after), whole.dtype).reshape(*whole.shape).node
