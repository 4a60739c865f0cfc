"""What torch's functions, methods and operators mean on a stand-in, in closed-set operations.

Parameters carry torch's names, since mods may pass them by keyword.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_npu_ext.mods import rows
from torch_npu_ext.mods.operations import (
    COMPARISONS,
    FLOAT_FUNCTIONS,
    INDICES,
    POINTWISE,
    ROUNDINGS,
)
from torch_npu_ext.mods.recording import (
    GRAPH_TYPES,
    MEANING_OF_FUNCTION,
    MEANING_OF_NAME,
    NotAScalar,
    OutsideClosedSet,
    Recording,
    Row,
    Slice,
    StandIn,
    Traced,
    promoted_dtype,
)

Meaning = Callable[..., Any]

_NAMESPACES = (torch, torch.Tensor, torch.special, torch.nn.functional)
_SHORT_INTEGERS = (torch.uint8, torch.int8, torch.int16)
_ROUNDING_TO = {torch.bfloat16: "round_bfloat16", torch.float16: "round_float16"}
_PYTHON_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


def means(*names: str) -> Callable[[Meaning], Meaning]:
    """Gives the meaning of these names in every namespace of torch that has them."""

    def register(meaning: Meaning) -> Meaning:
        for name in names:
            for namespace in _NAMESPACES:
                if callable(function := getattr(namespace, name, None)):
                    MEANING_OF_FUNCTION[function] = meaning
            if name.startswith("__"):
                setattr(StandIn, name, meaning)
            else:
                MEANING_OF_NAME[name] = meaning
        return meaning

    return register


def recording_of(values: tuple[Any, ...]) -> Recording:
    for value in values:
        if type(value) is Traced or type(value) is Slice or type(value) is Row:
            return value.recording
    raise OutsideClosedSet("an index or the score in a place that takes a constant")


def apply(op: str, *values: Any) -> Any:
    """Records one pointwise operation, with torch's type promotion."""
    recording = recording_of(values)
    try:
        scalars = [value if type(value) is Traced else recording.scalar(value) for value in values]
    except NotAScalar:
        operands = _beside_rows(recording, values, floats_only="int32" not in POINTWISE[op].dtypes)
        return rows.mapped(functools.partial(apply, op), *operands)
    if op in COMPARISONS and type(scalars[0]) is type(scalars[1]) is Traced:
        scalars = _as_compared(*scalars)
    dtype = promoted_dtype(scalars)
    allowed = POINTWISE[op].dtypes
    if GRAPH_TYPES[dtype] not in allowed:
        if dtype is torch.bool and op in _ON_BOOLS:
            op = _ON_BOOLS[op]
        elif op in COMPARISONS:
            dtype = torch.int32
        elif "float32" in allowed and "int32" not in allowed:
            dtype = torch.get_default_dtype()
        elif recording.has_rows:  # It may be a step of ours, as in `isinf`, that torch can skip.
            raise OutsideClosedSet(f"{op} on {dtype}")
        else:
            raise TypeError(
                f"flex_attention: {recording.role} applies '{op}' to {dtype}, which torch does "
                "not define. Convert the operand first, for example with .long()."
            )
    # A last bit decides a comparison and a mask, so there 16-bit floats round as under torch.vmap.
    rounds = dtype in _ROUNDING_TO and (op in COMPARISONS or recording.role == "mask_mod")
    if rounds or dtype in _SHORT_INTEGERS:
        scalars = _narrowed(recording, scalars, dtype)
    args = tuple([recording.operand(value, dtype) for value in scalars])
    if op in COMPARISONS:
        return recording.emit(op, torch.bool, args)
    result = recording.emit(op, dtype, args)
    if rounds:
        return recording.emit(_ROUNDING_TO[dtype], dtype, (result.node,))
    return _wrapped(result) if dtype in _SHORT_INTEGERS else result


