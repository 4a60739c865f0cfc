"""npu_ext::flex_attention and its backward: schemas, kernels, autograd and autocast."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_npu_ext import _torch_private
from torch_npu_ext.meta import flex_attention as meta
from torch_npu_ext.meta.flex_attention import Arguments
from torch_npu_ext.ops import ascend, ascend_converters
from torch_npu_ext.ops.library import LIBRARY, define, register_autocast, register_converter
from torch_npu_ext.ops.routes import KERNELS, Route, plan_route
from torch_npu_ext.portable.tiles import row_terms

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, str mods, Tensor[] tensors, SymInt[] ints, "
    "float[] floats, Tensor[] block_lists, SymInt[] block_grid, float? scale, str route, "
    'str hints=""'
)


def _check_route_of_empty_call(args: Arguments) -> None:
    """Nothing runs, but a forced route must still exist for the device."""
    device = args.query.device
    on_npu = Route("fused", "there are no scores to compute") if device.type == "npu" else None
    plan_route(device, args.route, best_on_npu=on_npu)


def _forward_kernel(*arguments: Any) -> tuple[Tensor, ...]:
    args = Arguments(*arguments)
    call = meta.checked_call(args)
    if 0 in call.extents:
        _check_route_of_empty_call(args)
        out, lse, row_max, row_sum = meta.empty_results(call.query, call.value)
        return out.zero_(), lse.fill_(-torch.inf), row_max.fill_(-torch.inf), row_sum.zero_()
    if (device := call.query.device).type == "npu":
        return ascend.forward(call, args)
    route = plan_route(device, args.route)
    route.warn_if_unexpected()
    return tuple(KERNELS[route.name].forward(call))


def _backward_kernel(
    grad_out: Tensor,
    grad_lse: Tensor,
    out: Tensor,
    row_max: Tensor,
    row_sum: Tensor,
    differentiated: Sequence[int],
    *arguments: Any,
) -> meta.Gradients:
    args = Arguments(*arguments)
    call = meta.checked_call(args)
    meta.check_backward_arguments(
        args, (grad_out, out), (grad_lse, row_max, row_sum), differentiated
    )
    if 0 in call.extents:
        _check_route_of_empty_call(args)
        query, key, value, tensors = meta.empty_gradients(args, differentiated)
        return query.zero_(), key.zero_(), value.zero_(), [tensor.zero_() for tensor in tensors]
    upstream = (grad_out, grad_lse, out, row_max, row_sum)
    if (device := call.query.device).type == "npu":
        return ascend.backward(call, args, upstream, differentiated)
    terms = torch.stack(row_terms(*upstream), -1).contiguous()
    gradients: meta.Gradients = KERNELS[plan_route(device, args.route).name].backward(
        call, grad_out, terms, tuple(differentiated)
    )
    return gradients


flex_attention = define(
    f"flex_attention({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward_kernel,
    meta.fake_forward,
)
flex_attention_backward = define(
    "flex_attention_backward(Tensor grad_out, Tensor grad_lse, Tensor out, Tensor row_max, "
    f"Tensor row_sum, int[] differentiated, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor[])",
    _backward_kernel,
    meta.fake_backward,
)
register_autocast(flex_attention, cast_first=3)
register_autocast(flex_attention_backward, cast_first=0)
register_converter(flex_attention, ascend_converters.convert_forward)
register_converter(flex_attention_backward, ascend_converters.convert_backward)


def _refuse_forward_mode() -> NoReturn:
    raise NotImplementedError(
        "flex_attention: forward-mode derivatives (jvp, jacfwd, hessian) are not supported. "
        "Use reverse mode: backward, grad, vjp or jacrev."
    )


class _FlexAttention(_torch_private.KernelFunction):
    """Takes the differentiable tensors a second time, flat, for autograd to see."""

    @staticmethod
    def forward(ctx: Any, keyset: Any, args: Arguments, *inputs: Tensor) -> tuple[Tensor, ...]:
        args = args.for_training(learned=any(ctx.needs_input_grad[5:]))
        with _torch_private.outer_transforms_recording():
            out, lse, row_max, row_sum = _torch_private.below_autograd(
                flex_attention, keyset, *args
            )
        ctx.mark_non_differentiable(row_max, row_sum)
        ctx.save_for_backward(out, row_max, row_sum, *inputs, *args.block_lists)
        ctx.set_materialize_grads(False)
        ctx.constants = (args.mods, args.ints, args.floats, *args[8:])
        return out, lse, row_max, row_sum

    @staticmethod
    @_torch_private.never_compiled
    def backward(
        ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any
    ) -> tuple[Any, ...]:
        out, row_max, row_sum, query, key, value, *rest = ctx.saved_tensors
        mods, ints, floats, *settings = ctx.constants
        needed = ctx.needs_input_grad[5:]
        tensors, block_lists = rest[: len(needed)], rest[len(needed) :]
        differentiated = [slot for slot, is_needed in enumerate(needed) if is_needed]
        args = Arguments(query, key, value, mods, tensors, ints, floats, block_lists, *settings)
        *grad_inputs, grad_tensors = flex_attention_backward(
            torch.zeros_like(out) if grad_out is None else grad_out,
            torch.zeros_like(row_max) if grad_lse is None else grad_lse,
            *(out, row_max, row_sum, differentiated),
            *args.with_hints(no_lse_grad=grad_lse is None),
        )
        by_slot = dict(zip(differentiated, grad_tensors, strict=True))
        return None, None, *grad_inputs, *map(by_slot.get, range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_forward_mode()


class _FlexAttentionBackward(_torch_private.KernelFunction):
    """Refuses only when it is differentiated: torch.func.grad always builds this node."""

    @staticmethod
    def forward(ctx: Any, keyset: Any, args: tuple[Any, ...], *inputs: Tensor) -> tuple[Any, ...]:
        with _torch_private.outer_transforms_recording():
            *grads, grad_tensors = _torch_private.below_autograd(
                flex_attention_backward, keyset, *args
            )
        return *grads, *grad_tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError(
            "flex_attention: second derivatives are not supported. "
            "Detach the first gradient, or write this attention with matmul and softmax."
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_forward_mode()


@_torch_private.never_compiled
def _forward_with_autograd(keyset: Any, *arguments: Any) -> Any:
    args = Arguments(*arguments)
    inputs = args.differentiable
    if not _torch_private.may_be_differentiated(inputs):
        return _torch_private.below_autograd(flex_attention, keyset, *args)
    return _torch_private.apply_kernel_function(_FlexAttention, keyset, args, *inputs)


@_torch_private.never_compiled
def _backward_with_autograd(keyset: Any, *args: Any) -> Any:
    inputs = [leaf for leaf in _torch_private.tree_flatten(args)[0] if isinstance(leaf, Tensor)]
    if not _torch_private.may_be_differentiated(inputs):
        return _torch_private.below_autograd(flex_attention_backward, keyset, *args)
    grads = _torch_private.apply_kernel_function(_FlexAttentionBackward, keyset, args, *inputs)
    return *grads[:3], list(grads[3:])


# With torch.library.register_autograd, torch.func.grad would raise and jvp would give zeros.
LIBRARY.impl(flex_attention, _forward_with_autograd, "Autograd", with_keyset=True)
LIBRARY.impl(flex_attention_backward, _backward_with_autograd, "Autograd", with_keyset=True)
