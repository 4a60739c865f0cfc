"""Finds out whether a score mod is `slope * score + bias`, with one number as its slope."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_npu_ext.mods.graph import Captures, Graph, Node


class Affine(NamedTuple):
    """The bias is the mod's value at a score of 0. It may be -inf, which hides the pair."""

    slope: float
    has_bias: bool


def affine_form(graph: Graph | None, captures: Captures) -> Affine | None:
    if graph is None:
        return Affine(1.0, has_bias=False)
    forms: dict[int, Affine] = {}  # of the nodes that depend on the score
    numbers: dict[int, float] = {}
    for position, node in enumerate(graph):
        if node.op == "score":
            forms[position] = Affine(1.0, has_bias=False)
        elif any(arg in forms for arg in node.args):
            operands = [forms.get(arg, numbers.get(arg)) for arg in node.args]
            if (form := _form(node.op, operands)) is None:
                return None
            forms[position] = form
        elif isinstance(number := _number(node, numbers, captures), (int, float)):
            numbers[position] = float(number)
    return forms.get(len(graph) - 1)


def _number(node: Node, numbers: dict[int, float], captures: Captures) -> Any:
    if node.op in ("int", "float"):
        return (captures.ints if node.op == "int" else captures.floats)[node.attr]
    if node.op == "cast" and node.dtype.startswith("float"):
        return numbers.get(node.args[0])
    return node.attr if node.op == "constant" else None


def _form(op: str, operands: Sequence[Affine | float | None]) -> Affine | None:
    """An operand is None if it varies from pair to pair, but not with the score."""
    match op, operands:
        case "neg", [Affine(slope, has_bias)]:
            return Affine(-slope, has_bias)
        case (("add" | "sub"), [left, right]):
            x, y = (
                term if isinstance(term, Affine) else Affine(0.0, True) for term in (left, right)
            )
            return Affine(x.slope + y.slope * (1 if op == "add" else -1), x.has_bias or y.has_bias)
        case "mul", [Affine() as form, float(factor)] | [float(factor), Affine() as form]:
            return Affine(form.slope * factor, form.has_bias)
        case "div", [Affine() as form, float(divisor)] if divisor != 0:
            return Affine(form.slope / divisor, form.has_bias)
        case "where", [_, Affine() as x, Affine() as y] if x.slope == y.slope:
            return Affine(x.slope, x.has_bias or y.has_bias)
        case "where", [_, Affine() as form, other] | [_, other, Affine() as form]:
            return Affine(form.slope, True) if other == -math.inf else None
    return None
