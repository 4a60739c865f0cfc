"""Loss functions and their gradients."""

import torch
from torch import Tensor

from torch_npu_ext.sim.ge.rows.indexing import checked_indices
from torch_npu_ext.sim.ge.rows.operands import require_simulated
from torch_npu_ext.sim.ge.table import row

aten = torch.ops.aten
_REDUCTIONS = ("none", "mean", "sum")  # in the order of torch's codes


def _code(reduction: str) -> int:
    require_simulated("reduction", reduction, *_REDUCTIONS)
    return _REDUCTIONS.index(reduction)


def _classes(x: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    checked_indices(target[target != ignore_index], x.shape[-1])
    return target.long()


@row("NLLLoss", same_dtype=("x", "weight"))
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, *, reduction: str, ignore_index: int
) -> tuple[Tensor, Tensor]:
    classes = _classes(x, target, ignore_index)
    return aten.nll_loss_forward(x, classes, weight, _code(reduction), ignore_index)


@row("NLLLossGrad", same_dtype=("x", "y_grad", "weight", "total_weight"))
def nll_loss_backward(
    x: Tensor,
    y_grad: Tensor,
    target: Tensor,
    weight: Tensor,
    total_weight: Tensor,
    *,
    reduction: str,
    ignore_index: int,
) -> Tensor:
    classes = _classes(x, target, ignore_index)
    return aten.nll_loss_backward(
        y_grad, x, classes, weight, _code(reduction), ignore_index, total_weight
    )


@row("MseLoss", same_dtype=("predict", "label"))
def mse_loss(predict: Tensor, label: Tensor, *, reduction: str) -> Tensor:
    return aten.mse_loss(predict, label, _code(reduction))


@row("MseLossGrad", same_dtype=("predict", "label", "dout"))
def mse_loss_backward(predict: Tensor, label: Tensor, dout: Tensor, *, reduction: str) -> Tensor:
    return aten.mse_loss_backward(dout, predict, label, _code(reduction))
