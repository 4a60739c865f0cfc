"""The checks of write_kv_cache."""

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.arguments import is_on_npu
from torch_npu_ext.meta.attention.flex_attention import check_device
from torch_npu_ext.meta.attention.hints import parse_hints
from torch_npu_ext.meta.attention.varlen import INDEX_DTYPES

NAME = "write_kv_cache"


def fake(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    hints: str = "",
) -> None:
    check_arguments(key, value, key_cache, value_cache, slots)
    parse_hints(hints)
    if is_on_npu(slots):
        # If a GE graph asked for the shape of a cache, it would also write to a copy of it.
        for size in (*key_cache.shape, *value_cache.shape):
            int(size)


def check_arguments(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    if slots.dtype not in INDEX_DTYPES:
        raise TypeError(f"{NAME}: slots is {slots.dtype}. Use int32 or int64.")
    for name, rows, cache in (("key", key, key_cache), ("value", value, value_cache)):
        check_device(NAME, name, rows, "slots", slots)
        check_device(NAME, f"{name}_cache", cache, "slots", slots)
        if rows.dtype != cache.dtype:
            raise TypeError(
                f"{NAME}: {name} is {rows.dtype} but {name}_cache is {cache.dtype}. "
                f"Convert {name}, or call under torch.autocast."
            )
        if cache.requires_grad:
            raise ValueError(f"{NAME}: {name}_cache requires grad, and the op has none. Detach it.")
        ranks = (rows.dim(), cache.dim(), slots.dim())
        if ranks != (3, 4, 1) or rows.shape != (*slots.shape, *cache.shape[2:]):
            raise ValueError(
                f"{NAME}: {name} has shape {tuple(rows.shape)}, {name}_cache {tuple(cache.shape)} "
                f"and slots {tuple(slots.shape)}. Give them [tokens, heads, head_dim], "
                "[pages, page_size, heads, head_dim] and [tokens]."
            )
    if key_cache.shape[:2] != value_cache.shape[:2]:
        raise ValueError(
            f"{NAME}: key_cache has shape {tuple(key_cache.shape)} but value_cache "
            f"{tuple(value_cache.shape)}. Give both the same pages."
        )


def check_slots(slots: Tensor, rows: int) -> None:
    """`slots` has none that is negative, and `rows` counts those of all pages."""
    ordered = slots.sort().values
    if len(slots) and (last := int(ordered[-1])) >= rows:
        raise IndexError(
            f"{NAME}: slots holds {last}, but the cache has {rows} rows. "
            "A slot is page * page_size + row, or negative to skip its token."
        )
    if len(repeated := torch.masked_select(ordered[1:], ordered.diff() == 0)):
        raise ValueError(
            f"{NAME}: slots holds {int(repeated[0])} more than once. Give each token its own slot, "
            "or a negative one to skip it."
        )
