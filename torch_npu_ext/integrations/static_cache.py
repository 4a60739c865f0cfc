"""Lets torchair compile a transformers static cache, which is written with `index_copy`."""

import functools
from typing import Any

from torch_npu_ext.compat.torchair import back_up_index_copy_converter, ge
from torch_npu_ext.npu.targets.ge import array_of


@functools.cache
def supply_index_copy_converter() -> None:
    back_up_index_copy_converter(_index_copy)


def _index_copy(target: Any, dim: int, index: Any, source: Any) -> Any:
    rank = len(target.meta.shape)
    if rank == 0 or len(source.meta.shape) != rank:
        raise NotImplementedError("index_copy: torchair cannot compile it for 0-dim tensors.")
    shape, dim = array_of(source).shape, dim % rank
    places = array_of(index).reshape(*(shape[n] if n == dim else 1 for n in range(rank)))
    return ge().ScatterElements(target, places.expand(*shape).node, source, axis=dim)
