"""GE's element types, and the families of them that its op definitions name."""

import torch

# GE's name for each type, its number in attributes, and torch's type.
_TYPES = (
    ("DT_FLOAT", 0, torch.float32),
    ("DT_FLOAT16", 1, torch.float16),
    ("DT_INT8", 2, torch.int8),
    ("DT_INT32", 3, torch.int32),
    ("DT_UINT8", 4, torch.uint8),
    ("DT_INT16", 6, torch.int16),
    ("DT_UINT16", 7, torch.uint16),
    ("DT_UINT32", 8, torch.uint32),
    ("DT_INT64", 9, torch.int64),
    ("DT_UINT64", 10, torch.uint64),
    ("DT_DOUBLE", 11, torch.float64),
    ("DT_BOOL", 12, torch.bool),
    ("DT_COMPLEX64", 16, torch.complex64),
    ("DT_COMPLEX128", 17, torch.complex128),
    ("DT_BF16", 27, torch.bfloat16),
    ("DT_FLOAT8_E5M2", 35, torch.float8_e5m2),
    ("DT_FLOAT8_E4M3FN", 36, torch.float8_e4m3fn),
)
UNDEFINED = 28
CODES = {name: code for name, code, _ in _TYPES} | {"DT_UNDEFINED": UNDEFINED}
BY_NAME = {name: dtype for name, _, dtype in _TYPES} | {
    "DT_FLOAT32": torch.float32,
    "DT_BFLOAT16": torch.bfloat16,
}
_BY_CODE = {code: dtype for _, code, dtype in _TYPES}

_INTEGERS = frozenset(
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)
_IEEE_FLOATS = frozenset({torch.float16, torch.float32, torch.float64})
_COMPLEX = frozenset({torch.complex64, torch.complex128})
_REALS = _INTEGERS | _IEEE_FLOATS | {torch.bfloat16}

# The members are listed in a CANN header that the wheel lacks. Only ALL is taken to include bool.
FAMILIES: dict[str, frozenset[torch.dtype]] = {
    "ALL": _REALS | _COMPLEX | {torch.bool},
    "BasicType": _REALS | _COMPLEX,
    "NumberType": _REALS | _COMPLEX,
    "RealNumberType": _REALS,
    "IntegerDataType": _INTEGERS,
    "IndexNumberType": frozenset({torch.int32, torch.int64}),
    "FloatingDataType": _IEEE_FLOATS,
    "UnaryDataType": _IEEE_FLOATS | _COMPLEX | {torch.bfloat16},
}


def torch_dtype(code_or_name: int | str) -> torch.dtype:
    if isinstance(code_or_name, str):
        dtype = BY_NAME.get(code_or_name)
    else:
        dtype = _BY_CODE.get(code_or_name)
    if dtype is None:
        raise NotImplementedError(f"The GE data type {code_or_name} is not simulated.")
    return dtype
