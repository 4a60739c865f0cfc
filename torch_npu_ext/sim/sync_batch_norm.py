"""The five steps of nn.SyncBatchNorm, for which torch has no CPU kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (input.dim() - 2))


def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(input), _other_dims(input), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """`mean` and `invstd` have a row for each rank. It updates the running statistics in place."""
    total = _wide(counts).sum()
    shares = (_wide(counts) / total)[:, None]
    whole_mean = (shares * mean).sum(0)
    variance = (shares * (invstd**-2 - eps + (mean - whole_mean) ** 2)).sum(0)
    unbiased = variance * total / (total - 1)
    for running, latest in ((running_mean, whole_mean), (running_var, unbiased)):
        if running is not None:
            running.copy_(_wide(running).lerp(latest, momentum))
    return whole_mean, (variance + eps).rsqrt()


def _normalize(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> Tensor:
    scale = _by_channel(invstd if weight is None else invstd * weight, input)
    shift = 0 if bias is None else _by_channel(bias, input)
    return ((input - _by_channel(mean, input)) * scale + shift).to(input.dtype)


def _gradient_sums(
    grad_out: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, **_: bool
) -> tuple[Tensor, ...]:
    dims, dtype = _other_dims(input), (mean if weight is None else weight).dtype
    sum_dy = _wide(grad_out).sum(dims)
    sum_dy_xmu = (grad_out * (input - _by_channel(mean, input))).sum(dims)
    return sum_dy, sum_dy_xmu, (sum_dy_xmu * invstd).to(dtype), sum_dy.to(dtype)


def _input_gradient(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    total, centred = count.sum(), input - _by_channel(mean, input)
    slope = _by_channel(sum_dy_xmu * invstd**2 / total, input)
    scale = _by_channel(invstd if weight is None else invstd * weight, input)
    return ((grad_out - _by_channel(sum_dy / total, input) - centred * slope) * scale).to(
        input.dtype
    )


KERNELS: dict[str, Callable[..., Any]] = {
    "aten::batch_norm_stats": _stats,
    "aten::batch_norm_gather_stats_with_counts": _gather_stats,
    "aten::batch_norm_elemt": _normalize,
    "aten::batch_norm_backward_reduce": _gradient_sums,
    "aten::batch_norm_backward_elemt": _input_gradient,
}
