"""Ops that no CPU kernel can play, mostly from torch_npu's casts and autograd formulas."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.sim import sync_batch_norm
from torch_npu_ext.sim.casts import check_cast

_aten = torch.ops.aten


def _pull_back(grad: Tensor, function: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    """The gradient that torch's CPU formula gives, laid out as torch_npu's metas say."""
    # These shadow the hooks of a checkpoint. torch.func allows no hooks, so it has none to shadow.
    unhooked: Any = contextlib.nullcontext()
    if torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with (
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        torch.enable_grad(),
        unhooked,
    ):
        leaf = point.detach().requires_grad_()
        return torch.autograd.grad(function(leaf), leaf, grad)[0].contiguous()


def _gradient_of(op: Any, argument: int = 0) -> Callable[..., Tensor]:
    """A kernel for a backward op that takes the gradient, then the arguments of `op`."""

    def kernel(**arguments: Any) -> Tensor:
        grad, *values = arguments.values()
        names = [parameter.name for parameter in op._schema.arguments]
        given = dict(zip(names, values, strict=False))
        name = names[argument]
        return _pull_back(grad, lambda leaf: op(**{**given, name: leaf}), given[name])

    return kernel


def _matmul_backward(
    grad: Tensor, self: Tensor, other: Tensor, mask: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    return (
        _pull_back(grad, lambda leaf: leaf @ other, self) if mask[0] else None,
        _pull_back(grad, lambda leaf: self @ leaf, other) if mask[1] else None,
    )


def _gather_backward(
    grad: Tensor, self_size: Sequence[int], dim: int, index: Tensor, sparse_grad: bool
) -> Tensor:
    if sparse_grad:
        raise NotImplementedError("The simulated Ascend does not simulate gather's sparse_grad.")
    return grad.new_zeros(self_size).scatter_add_(dim, index, grad)


def _cast(dtype: torch.dtype, **tensor: Tensor) -> Tensor:
    (source,) = tensor.values()
    check_cast(source.dtype, dtype)
    return source.to(dtype, copy=True)


def _cast_into(input: Tensor, src: Tensor) -> Tensor:
    check_cast(src.dtype, input.dtype)
    return input.copy_(src)


def _histc(self: Tensor, bins: int, min: float, max: float) -> Tensor:
    """The device also counts integers, which mixture-of-experts models rely on."""
    return torch.histc(self if self.is_floating_point() else self.double(), bins, min, max).to(self)


KERNELS: dict[str, Callable[..., Any]] = {
    **sync_batch_norm.KERNELS,
    "aten::histc": _histc,
    "aten::matmul_backward": _matmul_backward,
    "npu::_npu_dtype_cast": _cast,
    "npu::_npu_dtype_cast_backward": _cast,
    "npu::npu_dtype_cast_": _cast_into,
    "npu::npu_gather_backward": _gather_backward,
    "npu::kl_div_backward": _gradient_of(_aten.kl_div.default),
    "npu::kl_div_target_backward": _gradient_of(_aten.kl_div.default, argument=1),
    "npu::l1_loss_backward": _gradient_of(_aten.l1_loss.default),
    "npu::npu_binary_cross_entropy_with_logits_backward": _gradient_of(
        _aten.binary_cross_entropy_with_logits.default
    ),
    "npu::npu_renorm_backward": _gradient_of(_aten.renorm.default),
    "npu::repeat_interleave_backward_int": _gradient_of(_aten.repeat_interleave.self_int),
    "npu::repeat_interleave_backward_tensor": _gradient_of(_aten.repeat_interleave.self_Tensor),
}
