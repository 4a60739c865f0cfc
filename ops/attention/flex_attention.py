"""npu_ext::flex_attention and its backward: schemas, kernels, autograd and autocast."""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_npu_ext.compat.autograd import (
    KernelFunction,
    apply_kernel_function,
    below_autograd,
    may_be_differentiated,
    outer_transforms_recording,
)
from torch_npu_ext.compat.torchair import register_converter
from torch_npu_ext.compat.tracing import never_compiled
from torch_npu_ext.meta.attention import flex_attention as meta
from torch_npu_ext.meta.attention.arguments import Arguments, is_on_npu, schema_parameters
from torch_npu_ext.meta.attention.flex_attention import BackwardArguments, Gradients, Results
from torch_npu_ext.meta.attention.routes import has_no_pairs
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.ops.attention import converters
from torch_npu_ext.ops.attention.flops import register_with_flop_counter
from torch_npu_ext.ops.attention.jobs import choose_route, eager_job, for_backward
from torch_npu_ext.ops.attention.routes import routes_named
from torch_npu_ext.ops.library import (
    define,
    register_autocast,
    register_autograd_kernel,
    register_vmap_by_loop,
)


def _as_promised(result: Tensor) -> Tensor:
    """The fake kernels promise contiguous results on the NPU, where routes may return views."""
    return result.contiguous() if is_on_npu(result) else result


def _forward_kernel(*arguments: Any) -> tuple[Tensor, ...]:
    args = Arguments(*arguments)
    job = eager_job(args)
    choice = choose_route(job, args)
    choice.warn_if_fallback()
    results = Results(*map(_as_promised, choice.forward(job)))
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
    return *map(_as_promised, of_qkv), of_captures


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    args = Arguments(*arguments)
    results = meta.fake_forward(args)
    if is_on_npu(args.query) and has_no_pairs(results.lse.shape):
        # torchair drops a node whose results are all empty, so no converter would refuse its route.
        routes_named("npu", args.route)
    return tuple(results)


flex_attention = define(
    f"flex_attention({schema_parameters()}) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward_kernel,
    _fake_forward,
    has_gradient=True,
)
flex_attention_backward = define(
    "flex_attention_backward(Tensor grad_out, Tensor grad_lse, Tensor out, Tensor row_max, "
    f"Tensor row_sum, int[] differentiated, {schema_parameters()}) "
    "-> (Tensor, Tensor, Tensor, Tensor[])",
    _backward_kernel,
    meta.fake_backward,
    has_gradient=True,
)
register_autocast(flex_attention, cast_first=3)
register_autocast(flex_attention_backward, cast_first=0)
register_vmap_by_loop(flex_attention)
register_vmap_by_loop(flex_attention_backward)
register_converter(flex_attention, converters.convert_forward)
register_converter(flex_attention_backward, converters.convert_backward)
register_with_flop_counter()


def _refuse_forward_mode() -> NoReturn:
    raise NotImplementedError(
        "flex_attention: forward-mode derivatives (jvp, jacfwd, hessian) are not supported. "
        "Use reverse mode: backward, grad, vjp or jacrev."
    )


class _FlexAttention(KernelFunction):
    """Autograd does not look inside `args`, so its tensors are passed a second time, flat."""

    @staticmethod
    def forward(ctx: Any, keyset: Any, args: Arguments, *tensors: Tensor) -> tuple[Tensor, ...]:
        _keyset, _args, *needs_grad = ctx.needs_input_grad
        needs = args.with_tensors(needs_grad)
        learned, ctx.needs_qkv = needs.tensors, needs.qkv
        ctx.differentiated = [slot for slot, is_learned in enumerate(learned) if is_learned]
        args = args.for_training(learned=bool(ctx.differentiated))
        with outer_transforms_recording():
            results = Results(*below_autograd(flex_attention, keyset, *args))
        ctx.mark_non_differentiable(results.row_max, results.row_sum)
        ctx.save_for_backward(results.out, results.row_max, results.row_sum, *tensors)
        ctx.set_materialize_grads(False)
        ctx.without_tensors = args.with_tensors(itertools.repeat(None))
        return tuple(results)

    @staticmethod
    @never_compiled
    def backward(
        ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any
    ) -> tuple[Any, ...]:
        out, row_max, row_sum, *tensors = ctx.saved_tensors
        args = ctx.without_tensors.with_tensors(tensors).with_hints(no_lse_grad=grad_lse is None)
        args = args.needing_gradients(*ctx.needs_qkv)
        upstream = meta.Upstream(
            grad_out=torch.zeros_like(out) if grad_out is None else grad_out,
            grad_lse=torch.zeros_like(row_max) if grad_lse is None else grad_lse,
            out=out,
            row_max=row_max,
            row_sum=row_sum,
        )
        gradients = Gradients(*flex_attention_backward(*upstream, ctx.differentiated, *args))
        by_slot = dict(zip(ctx.differentiated, gradients.tensors, strict=True))
        gradients = gradients._replace(tensors=[*map(by_slot.get, range(len(args.tensors)))])
        in_order = ctx.without_tensors._replace(**gradients._asdict()).all_tensors()
        needed = zip((None, None, *in_order), ctx.needs_input_grad, strict=True)
        return tuple(gradient if is_needed else None for gradient, is_needed in needed)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_forward_mode()


class _FlexAttentionBackward(KernelFunction):
    """Refuses only when it is differentiated, because torch.func.grad always builds this node."""

    @staticmethod
    def forward(ctx: Any, keyset: Any, args: Sequence[Any], *inputs: Tensor) -> tuple[Any, ...]:
        with outer_transforms_recording():
            *of_qkv, of_captures = below_autograd(flex_attention_backward, keyset, *args)
        return *of_qkv, *of_captures

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError(
            "flex_attention: second derivatives are not supported. "
            "Detach the first gradient, or write this attention with matmul and softmax."
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_forward_mode()


def _forward_with_autograd(keyset: Any, *arguments: Any) -> Any:
    args = Arguments(*arguments)
    tensors = args.all_tensors()
    if not may_be_differentiated(tensors):
        return below_autograd(flex_attention, keyset, *args)
    return apply_kernel_function(_FlexAttention, keyset, args, *tensors)


def _backward_with_autograd(keyset: Any, *args: Any) -> Any:
    upstream, _, forward_args = BackwardArguments.of(*args)
    inputs = [*upstream, *forward_args.all_tensors()]
    if not may_be_differentiated(inputs):
        return below_autograd(flex_attention_backward, keyset, *args)
    query, key, value, *tensors = apply_kernel_function(
        _FlexAttentionBackward, keyset, args, *inputs
    )
    return query, key, value, tensors


# With torch.library.register_autograd, torch.func.grad would raise and jvp would give zeros.
register_autograd_kernel(flex_attention, _forward_with_autograd)
register_autograd_kernel(flex_attention_backward, _backward_with_autograd)
