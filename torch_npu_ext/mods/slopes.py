"""Proves that an affine score mod is ALiBi: its bias is a slope for each head times a distance."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_npu_ext.compat.tracing import known_true
from torch_npu_ext.mods.graph import Graph, Node, dependencies
from torch_npu_ext.mods.operations import FLOATS, NUMBERS


class Distance(enum.Enum):
    """What a value is a multiple of, by a factor that only the batch entry and the head decide."""

    ABSOLUTE = "abs(j - i)"
    SIGNED = "j - i"


class _Position(NamedTuple):
    """A whole multiple of the query's index plus one of the key's."""

    per_query: int
    per_key: int


# The other forms of a value: 0, the same for all pairs, and a multiple of the score.
_ZERO, _FACTOR, _SCORE = _Position(0, 0), "factor", "score"
# With lengths up to 2**20, float32 and int32 then hold each position exactly.
_LARGEST_MULTIPLE = 8


def distance_in(graph: Graph, ints: Sequence[Any]) -> Distance | None:
    """What the mod's value at a score of 0 is a multiple of, if it is one of a distance."""
    forms: list[Any] = []
    for node, varies_with in zip(graph, dependencies(graph), strict=True):
        args = [forms[arg] for arg in node.args]
        if node.op == "int" and known_true(ints[node.attr] == 0):
            forms.append(_ZERO)  # The offset of a prompt that has no cache before it.
        elif varies_with <= {"batch", "head"}:
            forms.append(_FACTOR)
        else:
            forms.append(_position(node, args) or _distance(node, args))
    return forms[-1] if isinstance(forms[-1], Distance) else None


def _position(node: Node, args: list[Any]) -> _Position | None:
    match node.op, args:
        case (("q_idx" | "kv_idx"), []):
            return _Position(int(node.op == "q_idx"), int(node.op == "kv_idx"))
        case "cast", [_Position() as position] if node.dtype in NUMBERS:
            return position
        case "neg", [_Position(per_query, per_key)]:
            return _Position(-per_query, -per_key)
        case (("add" | "sub"), [_Position() as left, _Position() as right]):
            sign = 1 if node.op == "add" else -1
            total = _Position(*(x + sign * y for x, y in zip(left, right, strict=True)))
            return total if max(map(abs, total)) <= _LARGEST_MULTIPLE else None
    return None


def _distance(node: Node, args: list[Any]) -> Any:
    args = [
        Distance.SIGNED if isinstance(arg, _Position) and sum(arg) == 0 else arg for arg in args
    ]
    # A product or a sum of integers may wrap, and a cast to them truncates.
    is_float = node.dtype in FLOATS
    match node.op, args:
        case "score", []:
            return _SCORE
        case "abs", [Distance()]:
            return Distance.ABSOLUTE
        case "neg", [Distance() | "score" as form]:
            return form
        case ("cast", [form]) | ("mul" | "div", [form, "factor"]) | ("mul", ["factor", form]):
            return form if is_float and form in (*Distance, _SCORE) else None
        case "add" | "sub", ["score", form] | [form, "score"]:
            return form if form in (*Distance, _SCORE) else None
        case "add" | "sub", [Distance() as left, right] if is_float and left is right:
            return left
    return None
