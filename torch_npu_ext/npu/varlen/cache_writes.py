"""write_kv_cache on the NPU. Where the host may not check the slots, a stray one is skipped."""

from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.compat.torchair import ge, is_whole_input
from torch_npu_ext.meta.attention.kv_cache import NAME, check_slots
from torch_npu_ext.npu import memo
from torch_npu_ext.npu.targets.ge import array_of

_VENDOR_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int8)


def write(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    may_read_host: bool,
) -> None:
    rows = key_cache.shape[0] * key_cache.shape[1]
    if may_read_host:
        memo.of_tensors([slots], rows).get("checked", lambda: _check(slots.cpu(), rows))
    else:
        slots = slots.masked_fill(slots >= rows, -1)
    if not (rows and len(slots)):
        return
    if _obstacle(key_cache, value_cache) is None:
        key, value, slots = (tensor.contiguous() for tensor in (key, value, slots))
        torch.ops.npu.npu_scatter_pa_kv_cache(
            key, value, key_cache, value_cache, slots, cache_mode="Norm"
        )
        torch.autograd.graph.increment_version((key_cache, value_cache))
    else:
        _write_by_index(key, value, key_cache, value_cache, slots.long())


def _check(slots: Tensor, rows: int) -> None:
    check_slots(slots[slots >= 0], rows)


def _obstacle(key_cache: Tensor, value_cache: Tensor) -> str | None:
    if not (key_cache.is_contiguous() and value_cache.is_contiguous()):
        return "are not contiguous"
    if key_cache.dtype != value_cache.dtype or key_cache.dtype not in _VENDOR_DTYPES:
        return f"are {key_cache.dtype} and {value_cache.dtype}"
    if key_cache.shape[2] != value_cache.shape[2] or 0 in (*key_cache.shape, *value_cache.shape):
        return f"have the shapes {tuple(key_cache.shape)} and {tuple(value_cache.shape)}"
    return None


def _write_by_index(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    """Leaving tokens out would wait for the device, so a skipped one repeats a written one."""
    is_written, page_size = slots >= 0, key_cache.shape[1]
    tokens = torch.arange(len(slots), device=slots.device)
    sources = tokens.where(is_written, is_written.int().argmax())
    slots = slots.index_select(0, sources).clamp_min(0)
    places, writes_any = (slots // page_size, slots % page_size), is_written.any()
    for rows, cache in ((key, key_cache), (value, value_cache)):
        cache.index_put_(places, rows.index_select(0, sources).where(writes_any, cache[places]))


def convert(
    key: Any, value: Any, key_cache: Any, value_cache: Any, slots: Any, hints: str = ""
) -> None:
    obstacle = _obstacle(key_cache.meta, value_cache.meta)
    if key_cache is value_cache or not (is_whole_input(key_cache) and is_whole_input(value_cache)):
        obstacle = "are one tensor, or views that the graph makes, which torchair would copy"
    if obstacle is not None:
        raise NotImplementedError(
            f"{NAME}: the caches {obstacle}. Under torchair, give it two separate contiguous "
            "caches with the same heads, both float16, bfloat16, float32 or int8. Slice them "
            "outside the compiled function."
        )
    places = array_of(slots)
    places = places.masked_fill(places >= int(key_cache.meta.shape[:2].numel()), -1)
    # torchair reads the caches after the last node that is added here, so this must be it.
    operands = (key, key_cache, places.node, value, value_cache, None, None, None)
    ge().ScatterPaKvCache(*operands, cache_mode="Norm", strides=[1, 1], offsets=[0, 0])
