"""npu_ext::flex_attention and its backward."""

from typing import Any

from torch import Tensor

from torch_npu_ext.compat.torchair import register_converter
from torch_npu_ext.meta.attention import flex_attention as meta
from torch_npu_ext.meta.attention.arguments import Arguments, is_on_npu
from torch_npu_ext.meta.attention.flex_attention import BackwardArguments, Results
from torch_npu_ext.meta.attention.routes import has_no_pairs
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.ops.attention import converters, flops, warm_up
from torch_npu_ext.ops.attention.jobs import choose_route, eager_job, for_backward
from torch_npu_ext.ops.attention.pair import Pair, as_promised, autocast_qkv
from torch_npu_ext.ops.attention.routes import FLEX, routes_named
from torch_npu_ext.ops.library import register_autocast_rule


def _forward_kernel(*arguments: Any) -> tuple[Tensor, ...]:
    args = Arguments(*arguments)
    job = eager_job(args)
    choice = choose_route(job, args)
    choice.warn_if_fallback()
    results = Results(*map(as_promised, choice.forward(job)))
    if isinstance(job, NpuJob):
        # Autograd saves this for backward, and no caller sees it.
        job.keep_memos_for(results.row_sum.untyped_storage())
    return tuple(results)


def _backward_kernel(*arguments: Any) -> tuple[Any, ...]:
    upstream, wanted, args = BackwardArguments.of(*arguments)
    args = for_backward(args, wanted.tensors)
    job = eager_job(args)
    meta.check_backward_arguments(args, upstream, wanted.tensors)
    *of_qkv, of_captures = choose_route(job, args).backward(job, upstream, wanted)
    return *map(as_promised, of_qkv), of_captures


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    args = Arguments(*arguments)
    results = meta.fake_forward(args)
    if is_on_npu(args.query) and has_no_pairs(results.lse.shape):
        # torchair drops a node whose results are all empty, so no converter would refuse its route.
        routes_named(FLEX, "npu", args.route)
    warm_up.flex_attention(args)
    return tuple(results)


_pair = Pair(
    FLEX, Arguments, (_forward_kernel, _fake_forward), (_backward_kernel, meta.fake_backward)
)
flex_attention, flex_attention_backward = _pair.forward, _pair.backward
register_autocast_rule(flex_attention, autocast_qkv)
register_converter(flex_attention, converters.convert_forward)
register_converter(flex_attention_backward, converters.convert_backward)
flops.register(FLEX, Arguments, flops.flex_pairs)
