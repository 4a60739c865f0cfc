"""Matrix products. Like the cube unit, they sum in float32."""

from torch import Tensor

from torch_npu_ext.sim.ge.rows.operands import require, widened
from torch_npu_ext.sim.ge.table import row


def _product(x1: Tensor, x2: Tensor, bias: Tensor | None, flip_x1: bool, flip_x2: bool) -> Tensor:
    if x1.dtype.itemsize == 1:
        raise NotImplementedError("a quantized product is not simulated.")
    require(min(x1.dim(), x2.dim()) >= 2, "x1 and x2 need two dimensions or more.")
    result = widened(x1.mT if flip_x1 else x1) @ widened(x2.mT if flip_x2 else x2)
    if bias is not None:
        columns = result.shape[-1]
        require(bias.shape in ((columns,), (1, columns)), f"bias must be one row of {columns}.")
        result += bias.flatten()
    return result.to(x1.dtype)


@row("MatMul", "MatMulV2", same_dtype=("x1", "x2"))
def matmul(
    x1: Tensor, x2: Tensor, bias: Tensor | None, *, transpose_x1: bool, transpose_x2: bool
) -> Tensor:
    require(x1.dim() == x2.dim() == 2, "x1 and x2 must be matrices.")
    return _product(x1, x2, bias, transpose_x1, transpose_x2)


@row("BatchMatMul", "BatchMatMulV2", same_dtype=("x1", "x2"))
def batch_matmul(
    x1: Tensor, x2: Tensor, bias: Tensor | None = None, *, adj_x1: bool, adj_x2: bool
) -> Tensor:
    return _product(x1, x2, bias, adj_x1, adj_x2)
