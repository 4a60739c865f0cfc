"""Layer and batch normalization. Statistics are float32, and batches are NCHW."""

import torch
from torch import Tensor

from torch_npu_ext.sim.ge.rows.operands import integers, require, widened
from torch_npu_ext.sim.ge.table import row


@row("LayerNormV4")
def layer_norm(
    x: Tensor,
    normalized_shape: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    *,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    weight, bias = (None if tensor is None else widened(tensor) for tensor in (gamma, beta))
    shape = integers(normalized_shape)
    y, mean, rstd = torch.native_layer_norm(widened(x), shape, weight, bias, epsilon)
    return y.to(x.dtype), mean, rstd


@row("LayerNormGradV3", same_dtype=("dy", "x"))
def layer_norm_backward(
    dy: Tensor, x: Tensor, rstd: Tensor, mean: Tensor, gamma: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    weight = widened(gamma)
    dx, dgamma, dbeta = torch.ops.aten.native_layer_norm_backward(
        widened(dy),
        widened(x),
        gamma.shape,
        widened(mean),
        widened(rstd),
        weight,
        weight,
        [True] * 3,
    )
    return dx.to(x.dtype), dgamma.to(gamma.dtype), dbeta.to(gamma.dtype)


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    require(
        x.dim() in (4, 5) and vector.shape == x.shape[1:2],
        f"expected one value for each channel of {list(x.shape)}, not {list(vector.shape)}.",
    )
    return widened(vector).view(-1, *[1] * (x.dim() - 2))


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _gain(scale: Tensor, variance: Tensor, epsilon: float, x: Tensor) -> Tensor:
    return _by_channel(scale, x) * torch.rsqrt(_by_channel(variance, x) + epsilon)


def _standardized(x: Tensor, mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    return (x - _by_channel(mean, x)) * torch.rsqrt(_by_channel(variance, x) + epsilon)


@row("BNInfer")
def batch_norm_inference(
    x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float
) -> Tensor:
    y = _standardized(x, mean, variance, epsilon) * _by_channel(scale, x) + _by_channel(offset, x)
    return y.to(x.dtype)


@row("BatchNormV3")
def batch_norm_training(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    epsilon: float,
    momentum: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Updates the running statistics in place.

    The last output is named save_rstd, but holds the variance: torchair's converters call it
    batch_variance, and feed it to the gradient ops as such.
    """
    variance, mean = torch.var_mean(widened(x), _other_dims(x), correction=0)
    y = batch_norm_inference(x, weight, bias, mean, variance, epsilon=epsilon)
    unbiased = widened(x).var(_other_dims(x))
    running_mean.copy_(torch.lerp(widened(running_mean), mean, momentum))
    running_var.copy_(torch.lerp(widened(running_var), unbiased, momentum))
    return y, running_mean, running_var, mean, variance


@row("BNTrainingUpdateGrad", same_dtype=("grads", "x"))
def batch_norm_parameter_gradients(
    grads: Tensor, x: Tensor, batch_mean: Tensor, batch_variance: Tensor, *, epsilon: float
) -> tuple[Tensor, Tensor]:
    standardized = _standardized(x, batch_mean, batch_variance, epsilon)
    return (grads * standardized).sum(_other_dims(x)), widened(grads).sum(_other_dims(x))


@row("BNTrainingReduceGrad", same_dtype=("grads", "x"))
def batch_norm_training_backward(
    grads: Tensor,
    x: Tensor,
    diff_scale: Tensor,
    diff_offset: Tensor,
    scale: Tensor,
    batch_mean: Tensor,
    batch_variance: Tensor,
    *,
    epsilon: float,
) -> Tensor:
    standardized = _standardized(x, batch_mean, batch_variance, epsilon)
    through_statistics = standardized * _by_channel(diff_scale, x) + _by_channel(diff_offset, x)
    centred = grads - through_statistics / (x.numel() // x.shape[1])
    return (centred * _gain(scale, batch_variance, epsilon, x)).to(x.dtype)


@row("BNInferGrad")
def batch_norm_inference_backward(
    grads: Tensor, scale: Tensor, batch_variance: Tensor, *, epsilon: float
) -> Tensor:
    return (grads * _gain(scale, batch_variance, epsilon, grads)).to(grads.dtype)