def _beside_rows(recording: Recording, values: Any, floats_only: bool = False) -> list[Any]:
    """The operands as rows and scalars of the dtype that torch computes in."""
    operands = [rows.unrolled(recording, value) for value in values]
    dtype = rows.common_dtype(operands)
    if floats_only and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    return [rows.mapped(lambda x: promoted(x, dtype, recording), value) for value in operands]


def promoted(value: Any, dtype: torch.dtype, recording: Recording) -> Any:
    """A scalar in `dtype`. Unlike a conversion, this leaves 16-bit floats unrounded."""
    if type(value) is Traced and value.dtype is dtype:
        return value
    if dtype in _SHORT_INTEGERS:
        return _converted(value, dtype, recording)
    return Traced(recording, recording.operand(value, dtype), dtype)


def _as_compared(left: Traced, right: Traced) -> list[Any]:
    """torch compares a 0-dim tensor like a number: in the dtype of the side that varies."""
    kinds = [(side.dtype is torch.bool, side.dtype.is_floating_point) for side in (left, right)]
    if left.dtype is right.dtype or kinds[0] != kinds[1] or _varies(left) == _varies(right):
        return [left, right]
    dtype = left.dtype if _varies(left) else right.dtype
    return [_to(left, dtype), _to(right, dtype)]


def _varies(value: Traced) -> bool:
    """Whether it depends on an index or the score."""
    nodes, pending = value.recording.nodes, [value.node]
    seen: set[int] = set()
    while pending:
        op, _, args, _ = nodes[pending.pop()]
        if op in INDICES or op == "score":
            return True
        pending += set(args) - seen
        seen.update(args)
    return False


def _narrowed(recording: Recording, values: list[Any], dtype: torch.dtype) -> list[Any]:
    """The operands as torch converts them to a dtype that the graph holds in a wider one."""

    def narrow(value: Any) -> Any:
        if dtype in _ROUNDING_TO:
            return _converted(value, dtype, recording)
        if type(value) is Traced or isinstance(value, bool):
            return value  # Promotion has chosen a dtype that holds it.
        limits = torch.iinfo(dtype)
        number = value if isinstance(value, torch.SymInt) else int(value)
        return (number - limits.min) % (limits.max - limits.min + 1) + limits.min

    return list(map(narrow, values))


def _wrapped(value: Traced) -> Traced:
    """Short integers are held in 32 bits, so their overflow has to be spelled out."""
    limits = torch.iinfo(value.dtype)
    wide: Any = Traced(value.recording, value.node, torch.int32)
    wrapped = ((wide - limits.min) & (limits.max - limits.min)) + limits.min
    return Traced(value.recording, wrapped.node, value.dtype)


def _unary(op: str) -> Meaning:
    return lambda input: apply(op, input)


def _binary(op: str) -> Meaning:
    return lambda input, other: apply(op, input, other)


def _swapped(meaning: Meaning) -> Meaning:
    return lambda input, other: meaning(other, input)


def _operator(dunder: str, meaning: Meaning, *names: str) -> None:
    means(f"__{dunder}__", *names)(meaning)
    means(f"__r{dunder}__")(_swapped(meaning))
    setattr(
        StandIn, f"__i{dunder}__", lambda input, other: _overwrite(input, meaning(input, other))
    )


def _overwrite(target: Any, result: Any) -> Any:
    """As on a tensor, every alias of `target` sees the new value."""
    if type(target) is not Traced or type(result) is not Traced:
        if type(target) is not Row or target.shape != result.shape:
            raise OutsideClosedSet("an in-place change of a captured tensor, or of a shape")
        changed = rows.mapped(_overwrite, target, result)
        return target if changed.dtype is target.dtype else changed
    if not torch.can_cast(result.dtype, target.dtype):
        return result  # torch refuses `i /= 2`, but what it means is plain
    target.node = _to(result, target.dtype).node
    return target


# Arithmetic


