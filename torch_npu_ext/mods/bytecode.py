"""Finds from a function's bytecode all that it can read, besides its arguments and defaults.

Only listed instructions are accepted, so one that a later Python adds costs speed, never safety.
None of them stores outside the frame, imports, catches an error, formats or hashes.
"""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_ARITHMETIC = (
    *("ADD", "SUBTRACT", "MULTIPLY", "MATRIX_MULTIPLY", "TRUE_DIVIDE", "FLOOR_DIVIDE", "MODULO"),
    *("POWER", "LSHIFT", "RSHIFT", "AND", "OR", "XOR"),
)
_BRANCHES = ("IF_TRUE", "IF_FALSE", "IF_NONE", "IF_NOT_NONE")
# Those of Python 3.10 to 3.14.
_HARMLESS = frozenset(
    (
        *("NOP", "RESUME", "EXTENDED_ARG", "NOT_TAKEN", "COPY_FREE_VARS", "MAKE_CELL"),
        *("POP_TOP", "COPY", "SWAP", "DUP_TOP", "DUP_TOP_TWO", "ROT_TWO", "ROT_THREE", "ROT_FOUR"),
        *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"),
        *("LOAD_CLOSURE", "LOAD_FAST", "LOAD_FAST_CHECK"),
        *("LOAD_FAST_AND_CLEAR", "LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW"),
        *("LOAD_FAST_BORROW_LOAD_FAST_BORROW", "STORE_FAST", "STORE_FAST_LOAD_FAST"),
        *("STORE_FAST_STORE_FAST", "RETURN_VALUE", "RETURN_CONST", "RERAISE"),
        *(f"{form}_{operation}" for form in ("BINARY", "INPLACE") for operation in _ARITHMETIC),
        *("BINARY_OP", "BINARY_SUBSCR", "BINARY_SLICE", "COMPARE_OP", "TO_BOOL"),
        *("UNARY_NEGATIVE", "UNARY_POSITIVE", "UNARY_INVERT", "UNARY_NOT"),
        *("BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE", "LIST_APPEND", "LIST_EXTEND"),
        *("LIST_TO_TUPLE", "UNPACK_SEQUENCE", "UNPACK_EX"),
        *(f"POP_JUMP_{way}{test}" for way in ("", "FORWARD_", "BACKWARD_") for test in _BRANCHES),
        *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_ABSOLUTE"),
        *("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP"),
        *("GET_ITER", "FOR_ITER", "END_FOR", "POP_ITER"),
        *("GEN_START", "RETURN_GENERATOR", "YIELD_VALUE"),
        *("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE", "PUSH_NULL", "PRECALL", "KW_NAMES"),
        *("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW"),
        "CALL_FUNCTION_EX",
    )
)
_HARMLESS_INTRINSICS = frozenset(
    f"INTRINSIC_{name}" for name in ("UNARY_POSITIVE", "LIST_TO_TUPLE", "STOPITERATION_ERROR")
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANT_TYPES = (type(None), type(...), bool, int, float, str, slice, CodeType)


class Read(NamedTuple):
    """A variable, and the attributes that are taken of it at once, as in `torch.special.erf`."""

    variable: str | int  # the name of a global, or the position of a closure cell
    attributes: tuple[str, ...]


class Reads(NamedTuple):
    variables: tuple[Read, ...]
    attributes: frozenset[str]  # those that are taken of any other value


class _Unknown(Exception):
    """The code may do more than read."""


def reads_of(code: CodeType) -> Reads | None:
    """None if the code, or that of a function inside it, has an instruction that is not listed."""
    try:
        found = dict.fromkeys(_reads(code, {name: at for at, name in enumerate(code.co_freevars)}))
    except _Unknown:
        return None
    return Reads(
        variables=tuple(read for read in found if isinstance(read, Read)),
        attributes=frozenset(read for read in found if isinstance(read, str)),
    )


def _reads(code: CodeType, cells: dict[str, int]) -> Iterator[Read | str]:
    """`cells` are those of the outermost function's closure that this code can see."""
    if not all(map(_is_literal, code.co_consts)):
        raise _Unknown
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _reads(inner, {n: at for n, at in cells.items() if n in inner.co_freevars})
    steps, position = list(dis.get_instructions(code)), 0
    while position < len(steps):
        step, position = steps[position], position + 1
        if step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and step.argval in cells):
            attributes = []
            # After a jump, the attribute may be that of another value.
            while steps[position].opname in _ATTRIBUTE_LOADS and not steps[position].is_jump_target:
                attributes.append(steps[position].argval)
                position += 1
            variable = step.argval if step.opname == "LOAD_GLOBAL" else cells[step.argval]
            yield Read(variable, tuple(attributes))
        elif step.opname in _ATTRIBUTE_LOADS:
            yield step.argval
        elif not _is_harmless(step, steps[position - 2], cells):
            raise _Unknown


def _is_literal(constant: Any) -> bool:
    """`code.replace` can make a constant of any object."""
    if type(constant) is tuple:
        return all(map(_is_literal, constant))
    return type(constant) in _CONSTANT_TYPES


def _is_harmless(step: dis.Instruction, before: dis.Instruction, cells: dict[str, int]) -> bool:
    if step.opname in ("LOAD_DEREF", "STORE_DEREF"):
        return step.argval not in cells
    if step.opname == "IS_OP":  # Equal numbers and tuples may or may not be one object.
        is_none = before.opname == "LOAD_CONST" and before.argval is None
        return (is_none or before.opname == "LOAD_COMMON_CONSTANT") and not step.is_jump_target
    if step.opname == "CALL_INTRINSIC_1":
        return step.argrepr in _HARMLESS_INTRINSICS
    return step.opname in _HARMLESS
