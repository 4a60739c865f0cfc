"""The closed set of scalar operations. Every renderer has one row for each of them."""

from typing import NamedTuple

import torch

DTYPES = {
    "bool": torch.bool,
    "int32": torch.int32,
    "int64": torch.int64,
    "float32": torch.float32,
    "float64": torch.float64,
}

# What a captured tensor may hold, and the type that its elements have inside a graph.
ELEMENT_TYPES = {
    "bool": "bool",
    "uint8": "int32",
    "int8": "int32",
    "int16": "int32",
    "int32": "int32",
    "int64": "int64",
    "float16": "float32",
    "bfloat16": "float32",
    "float32": "float32",
    "float64": "float64",
}
DTYPE_NAMES: dict[torch.dtype, str] = {getattr(torch, name): name for name in ELEMENT_TYPES}

INTEGERS = frozenset({"int32", "int64"})
FLOATS = frozenset({"float32", "float64"})
NUMBERS = INTEGERS | FLOATS

INDICES = ("batch", "head", "q_idx", "kv_idx")
COMPARISONS = ("lt", "le", "eq", "ne")
DIVISIONS = ("floor_div", "trunc_div", "remainder", "fmod")
FLOAT_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "sigmoid", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
ROUNDINGS = ("floor", "ceil", "trunc", "round")


class Signature(NamedTuple):
    """All operands share one of `dtypes`. So does the result, unless it is a comparison."""

    arity: int
    dtypes: frozenset[str]


POINTWISE: dict[str, Signature] = {
    **dict.fromkeys(("neg", "abs"), Signature(1, NUMBERS)),
    **dict.fromkeys(("add", "sub", "mul", "pow", "minimum", "maximum"), Signature(2, NUMBERS)),
    **dict.fromkeys(DIVISIONS, Signature(2, NUMBERS)),
    **dict.fromkeys(COMPARISONS, Signature(2, NUMBERS)),
    **dict.fromkeys(("shift_left", "shift_right"), Signature(2, INTEGERS)),
    **dict.fromkeys(("and", "or", "xor"), Signature(2, INTEGERS | {"bool"})),
    "not": Signature(1, INTEGERS | {"bool"}),
    **dict.fromkeys(("div", "atan2"), Signature(2, FLOATS)),
    **dict.fromkeys((*FLOAT_FUNCTIONS, *ROUNDINGS, "detach"), Signature(1, FLOATS)),
    **dict.fromkeys(("round_bfloat16", "round_float16"), Signature(1, frozenset({"float32"}))),
}