def _scaled(op: str) -> Meaning:
    def meaning(input: Any, other: Any, *, alpha: Any = None) -> Any:
        return apply(op, input, other if alpha is None else other * alpha)

    return meaning


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    op = {None: "div", "floor": "floor_div", "trunc": "trunc_div"}.get(rounding_mode)
    if op is None:
        raise OutsideClosedSet(f"div with rounding_mode={rounding_mode!r}")
    return apply(op, input, other)


def _power(input: Any, exponent: Any) -> Any:
    if type(exponent) is int and 2 <= exponent <= 4:
        return functools.reduce(_binary("mul"), [input] * exponent)
    return apply("pow", input, exponent)


_operator("add", _scaled("add"), "add")
_operator("sub", _scaled("sub"), "sub", "subtract")
_operator("mul", _binary("mul"), "mul", "multiply")
_operator("truediv", _divide, "div", "divide", "true_divide")
_operator("floordiv", _binary("floor_div"), "floor_divide")
_operator("mod", _binary("remainder"), "remainder")
_operator("pow", _power, "pow")
_operator("lshift", _binary("shift_left"), "bitwise_left_shift")
_operator("rshift", _binary("shift_right"), "bitwise_right_shift")
means("rsub")(_swapped(_binary("sub")))
means("fmod")(_binary("fmod"))
means("atan2", "arctan2")(_binary("atan2"))
means("__neg__", "neg", "negative")(_unary("neg"))
means("__abs__", "abs", "absolute")(_unary("abs"))
means("__pos__", "positive", "contiguous")(lambda input: input)
means("clone")(lambda input: input.clone() if type(input) in (Traced, Row) else input)
means("square")(lambda input: input * input)
means("reciprocal")(lambda input: 1.0 / input)
means("rsqrt")(lambda input: 1.0 / input.sqrt())
means("sign", "sgn")(lambda input: (input > 0).to(input.dtype) - (input < 0).to(input.dtype))
means("lerp")(lambda input, end, weight: input + weight * (end - input))
means("expit")(_unary("sigmoid"))
means("frac")(lambda input: input - input.trunc())

for _name in FLOAT_FUNCTIONS:
    means(_name, *([f"arc{_name[1:]}"] if _name.startswith("a") else []))(_unary(_name))


def _on_floats_only(op: str) -> Meaning:
    return lambda input: apply(op, input) if input.dtype.is_floating_point else input.clone()


for _name in (*ROUNDINGS, "detach"):
    means(_name)(_on_floats_only(_name))


# Logic and choice


def _logical(op: str) -> Meaning:
    return lambda input, other: apply(op, input.bool(), other.bool())


for _name in ("and", "or", "xor"):
    _operator(_name, _binary(_name), f"bitwise_{_name}")
    means(f"logical_{_name}")(_logical(_name))
means("__invert__", "bitwise_not")(_unary("not"))
means("logical_not")(lambda input: ~input.bool())
means("__lt__", "lt", "less")(_binary("lt"))
means("__le__", "le", "less_equal")(_binary("le"))
means("__gt__", "gt", "greater")(_swapped(_binary("lt")))
means("__ge__", "ge", "greater_equal")(_swapped(_binary("le")))
means("__eq__", "eq")(_binary("eq"))
means("__ne__", "ne", "not_equal")(_binary("ne"))
means("isnan")(lambda input: input != input)
means("isinf")(lambda input: abs(input) == math.inf)
means("isneginf")(lambda input: input == -math.inf)
means("isfinite")(lambda input: abs(input) < math.inf)
means("minimum")(_binary("minimum"))
means("maximum")(_binary("maximum"))


def _extremum(op: str) -> Meaning:
    def meaning(input: Any, other: Any) -> Any:
        if isinstance(other, int):
            raise OutsideClosedSet(f"the {op} along a dimension")
        return apply(op, input, other)

    return meaning


means("min")(_extremum("minimum"))
means("max")(_extremum("maximum"))


