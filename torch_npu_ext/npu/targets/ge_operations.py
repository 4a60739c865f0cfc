"""The mods' closed set of operations, as GE nodes."""

import functools
import math
import operator
from collections.abc import Callable

import torch

from torch_npu_ext.npu.targets.ge_array import GeArray, constant, pointwise

_DIRECT = {
    **{name: name.title() for name in ("neg", "abs", "add", "sub", "mul", "minimum", "maximum")},
    **{name: name.title() for name in ("exp", "expm1", "log", "sqrt", "sigmoid", "erf", "erfc")},
    **{name: name.title() for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    **{name: name.title() for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    **{"floor": "Floor", "ceil": "Ceil", "round": "Round", "log1p": "Log1p", "div": "RealDiv"},
    **{"floor_div": "FloorDiv", "remainder": "FloorMod", "fmod": "Mod"},
}


def _bitwise(name: str, on_bools: Callable[..., GeArray]) -> Callable[..., GeArray]:
    return lambda *args: on_bools(*args) if args[0].dtype is torch.bool else pointwise(name, *args)


def _trunc(x: GeArray) -> GeArray:
    return pointwise("Ceil", x).where(x < 0, pointwise("Floor", x))  # Trunc has no float64


def _trunc_div(x: GeArray, y: GeArray) -> GeArray:
    if x.dtype.is_floating_point:
        return _trunc(x / y)
    # Dividing the most negative integer by -1 may trap.
    flips = y == -1
    return (0 - x).where(flips, pointwise("TruncateDiv", x, y.masked_fill(flips, 1)))


def _pow(x: GeArray, y: GeArray) -> GeArray:
    if x.dtype.is_floating_point:
        return pointwise("Pow", x, y)
    # GE does not define a negative power of an integer. torch gives 0 unless the base is 1 or -1.
    exponent = pointwise("FloorMod", y, 2).where(y < 0, y)
    return pointwise("Pow", x, exponent).masked_fill((y < 0) & (x != 1) & (x != -1), 0)


def _shift(name: str, x: GeArray, y: GeArray) -> GeArray:
    """A count out of range shifts every bit out, as in torch. GE leaves that undefined."""
    last = torch.iinfo(x.dtype).bits - 1
    is_out = (y < 0) | (y > last)
    shifted = pointwise(name, x, y.masked_fill(is_out, last))
    return shifted.masked_fill(is_out, 0) if name == "LeftShift" else shifted


OPERATIONS: dict[str, Callable[..., GeArray]] = {
    **{name: functools.partial(pointwise, node) for name, node in _DIRECT.items()},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "and": operator.and_,
    "or": _bitwise("BitwiseOr", operator.or_),
    "xor": _bitwise("BitwiseXor", lambda x, y: ~(x == y)),
    "not": _bitwise("Invert", operator.invert),
    "shift_left": functools.partial(_shift, "LeftShift"),
    "shift_right": functools.partial(_shift, "RightShift"),
    "pow": _pow,
    "trunc": _trunc,
    "trunc_div": _trunc_div,
    "exp2": lambda x: pointwise("Pow", constant(2, x.dtype), x),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "round_bfloat16": lambda x: x.to(torch.bfloat16).to(x.dtype),
    "round_float16": lambda x: x.to(torch.float16).to(x.dtype),
    "detach": lambda x: x,
    "where": lambda condition, x, y: x.where(condition, y),
}
