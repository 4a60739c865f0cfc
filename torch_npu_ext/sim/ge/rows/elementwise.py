"""Arithmetic, comparison and selection, element by element. Operands broadcast."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_npu_ext.sim.casts import check_cast
from torch_npu_ext.sim.ge.dtypes import torch_dtype
from torch_npu_ext.sim.ge.rows.operands import require, scalar, widened
from torch_npu_ext.sim.ge.table import row

_PAIR = ("x1", "x2")


def _divide(x1: Tensor, x2: Tensor) -> Tensor:
    is_integer = not (x1.is_floating_point() or x1.is_complex())
    return torch.div(x1, x2, rounding_mode="trunc" if is_integer else None)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": torch.abs,
    "Neg": torch.neg,
    "Sign": torch.sgn,
    "Square": torch.square,
    "Sqrt": torch.sqrt,
    "Rsqrt": torch.rsqrt,
    "Reciprocal": torch.reciprocal,
    "Expm1": torch.expm1,
    "Log1p": torch.log1p,
    "Sin": torch.sin,
    "Cos": torch.cos,
    "Tan": torch.tan,
    "Asin": torch.asin,
    "Acos": torch.acos,
    "Atan": torch.atan,
    "Sinh": torch.sinh,
    "Cosh": torch.cosh,
    "Tanh": torch.tanh,
    "Asinh": torch.asinh,
    "Acosh": torch.acosh,
    "Atanh": torch.atanh,
    "Erf": torch.erf,
    "Erfc": torch.erfc,
    "Sigmoid": torch.sigmoid,
    "Floor": torch.floor,
    "Ceil": torch.ceil,
    "Round": torch.round,
    "Rint": torch.round,
    "Invert": torch.bitwise_not,
}
_PREDICATES: dict[str, Callable[[Tensor], Tensor]] = {
    "IsNan": torch.isnan,
    "IsInf": torch.isinf,
    "IsFinite": torch.isfinite,
    "LogicalNot": torch.logical_not,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": _divide,
    "RealDiv": _divide,
    "FloorDiv": torch.floor_divide,
    "TruncateDiv": lambda x1, x2: torch.div(x1, x2, rounding_mode="trunc"),
    "FloorMod": torch.remainder,
    "Mod": torch.fmod,
    "TruncateMod": torch.fmod,
    "Pow": torch.pow,
    "Atan2": torch.atan2,
    "Minimum": torch.minimum,
    "Maximum": torch.maximum,
    "Equal": torch.eq,
    "NotEqual": torch.ne,
    "Less": torch.lt,
    "LessEqual": torch.le,
    "Greater": torch.gt,
    "GreaterEqual": torch.ge,
    "LogicalAnd": torch.logical_and,
    "LogicalOr": torch.logical_or,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
}


def _register_tables() -> None:
    def unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
        return lambda x: function(x).to(x.dtype)  # integers stay integers, unlike in torch

    def predicate(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
        return lambda x: function(x)

    def binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
        return lambda x1, x2: function(x1, x2)

    for op_type, of_one in _UNARY.items():
        row(op_type)(unary(of_one))
    for op_type, of_one in _PREDICATES.items():
        row(op_type)(predicate(of_one))
    for op_type, of_two in _BINARY.items():
        row(op_type, same_dtype=_PAIR)(binary(of_two))


_register_tables()
row("Trunc")(lambda input_x: torch.trunc(input_x))
row("LeftShift", same_dtype=("x", "y"))(lambda x, y: x << y)
row("RightShift", same_dtype=("x", "y"))(lambda x, y: x >> y)
row("Muls")(lambda x, *, value: (x * value).to(x.dtype))
row("Adds")(lambda x, *, value: (x + value).to(x.dtype))
row("NanToNum")(lambda x, *, nan, posinf, neginf: x.nan_to_num(nan, posinf, neginf))


@row("Cast")
def cast(x: Tensor, *, dst_type: int) -> Tensor:
    check_cast(x.dtype, torch_dtype(dst_type))
    return x.to(torch_dtype(dst_type))


def _natural_log(base: float) -> float:
    require(base == -1 or base > 0, f"base must be positive, or -1 for e, not {base}.")
    return 1.0 if base == -1 else math.log(base)


@row("Exp")
def exp(x: Tensor, *, base: float, scale: float, shift: float) -> Tensor:
    return torch.exp((widened(x) * scale + shift) * _natural_log(base)).to(x.dtype)


@row("Log")
def log(x: Tensor, *, base: float, scale: float, shift: float) -> Tensor:
    result = torch.log(widened(x) * scale + shift) / _natural_log(base)
    return result.to(x.dtype) if x.is_floating_point() else result


@row("AxpyV2", same_dtype=(*_PAIR, "alpha"))
def add_scaled(x1: Tensor, x2: Tensor, alpha: Tensor) -> Tensor:
    return (widened(x1) + widened(x2) * widened(alpha)).to(x1.dtype)


@row("Sxpy", same_dtype=(*_PAIR, "alpha"))
def subtract_scaled(x1: Tensor, x2: Tensor, alpha: Tensor | None) -> Tensor:
    return x1 - x2 if alpha is None else (widened(x1) - widened(x2) * widened(alpha)).to(x1.dtype)


@row("SelectV2", same_dtype=("then", "else"))
def select(condition: Tensor, then: Tensor, else_: Tensor) -> Tensor:
    return torch.where(condition, then, else_)


@row("MaskedFill", same_dtype=("x", "value"))
def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return torch.where(mask, scalar(value), x)


@row("ClipByValue", "ClipByValueV2", same_dtype=("x", "clip_value_min", "clip_value_max"))
def clip(x: Tensor, clip_value_min: Tensor, clip_value_max: Tensor) -> Tensor:
    return torch.clamp(x, clip_value_min, clip_value_max)
