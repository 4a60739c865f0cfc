"""Decompositions that get round faults in the converters of torchair 2.13."""

from collections.abc import Sequence

import torch
from torch import Tensor


def matmul_backward(
    grad: Tensor, left: Tensor, right: Tensor, mask: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """torchair's converter does not sum over the batch, and its own fix is no longer applied."""
    return (
        (grad @ right.mT).sum_to_size(left.shape) if mask[0] else None,
        (left.mT @ grad).sum_to_size(right.shape) if mask[1] else None,
    )


def select_backward(grad: Tensor, sizes: Sequence[int], dim: int, index: int) -> Tensor:
    """torchair's converter scatters into memory that it never clears."""
    return torch.select_scatter(grad.new_zeros(sizes), grad, dim, index)


def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    """torchair's converter only raises."""
    gate = x.float().sigmoid()
    return (grad * gate * (1 + x * (1 - gate))).to(grad.dtype)


def training_batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """torchair's converter swaps two pairs of results. Its backward expects the variance third."""
    mean = x.float().mean((0, 2, 3))
    centred = x - mean[:, None, None]
    variance = (centred * centred).mean((0, 2, 3))
    y = centred * (weight * (variance + eps).rsqrt())[:, None, None] + bias[:, None, None]
    count = x.numel() // x.shape[1]
    return (
        y.to(x.dtype),
        mean,
        variance,
        running_mean + momentum * (mean - running_mean),
        running_var + momentum * (variance * count / (count - 1) - running_var),
    )