@means("where")
def where(condition: Any, input: Any, other: Any) -> Any:
    recording = recording_of((condition, input, other))
    try:
        condition, *branches = (recording.scalar(value) for value in (condition, input, other))
    except NotAScalar:
        condition = rows.unrolled(recording, condition)
        return rows.mapped(where, condition, *_beside_rows(recording, (input, other)))
    if promoted_dtype([condition]) is not torch.bool:
        raise TypeError(
            f"flex_attention: {recording.role} gives torch.where a condition of "
            f"{promoted_dtype([condition])}. Compare it to something to get a bool."
        )
    dtype = promoted_dtype(branches)
    if dtype in _SHORT_INTEGERS or (dtype in _ROUNDING_TO and recording.role == "mask_mod"):
        branches = _narrowed(recording, branches, dtype)
    args = [recording.operand(value, dtype) for value in branches]
    return recording.emit("where", dtype, (recording.operand(condition, torch.bool), *args))


def _where_method(input: Any, condition: Any, other: Any) -> Any:
    return where(condition, input, other)


MEANING_OF_NAME["where"] = MEANING_OF_FUNCTION[torch.Tensor.where] = _where_method
means("masked_fill")(lambda input, mask, value: where(mask, value, input).to(input.dtype))


@means("clamp", "clip")
def clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    # Unlike minimum and maximum, clamp passes the whole gradient to an input on the bound.
    is_float = input.dtype.is_floating_point
    if min is not None:
        input = where(input < min, min, input) if is_float else apply("maximum", input, min)
    if max is not None:
        input = where(input > max, max, input) if is_float else apply("minimum", input, max)
    return input


means("clamp_min")(lambda input, min: clamp(input, min=min))
means("clamp_max")(lambda input, max: clamp(input, max=max))


# Activations


def _activation(*names: str) -> Callable[[Meaning], Meaning]:
    def register(formula: Meaning) -> Meaning:
        @functools.wraps(formula)
        def meaning(*args: Any, inplace: bool = False, **kwargs: Any) -> Any:
            result = formula(*args, **kwargs)
            return _overwrite(args[0], result) if inplace else result

        return means(*names)(meaning)

    return register


@_activation("threshold", "_threshold")
def _threshold(input: Any, threshold: Any, value: Any) -> Any:
    return where(input <= threshold, value, input)


@_activation("hardtanh")
def _hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


@_activation("elu")
def _elu(input: Any, alpha: float = 1.0) -> Any:
    # The clamp keeps the branch that is not taken finite, and with it the gradient.
    return where(input > 0, input, alpha * clamp(input, max=0).expm1())


@_activation("softplus")
def _softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    scaled = input * beta
    return where(scaled > threshold, input, clamp(scaled, max=threshold).exp().log1p() / beta)


@_activation("gelu")
def _gelu(input: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return 0.5 * input * (1 + (input * math.sqrt(0.5)).erf())
    if approximate == "tanh":
        return 0.5 * input * (1 + (math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)).tanh())
    raise OutsideClosedSet(f"gelu with approximate={approximate!r}")


@_activation("leaky_relu")
def _leaky_relu(input: Any, negative_slope: float = 0.01) -> Any:
    return where(input > 0, input, input * negative_slope)


@_activation("softshrink")
def _softshrink(input: Any, lambd: float = 0.5) -> Any:
    return input - clamp(input, -lambd, lambd)


_activation("relu")(lambda input: _threshold(input, 0, 0))
_activation("relu6")(lambda input: _hardtanh(input, 0, 6))
_activation("celu")(lambda input, alpha=1.0: alpha * _elu(input / alpha))
_activation("selu")(lambda input: 1.0507009873554805 * _elu(input, 1.6732632423543772))
_activation("silu")(lambda input: input * input.sigmoid())
_activation("mish")(lambda input: input * _softplus(input, threshold=40.0).tanh())
_activation("logsigmoid")(lambda input: -_softplus(-input, threshold=40.0))
_activation("hardsigmoid")(lambda input: _hardtanh(input + 3, 0, 6) / 6)
_activation("hardswish")(lambda input: input * _hardtanh(input + 3, 0, 6) / 6)
_activation("hardshrink")(lambda input, lambd=0.5: where(abs(input) <= lambd, 0, input))
_activation("softsign")(lambda input: input / (1 + abs(input)))
_activation("tanhshrink")(lambda input: input - input.tanh())


