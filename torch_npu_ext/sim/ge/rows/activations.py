"""Activation functions, softmax and their gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu_ext.sim.ge.rows.operands import widened
from torch_npu_ext.sim.ge.table import row

aten = torch.ops.aten

row("Relu")(lambda x: x.relu())
row("LeakyRelu")(lambda x, *, negative_slope: F.leaky_relu(x, negative_slope))
row("Swish")(lambda x, *, scale: (x * torch.sigmoid(widened(x) * scale)).to(x.dtype))
row("SigmoidGrad", same_dtype=("y", "dy"))(lambda y, dy: aten.sigmoid_backward(dy, y))
row("TanhGrad", same_dtype=("y", "dy"))(lambda y, dy: aten.tanh_backward(dy, y))
# Gelu has only the tanh form. torch_npu's own decomposition of gelu copies that on purpose.
row("Gelu")(lambda x: F.gelu(x, approximate="tanh"))
row("GeluV2")(lambda x, *, approximate: F.gelu(x, approximate=approximate))


@row("GeluGrad", same_dtype=("dy", "x", "y"))
def gelu_backward(dy: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The device does not read `y` either: torchair feeds it the gradient."""
    return aten.gelu_backward(dy, x, approximate="tanh")


@row("GeluGradV2", same_dtype=("dy", "x"))
def either_gelu_backward(dy: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    return aten.gelu_backward(dy, x, approximate=approximate)


@row("ReluGrad", same_dtype=("gradients", "features"))
def relu_backward(gradients: Tensor, features: Tensor) -> Tensor:
    return torch.where(features > 0, gradients, 0)


@row("LeakyReluGrad", same_dtype=("gradients", "features"))
def leaky_relu_backward(gradients: Tensor, features: Tensor, *, negative_slope: float) -> Tensor:
    return torch.where(features > 0, gradients, gradients * negative_slope)


def _only_axis(axes: list[int]) -> int:
    if len(axes) != 1:
        raise NotImplementedError(f"a softmax over the axes {axes} is not simulated.")
    return axes[0]


@row("SoftmaxV2")
def softmax(x: Tensor, *, axes: list[int], half_to_float: bool) -> Tensor:
    return x.softmax(_only_axis(axes), torch.float32 if half_to_float else None)


@row("LogSoftmaxV2")
def log_softmax(logits: Tensor, *, axes: list[int]) -> Tensor:
    return logits.log_softmax(_only_axis(axes))


@row("SoftmaxGrad", same_dtype=("softmax", "grad_softmax"))
def softmax_backward(softmax: Tensor, grad_softmax: Tensor, *, axes: list[int]) -> Tensor:
    return aten._softmax_backward_data(grad_softmax, softmax, _only_axis(axes), softmax.dtype)


@row("LogSoftmaxGrad", same_dtype=("grad", "x"))
def log_softmax_backward(grad: Tensor, x: Tensor, *, axis: list[int]) -> Tensor:
    """`x` is the result of the forward op."""
    return aten._log_softmax_backward_data(grad, x, _only_axis(axis), x.dtype)
