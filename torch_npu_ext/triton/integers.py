"""Proves that float32 holds a mod's integers exactly, and finds the lookups that cannot fail.

Ascend's vector unit divides and compares integers as float32, so from 2**24 on it would silently
be wrong.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch_npu_ext.mods.graph import Graph, Node, Program
from torch_npu_ext.mods.lowering import Safe
from torch_npu_ext.mods.operations import DIVISIONS, FLOATS, INDICES, INTEGERS, ROUNDINGS
from torch_npu_ext.mods.ranges import ANY, Range, range_of

LIMIT = 2**24
# It covers the rounding of a float32 result, and the error of the functions that we compose.
_SLACK = 1 + 2**-18


class Leaves(NamedTuple):
    """The bounds of the four indices, and the captured values. `contents` is for integer tables."""

    indices: tuple[Range, ...]
    ints: tuple[int, ...]
    floats: tuple[float, ...]
    shapes: tuple[tuple[int, ...], ...]
    contents: tuple[Range, ...]


class Unproved(NamedTuple):
    role: str
    operation: str


class _Finite(NamedTuple):
    """Bounds on the finite values of a float. Converting any other to an integer is undefined."""

    low: float
    high: float
    is_always_finite: bool = False

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))


_UNKNOWN = _Finite(-math.inf, math.inf)


def _hull(values: Sequence[float], *operands: _Finite) -> _Finite:
    if not all(map(math.isfinite, values)):
        return _UNKNOWN
    low, high = min(values), max(values)
    is_finite = all(each.is_always_finite for each in operands) and max(-low, high) < 1e38
    return _Finite(min(low * _SLACK, low / _SLACK), max(high * _SLACK, high / _SLACK), is_finite)


def _negated(a: _Finite) -> _Finite:
    return _Finite(-a.high, -a.low, a.is_always_finite)


def _minimum(a: _Finite, b: _Finite) -> _Finite:
    # An operand that may be infinite does not hold the other one down.
    ceilings = [each.high for each in (a, b) if each.is_always_finite]
    high = min(ceilings, default=max(a.high, b.high))
    return _Finite(min(a.low, b.low), high, len(ceilings) == 2)


def _quotient(a: _Finite, b: _Finite) -> _Finite:
    if b.low <= 0 <= b.high:
        return _UNKNOWN
    return _hull([0, *(x / y for x in a[:2] for y in b[:2])], a, b)


def _rounded(a: _Finite) -> _Finite:
    return _hull([a.low - 1 if a.low < 0 else 0, a.high + 1], a)


_FLOAT_RULES: dict[str, Callable[..., _Finite]] = {
    "add": lambda a, b: _hull([a.low + b.low, a.high + b.high], a, b),
    "sub": lambda a, b: _hull([a.low - b.high, a.high - b.low], a, b),
    "mul": lambda a, b: _hull([x * y for x in a[:2] for y in b[:2]], a, b),
    "div": _quotient,
    "neg": _negated,
    "abs": lambda a: _Finite(0, a.magnitude, a.is_always_finite),
    "sqrt": lambda a: _hull([0, math.sqrt(a.magnitude)], _UNKNOWN),
    "minimum": _minimum,
    "maximum": lambda a, b: _negated(_minimum(_negated(a), _negated(b))),
    "where": lambda _, a, b: _Finite(min(a.low, b.low), max(a.high, b.high), a[2] and b[2]),
    "detach": lambda a: a,
    **dict.fromkeys(ROUNDINGS, _rounded),
    **dict.fromkeys(("floor_div", "trunc_div"), lambda a, b: _rounded(_quotient(a, b))),
    **dict.fromkeys(
        ("remainder", "fmod"),
        lambda a, b: (
            _hull([-b.magnitude, b.magnitude], _UNKNOWN) if b.is_always_finite else _UNKNOWN
        ),
    ),
    # The smallest float32 is 2**-149, and the largest is below 2**128.
    **dict.fromkeys(("log", "log2", "log10", "log1p"), lambda a: _Finite(-150, 128)),
    **dict.fromkeys(("sin", "cos", "tanh", "erf", "sigmoid"), lambda a: _hull([-1, 1], a)),
}


def prove(program: Program, leaves: Leaves) -> Safe | Unproved:
    operands = set()
    for role, graph in (("score_mod", program.score), ("mask_mod", program.mask)):
        bounds = _bounds(graph or (), leaves)
        for position, node in enumerate(graph or ()):
            if node.dtype in INTEGERS and max(map(abs, bounds[position][:2])) >= LIMIT:
                return Unproved(role, node.op)
            spans = [bounds[arg] for arg in node.args]
            if node.op == "lookup":
                for dim, size in enumerate(leaves.shapes[node.attr]):
                    if 0 <= spans[dim].low <= spans[dim].high < size:
                        operands.add((role, position, dim))
            elif node.op in DIVISIONS and not spans[1].low <= 0 <= spans[1].high:
                operands.add((role, position, 1))
    return Safe(operands=frozenset(operands))


def _bounds(graph: Graph, leaves: Leaves) -> list[_Finite]:
    found: list[_Finite] = []
    for node in graph:
        args = [found[arg] for arg in node.args]
        if node.op == "where":
            args[1:] = (_where_taken(graph, found, node, branch) for branch in (1, 2))
        if node.dtype in FLOATS:
            found.append(_of_float(node, args, leaves))
        elif node.dtype == "bool":
            found.append(_Finite(0, 1, True))
        else:
            is_from_float = node.op == "cast" and graph[node.args[0]].dtype in FLOATS
            low, high = _truncated(args[0]) if is_from_float else _of_integer(node, args, leaves)
            found.append(_Finite(*((low, high) if max(-low, high) < LIMIT else ANY), True))
    return found


def _where_taken(graph: Graph, found: list[_Finite], where: Node, branch: int) -> _Finite:
    """A branch that the condition compares with a bound, as in a clamp, is on one side of that."""
    condition, value = graph[where.args[0]], where.args[branch]
    own, holds = found[value], branch == 1
    if condition.op not in ("lt", "le") or condition.args.count(value) != 1:
        return own
    is_left = condition.args[0] == value
    bound = found[condition.args[is_left]]
    gap = int(where.dtype in INTEGERS and (condition.op == "lt") == holds)
    if not bound.is_always_finite:
        return own
    if is_left == holds:
        return own._replace(high=max(min(own.high, bound.high - gap), own.low))
    return own._replace(low=min(max(own.low, bound.low + gap), own.high))


def _of_float(node: Node, args: list[_Finite], leaves: Leaves) -> _Finite:
    if node.op in ("constant", "float"):
        number = node.attr if node.op == "constant" else leaves.floats[node.attr]
        return _hull([number])
    if node.op == "cast":
        return _hull(args[0][:2], args[0])
    return _FLOAT_RULES[node.op](*args) if node.op in _FLOAT_RULES else _UNKNOWN


def _truncated(a: _Finite) -> Range:
    """The kernel turns what is not finite into 0."""
    return (min(int(a.low), 0), max(int(a.high), 0)) if a.magnitude < LIMIT else ANY


def _of_integer(node: Node, args: list[_Finite], leaves: Leaves) -> Range:
    if node.op in INDICES:
        return leaves.indices[INDICES.index(node.op)]
    if node.op == "lookup":
        return leaves.contents[node.attr]
    if node.op in ("constant", "int"):
        number = node.attr if node.op == "constant" else leaves.ints[node.attr]
        return number, number
    return range_of(node.op, [(int(arg.low), int(arg.high)) for arg in args])
