"""Defines an attention op together with its backward: schemas, autograd, autocast and vmap."""

import itertools
from collections.abc import Callable, Sequence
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
from torch_npu_ext.compat.tracing import never_compiled
from torch_npu_ext.meta.attention.arguments import OpArguments, is_on_npu
from torch_npu_ext.meta.attention.flex_attention import (
    BackwardArguments,
    Gradients,
    Results,
    Upstream,
)
from torch_npu_ext.ops.library import (
    autocast_input,
    define,
    register_autocast_rule,
    register_autograd_kernel,
    register_vmap_by_loop,
)

Kernel = Callable[..., Any]


def as_promised(result: Tensor) -> Tensor:
    """The fake kernels promise contiguous results on the NPU, where routes may return views."""
    return result.contiguous() if is_on_npu(result) else result


def autocast_qkv(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Any, ...]:
    """A float64 query stays, and narrowing its keys would then lose precision for nothing."""
    if query.dtype is torch.float64:
        return query, key, value, *others
    return *map(autocast_input, (query, key, value)), *others


class Pair:
    """Each direction is a kernel and its fake. The caller adds forward's autocast rule."""

    def __init__(
        self,
        name: str,
        kind: type[OpArguments],
        forward: tuple[Kernel, Kernel],
        backward: tuple[Kernel, Kernel],
        check_is_trainable: Kernel = lambda args: None,
    ) -> None:
        self.name, self._kind, self._check_is_trainable = name, kind, check_is_trainable
        parameters = kind.schema_parameters()
        self.forward = define(
            f"{name}({parameters}) -> (Tensor, Tensor, Tensor, Tensor)", *forward, has_gradient=True
        )
        self.backward = define(
            f"{name}_backward(Tensor grad_out, Tensor grad_lse, Tensor out, Tensor row_max, "
            f"Tensor row_sum, int[] differentiated, {parameters}) "
            "-> (Tensor, Tensor, Tensor, Tensor[])",
            *backward,
            has_gradient=True,
        )
        register_autocast_rule(self.backward, lambda *unchanged: unchanged)
        register_vmap_by_loop(self.forward)
        register_vmap_by_loop(self.backward)
        # With torch.library.register_autograd, torch.func.grad would raise and jvp give zeros.
        register_autograd_kernel(self.forward, self._forward_with_autograd)
        register_autograd_kernel(self.backward, self._backward_with_autograd)

    def _forward_with_autograd(self, keyset: Any, *arguments: Any) -> Any:
        args = self._kind(*arguments)
        tensors = args.all_tensors()
        if not may_be_differentiated(tensors):
            return below_autograd(self.forward, keyset, *arguments)
        self._check_is_trainable(args)
        return apply_kernel_function(_Attention, self, keyset, args, *tensors)

    def _backward_with_autograd(self, keyset: Any, *args: Any) -> Any:
        upstream, _, forward_args = BackwardArguments.of(*args, kind=self._kind)
        inputs = [*upstream, *forward_args.all_tensors()]
        if not may_be_differentiated(inputs):
            return below_autograd(self.backward, keyset, *args)
        query, key, value, *tensors = apply_kernel_function(
            _AttentionGradients, self, keyset, args, *inputs
        )
        return query, key, value, tensors


def _refuse_forward_mode(pair: Pair) -> NoReturn:
    raise NotImplementedError(
        f"{pair.name}: forward-mode derivatives (jvp, jacfwd, hessian) are not supported. "
        "Use reverse mode: backward, grad, vjp or jacrev."
    )


class _Attention(KernelFunction):
    """Autograd does not look inside `args`, so its tensors are passed a second time, flat."""

    @staticmethod
    def forward(ctx: Any, pair: Pair, keyset: Any, args: Any, *tensors: Tensor) -> Any:
        needs = args.with_tensors(ctx.needs_input_grad[3:])
        learned, ctx.needs_qkv, ctx.pair = needs.tensors, needs.qkv, pair
        ctx.differentiated = [slot for slot, is_learned in enumerate(learned) if is_learned]
        args = args.for_training(learned=bool(ctx.differentiated))
        with outer_transforms_recording():
            results = Results(*below_autograd(pair.forward, keyset, *args))
        ctx.mark_non_differentiable(results.row_max, results.row_sum)
        ctx.save_for_backward(results.out, results.row_max, results.row_sum, *tensors)
        ctx.set_materialize_grads(False)
        # None would say that an optional tensor was not given.
        ctx.without_tensors = args.with_tensors(itertools.repeat(False))
        return tuple(results)

    @staticmethod
    @never_compiled
    def backward(
        ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any
    ) -> tuple[Any, ...]:
        out, row_max, row_sum, *tensors = ctx.saved_tensors
        args = ctx.without_tensors.with_tensors(tensors).with_hints(no_lse_grad=grad_lse is None)
        args = args.needing_gradients(*ctx.needs_qkv)
        upstream = Upstream(
            grad_out=torch.zeros_like(out) if grad_out is None else grad_out,
            grad_lse=torch.zeros_like(row_max) if grad_lse is None else grad_lse,
            out=out,
            row_max=row_max,
            row_sum=row_sum,
        )
        gradients = Gradients(*ctx.pair.backward(*upstream, ctx.differentiated, *args))
        by_slot = dict(zip(ctx.differentiated, gradients.tensors, strict=True))
        gradients = gradients._replace(tensors=[*map(by_slot.get, range(len(args.tensors)))])
        in_order = ctx.without_tensors._replace(**gradients._asdict()).all_tensors()
        needed = zip((None, None, None, *in_order), ctx.needs_input_grad, strict=True)
        return tuple(gradient if is_needed else None for gradient, is_needed in needed)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_forward_mode(ctx.pair)


class _AttentionGradients(KernelFunction):
    """Refuses only when it is differentiated, because torch.func.grad always builds this node."""

    @staticmethod
    def forward(ctx: Any, pair: Pair, keyset: Any, args: Sequence[Any], *inputs: Tensor) -> Any:
        ctx.pair = pair
        with outer_transforms_recording():
            *of_qkv, of_captures = below_autograd(pair.backward, keyset, *args)
        return *of_qkv, *of_captures

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"{ctx.pair.name}: second derivatives are not supported. "
            "Detach the first gradient, or write this attention with matmul and softmax."
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_forward_mode(ctx.pair)
