"""write_kv_cache: puts the keys and values of new tokens into the pages of a cache."""

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.captures import check_plain
from torch_npu_ext.meta.attention.hints import Hints
from torch_npu_ext.meta.attention.kv_cache import NAME
from torch_npu_ext.ops.attention import kv_cache as ops

_IN_GRAPH = str(Hints(in_graph=True))


def write_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    """Writes in place, and takes no part in autograd.

    Args:
        key: `[T, Hkv, D]`.
        value: `[T, Hkv, Dv]`.
        key_cache: `[pages, page_size, Hkv, D]`.
        value_cache: `[pages, page_size, Hkv, Dv]`.
        slots: `[T]`, each `page * page_size + row` and all different. A negative one is skipped.
    """
    tensors = (key, value, key_cache, value_cache, slots)
    names = ("key", "value", "key_cache", "value_cache", "slots")
    for name, tensor in zip(names, tensors, strict=True):
        check_plain(name, tensor, NAME)
    ops.write_kv_cache(*tensors, _IN_GRAPH if torch.compiler.is_compiling() else "")
