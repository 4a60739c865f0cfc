"""npu_ext::write_kv_cache."""

from typing import Any

from torch import Tensor

from torch_npu_ext.compat.torchair import register_converter
from torch_npu_ext.meta.attention import kv_cache as meta
from torch_npu_ext.meta.attention.arguments import is_on_npu
from torch_npu_ext.meta.attention.hints import parse_hints
from torch_npu_ext.npu.varlen import cache_writes
from torch_npu_ext.ops.attention.jobs import may_read_host
from torch_npu_ext.ops.library import autocast_to, define, register_autocast_rule
from torch_npu_ext.portable import kv_cache as portable


def _kernel(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    hints: str = "",
) -> None:
    meta.check_arguments(key, value, key_cache, value_cache, slots)
    operands = (key.detach(), value.detach(), key_cache, value_cache, slots)
    if is_on_npu(slots):
        cache_writes.write(*operands, may_read_host(parse_hints(hints)))
    else:
        portable.write(*operands)


def _autocast(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, *others: Any
) -> tuple[Any, ...]:
    key, value = autocast_to(key_cache.dtype, key), autocast_to(value_cache.dtype, value)
    return key, value, key_cache, value_cache, *others


write_kv_cache = define(
    "write_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slots, str hints='') -> ()",
    _kernel,
    meta.fake,
)
register_autocast_rule(write_kv_cache, _autocast)
register_converter(write_kv_cache, cache_writes.convert)
