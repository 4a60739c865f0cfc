"""Two-dimensional convolution and pooling, on NCHW tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from torch_npu_ext.sim.ge.rows.indexing import checked_indices
from torch_npu_ext.sim.ge.rows.operands import integers, require, require_simulated, widened
from torch_npu_ext.sim.ge.table import row

aten = torch.ops.aten


def _geometry(
    strides: list[int], pads: list[int], dilations: list[int], groups: int, data_format: str
) -> dict[str, Any]:
    """Translates GE's attributes to torch's arguments. `pads` is top, bottom, left, right."""
    require_simulated("data_format", data_format, "NCHW")
    require(
        len(strides) == len(pads) == len(dilations) == 4 and strides[:2] == dilations[:2] == [1, 1],
        "strides, pads and dilations need four values, and the N and C steps must be 1.",
    )
    if pads[::2] != pads[1::2]:
        raise NotImplementedError(f"the uneven pads {pads} are not simulated.")
    return {
        "stride": strides[2:],
        "padding": pads[::2],
        "dilation": dilations[2:],
        "groups": groups,
    }


@row("Conv2D", same_dtype=("x", "filter"))
def convolution(
    x: Tensor,
    filter: Tensor,
    bias: Tensor | None,
    *,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    groups: int,
    data_format: str,
) -> Tensor:
    if not x.is_floating_point():
        raise NotImplementedError("a quantized convolution is not simulated.")
    require(x.dim() == 4, f"x must have four dimensions, not {x.dim()}.")
    geometry = _geometry(strides, pads, dilations, groups, data_format)
    wide_bias = None if bias is None else widened(bias)
    return F.conv2d(widened(x), widened(filter), wide_bias, **geometry).to(x.dtype)


@row("Conv2DBackpropInput", same_dtype=("filter", "out_backprop"))
def convolution_input_gradient(
    input_size: Tensor,
    filter: Tensor,
    out_backprop: Tensor,
    *,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    groups: int,
    data_format: str,
) -> Tensor:
    geometry = _geometry(strides, pads, dilations, groups, data_format)
    gradient = conv2d_input(
        integers(input_size), widened(filter), widened(out_backprop), **geometry
    )
    return gradient.to(filter.dtype)


@row("Conv2DBackpropFilter", same_dtype=("x", "out_backprop"))
def convolution_filter_gradient(
    x: Tensor,
    filter_size: Tensor,
    out_backprop: Tensor,
    *,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    groups: int,
    data_format: str,
) -> Tensor:
    """The result stays in float32, and torchair casts it."""
    geometry = _geometry(strides, pads, dilations, groups, data_format)
    return conv2d_weight(widened(x), integers(filter_size), widened(out_backprop), **geometry)


def _windows(*attributes: list[int]) -> list[list[int]]:
    """Pooling attributes are [1, height, width, 1], whatever the layout."""
    for values in attributes:
        require(len(values) == 4 and values[::3] == [1, 1], f"{values} must be [1, h, w, 1].")
    return [values[1:3] for values in attributes]


@row("MaxPoolWithArgmaxV1")
def max_pool(
    x: Tensor,
    *,
    ksize: list[int],
    strides: list[int],
    pads: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> tuple[Tensor, Tensor]:
    """On the device the second output is a private mask, good only for the gradient op."""
    windows = _windows(ksize, strides, pads, dilation)
    y, indices = aten.max_pool2d_with_indices(x, *windows, ceil_mode)
    return y, indices.int()


@row("MaxPoolGradWithArgmaxV1", same_dtype=("x", "grad"))
def max_pool_backward(
    x: Tensor,
    grad: Tensor,
    argmax: Tensor,
    *,
    ksize: list[int],
    strides: list[int],
    pads: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Tensor:
    windows = _windows(ksize, strides, pads, dilation)
    indices = checked_indices(argmax, x.shape[-2] * x.shape[-1])
    return aten.max_pool2d_with_indices_backward(grad, x, *windows, ceil_mode, indices)


@row("AdaptiveAvgPool2d")
def adaptive_average_pool(x: Tensor, *, output_size: list[int]) -> Tensor:
    return aten._adaptive_avg_pool2d(x, output_size)


@row("AdaptiveAvgPool2dGrad")
def adaptive_average_pool_backward(input_grad: Tensor, *, orig_input_shape: list[int]) -> Tensor:
    return aten._adaptive_avg_pool2d_backward(input_grad, input_grad.new_empty(orig_input_shape))
