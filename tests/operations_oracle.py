"""torch's own function for each operation of the closed set."""

import functools

import torch

from torch_npu_ext.mods import operations

UNARY = {
    **{name: getattr(torch, name) for name in (*operations.FLOAT_FUNCTIONS, *operations.ROUNDINGS)},
    "neg": torch.neg,
    "abs": torch.abs,
    "round_bfloat16": lambda x: x.float().bfloat16().to(x.dtype),
    "round_float16": lambda x: x.float().half().to(x.dtype),
}
ON_NUMBERS = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "minimum", "maximum")},
    **{name: getattr(torch, name) for name in ("remainder", "fmod", *operations.COMPARISONS)},
    "floor_div": torch.floor_divide,
    "trunc_div": functools.partial(torch.div, rounding_mode="trunc"),
}
ON_FLOATS = {
    **{name: lambda x, y, function=function: function(x) for name, function in UNARY.items()},
    **ON_NUMBERS,
    **{name: getattr(torch, name) for name in ("div", "pow", "atan2")},
    "detach": lambda x, y: x.detach() * y,
}
ON_INTEGERS = {
    **ON_NUMBERS,
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "not": lambda x, y: ~x,
    "neg": lambda x, y: -x,
    "abs": lambda x, y: x.abs(),
    "pow": lambda x, y: (x % 5 - 2) ** (y % 9 - 2),
    "shift_left": lambda x, y: x << (y % 8),
    "shift_right": lambda x, y: x >> y,
}
