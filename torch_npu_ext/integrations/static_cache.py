"""Lets torchair compile a transformers static cache, which is written with `index_copy`."""

import functools
from typing import Any

import torch
import wrapt

from torch_npu_ext.npu.ge_array import ge
from torch_npu_ext.npu.ge_target import array_of


@functools.cache
def supply_index_copy_converter() -> None:
    wrapt.register_post_import_hook(
        _back_up_converter, "torchair._ge_concrete_graph.ge_converter.aten.index_copy"
    )


def _back_up_converter(_module: Any) -> None:
    op: Any = torch.ops.aten.index_copy.default
    vendors = op._ge_converter

    def converter(*args: Any, **kwargs: Any) -> Any:
        try:
            return vendors(*args, **kwargs)
        except NotImplementedError:  # all that it does in torch_npu 2.13
            return _index_copy(*args)

    converter.require_meta = vendors.require_meta  # type: ignore[attr-defined]
    op._ge_converter = converter


def _index_copy(target: Any, dim: int, index: Any, source: Any) -> Any:
    rank = len(target.meta.shape)
    if rank == 0 or len(source.meta.shape) != rank:
        raise NotImplementedError("index_copy: torchair cannot compile it for 0-dim tensors.")
    shape, dim = array_of(source).shape, dim % rank
    places = array_of(index).reshape(*(shape[n] if n == dim else 1 for n in range(rank)))
    return ge().ScatterElements(target, places.expand(*shape).node, source, axis=dim)