# Conversions and constants


def _converted(value: Any, dtype: Any, recording: Recording) -> Any:
    dtype = _PYTHON_TYPES.get(dtype, dtype)
    if dtype not in GRAPH_TYPES:
        raise OutsideClosedSet(f"a conversion to {dtype}")
    if type(value) is Slice or type(value) is Row:
        row = rows.unrolled(recording, value)
        return rows.mapped(lambda element: _converted(element, dtype, recording), row)
    result = Traced(recording, recording.operand(value, dtype), dtype)
    if dtype in _ROUNDING_TO:
        return recording.emit(_ROUNDING_TO[dtype], dtype, (result.node,))
    return _wrapped(result) if dtype in _SHORT_INTEGERS else result


@means("to", "type_as")
def _to(input: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = input.dtype
    for target in (*args, *kwargs.values()):
        if isinstance(target, (StandIn, torch.Tensor)):
            dtype = target.dtype
        elif isinstance(target, (torch.dtype, type)):
            dtype = target
        # Devices are ignored, as a mod runs where the attention runs. So are flags.
        elif not (target is None or isinstance(target, (torch.device, str, int))):
            raise OutsideClosedSet(f"a conversion to {target}")
    if isinstance(input, torch.Tensor):
        return input.to(dtype)
    return input if dtype is input.dtype else _converted(input, dtype, input.recording)


means("type")(lambda input, dtype: _converted(input, dtype, input.recording))


def _to_dtype(dtype: torch.dtype) -> Meaning:
    return lambda input: _to(input, dtype)


for _name in ("bool", "short", "int", "long", "half", "bfloat16", "float", "double"):
    means(_name)(_to_dtype(getattr(torch, _name)))


def _filled(input: Any, value: Any, dtype: torch.dtype | None) -> Any:
    recording = recording_of((input,))
    return _converted(value, dtype or input.dtype, recording)


@means("full_like")
def _full_like(input: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    input = rows.unrolled(recording_of((input,)), input)
    return rows.mapped(lambda element: _filled(element, fill_value, dtype), input)


@means("new_full")
def _new_full(
    input: Any, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Any:
    if size not in ((), []):
        raise OutsideClosedSet(f"a new tensor of size {size}")
    return _filled(input, fill_value, dtype)


@means("new_tensor")
def _new_tensor(input: Any, data: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return _filled(input, data, dtype)


def _constant_makers(name: str, value: bool) -> None:
    @means(f"new_{name}")
    def new(input: Any, size: Any, *, dtype: Any = None, device: Any = None) -> Any:
        return _new_full(input, size, value, dtype=dtype)

    @means(f"{name}_like")
    def like(input: Any, *, dtype: Any = None, device: Any = None) -> Any:
        return _full_like(input, value, dtype=dtype)


_constant_makers("ones", True)
_constant_makers("zeros", False)


# Lookups


@means("__getitem__")
def lookup(source: Any, index: Any) -> Any:
    indices = index if type(index) is tuple else (index,)
    recording = recording_of((source, *indices))
    is_plain = type(source) is not Row
    for part in indices:
        if type(part) is slice or part is Ellipsis:
            is_plain = False
        elif part is None or (type(part) is not Traced and isinstance(part, list)):
            raise OutsideClosedSet(f"indexing with {type(part).__name__}")
    if not is_plain:
        return rows.indexed(recording, source, indices)
    if type(source) is Slice:
        return recording.index(source.tensor, source.placed(indices))
    if type(source) is Traced:
        raise OutsideClosedSet("indexing a scalar")
    return recording.index(source, indices)


@means("select")
def _select(input: Any, dim: int, index: Any) -> Any:
    if dim != 0:
        raise OutsideClosedSet(f"select along dimension {dim}")
    return lookup(input, index)
