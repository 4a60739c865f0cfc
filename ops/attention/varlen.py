"""npu_ext::varlen_attn and its backward."""

from typing import Any

from torch import Tensor

from torch_npu_ext.compat.torchair import register_converter
from torch_npu_ext.meta.attention import varlen as meta
from torch_npu_ext.meta.attention.arguments import VarlenArguments
from torch_npu_ext.meta.attention.flex_attention import FLOAT8_DTYPES
from torch_npu_ext.ops.attention import converters, flops, warm_up
from torch_npu_ext.ops.attention.jobs import for_backward
from torch_npu_ext.ops.attention.pair import Pair, autocast_qkv
from torch_npu_ext.ops.attention.routes import VARLEN
from torch_npu_ext.ops.attention.varlen_jobs import choose_route, eager_job
from torch_npu_ext.ops.library import autocast_input, autocast_to, register_autocast_rule


def _forward_kernel(*arguments: Any) -> tuple[Tensor, ...]:
    job = eager_job(VarlenArguments(*arguments))
    choice = choose_route(job)
    choice.warn_if_fallback()
    return tuple(result.contiguous() for result in choice.forward(job))


def _backward_kernel(*arguments: Any) -> tuple[Any, ...]:
    upstream, wanted, args = meta.backward_arguments(*arguments)
    job = eager_job(for_backward(args, wanted.tensors))
    meta.check_backward_arguments(args, upstream, wanted.tensors)
    *of_qkv, of_captures = choose_route(job).backward(job, upstream, wanted)
    return *(gradient.contiguous() for gradient in of_qkv), of_captures


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    results = meta.fake_forward(*arguments)
    warm_up.varlen_attn(VarlenArguments(*arguments))
    return results


def autocast(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Any, ...]:
    """Casting a cache would copy all of it, so there the query takes the cache's dtype."""
    if key.dim() != 4:
        return autocast_qkv(query, key, value, *others)
    wider = max(key.dtype, value.dtype, key=lambda dtype: dtype.itemsize)
    query = autocast_input(query) if wider in FLOAT8_DTYPES else autocast_to(wider, query)
    return query, key, value, *others


_pair = Pair(
    VARLEN,
    VarlenArguments,
    (_forward_kernel, _fake_forward),
    (_backward_kernel, meta.fake_backward),
    meta.check_is_trainable,
)
varlen_attn, varlen_attn_backward = _pair.forward, _pair.backward
register_autocast_rule(varlen_attn, autocast)
register_converter(varlen_attn, converters.convert_varlen)
register_converter(varlen_attn_backward, converters.convert_varlen_backward)
flops.register(VARLEN, VarlenArguments, flops.varlen_pairs)
