"""Appends nodes to a graph with ordinary operators, for the passes that extend one."""

from dataclasses import dataclass
from typing import Any

from torch_npu_ext.mods.graph import Node
from torch_npu_ext.mods.operations import COMPARISONS


class Builder:
    """Equal nodes are stored once."""

    def __init__(self, nodes: tuple[Node, ...] = ()) -> None:
        self.nodes = list(nodes)
        self._positions = {node: position for position, node in enumerate(nodes)}

    def add(self, op: str, dtype: str, *args: "Term", attr: Any = None) -> "Term":
        node = Node(op, dtype, tuple(arg.position for arg in args), attr)
        if node not in self._positions:
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return Term(self, self._positions[node])


@dataclass(frozen=True)
class Term:
    """A node of a Builder. Python numbers beside it become constants of its dtype."""

    builder: Builder
    position: int

    @property
    def dtype(self) -> str:
        return self.builder.nodes[self.position].dtype

    def like(self, value: "Term | float") -> "Term":
        if isinstance(value, Term):
            return value
        return self.builder.add("constant", self.dtype, attr=value)

    def apply(self, op: str, *others: "Term | float") -> "Term":
        dtype = "bool" if op in COMPARISONS else self.dtype
        return self.builder.add(op, dtype, self, *map(self.like, others))

    def cast(self, dtype: str) -> "Term":
        return self if dtype == self.dtype else self.builder.add("cast", dtype, self)

    def where(self, condition: "Term", otherwise: "Term | float") -> "Term":
        return self.builder.add("where", self.dtype, condition, self, self.like(otherwise))

    def __add__(self, other: "Term | float") -> "Term":
        return self.apply("add", other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> "Term":
        return self.like(other) - self

    def __mul__(self, other: "Term | float") -> "Term":
        return self.apply("mul", other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return self.apply("div", other)

    def __neg__(self) -> "Term":
        return self.apply("neg")

    def __lt__(self, other: "Term | float") -> "Term":
        return self.apply("lt", other)

    def __gt__(self, other: "Term | float") -> "Term":
        return self.like(other) < self

    def __and__(self, other: "Term") -> "Term":
        return self.apply("and", other)

    def __or__(self, other: "Term") -> "Term":
        return self.apply("or", other)

    def __invert__(self) -> "Term":
        return self.apply("not")
