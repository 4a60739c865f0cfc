"""The converters that torchair needs for a transformers model, where it has none that works."""

import functools
from typing import Any

from torch_npu_ext.compat.torchair import back_up_index_copy_converter, batch_matmul_converter, ge
from torch_npu_ext.npu.targets.ge import array_of


@functools.cache
def supply_model_converters() -> None:
    back_up_index_copy_converter(_index_copy)  # A static cache is written with it.
    batch_matmul_converter()


def _index_copy(target: Any, dim: int, index: Any, source: Any) -> Any:
    rank = len(target.meta.shape)
    if rank == 0 or len(source.meta.shape) != rank:
        raise NotImplementedError("index_copy: torchair cannot compile it for 0-dim tensors.")
    shape, dim = array_of(source).shape, dim % rank
    places = array_of(index).reshape(*(shape[n] if n == dim else 1 for n in range(rank)))
    return ge().ScatterElements(target, places.expand(*shape).node, source, axis=dim)
