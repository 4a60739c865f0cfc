"""Makes a graph safe to evaluate anywhere, and says where its value is meaningless.

Kernels evaluate mods at hidden positions and on padding too. So each lookup becomes a `load`
whose indices are always in range, each integer division gets a divisor that is never 0, and a
`fault` output tells where that changed the meaning. A kernel raises only if a fault counts.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_npu_ext.compat.tracing import known_true
from torch_npu_ext.mods.builder import Builder, Term
from torch_npu_ext.mods.graph import MAX_ROW_SIZE, Captures, Graph, Node, Program, dependencies
from torch_npu_ext.mods.operations import DIVISIONS, INDICES, INTEGERS


class Check(NamedTuple):
    """`failed` is true where `operand` is out of range for that dimension of that tensor.

    Without a tensor, `operand` is a divisor and `failed` says that it is 0.
    """

    failed: int
    operand: int
    tensor: int | None = None
    dim: int = 0


@dataclass(frozen=True, eq=False)
class LoweredMod:
    """Has two more operations than a stored graph: `load`, and `size` with attr (tensor, dim)."""

    role: str
    nodes: tuple[Node, ...]
    result: int
    fault: int | None
    checks: tuple[Check, ...]
    has_rows: bool = False  # whether it reads a row that the recorder has unrolled

    @property
    def varies_with(self) -> frozenset[str]:
        return dependencies(self.nodes)[self.result]


class LoweredProgram(NamedTuple):
    score: LoweredMod | None
    mask: LoweredMod | None


class Safe(NamedTuple):
    """The lookups and divisions that cannot fail in a call, and so need no check.

    An entry of `lookups` names an index, and a tensor and a dimension long enough for all its
    values. `divisors` has the positions of the captured ints that are not 0. An entry of
    `operands` names a mod, a node of its graph, and an operand that is in range or is not 0.
    """

    lookups: frozenset[tuple[str, int, int]] = frozenset()
    divisors: frozenset[int] = frozenset()
    operands: frozenset[tuple[str, int, int]] = frozenset()

    @classmethod
    def of(cls, captures: Captures, extents: Sequence[Any]) -> "Safe":
        lookups = frozenset(
            (index, slot, dim)
            for slot, tensor in enumerate(captures.tensors)
            for dim, size in enumerate(tensor.shape)
            for index, extent in zip(INDICES, extents, strict=True)
            if known_true(extent <= size)
        )
        return cls(lookups, frozenset(n for n, x in enumerate(captures.ints) if known_true(x != 0)))


_NOTHING = Safe()


@functools.lru_cache(maxsize=1024)
def lower(program: Program, clamps: bool = False, safe: Safe = _NOTHING) -> LoweredProgram:
    """With `clamps`, an index out of range goes to the nearer end: a graph cannot raise."""
    return LoweredProgram(
        _lower("score_mod", program.score, clamps, safe) if program.score else None,
        _lower("mask_mod", program.mask, clamps, safe) if program.mask else None,
    )


def _either(*terms: Term | None) -> Term | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(Term.__or__, dict.fromkeys(present)) if present else None


def _lower(role: str, graph: Graph, clamps: bool, safe: Safe) -> LoweredMod:
    builder = Builder()
    checks: list[Check] = []
    values: list[Term] = []
    unknown: list[Term | None] = []  # where each value depends on a failed check
    positions = _row_positions(graph)
    last_positions: dict[tuple[int, int], int] = {}  # by tensor and dimension
    for node in graph:
        for dim, arg in enumerate(node.args if node.op == "lookup" else ()):
            if positions.get(arg, -1) > last_positions.get((node.attr, dim), -1):
                last_positions[node.attr, dim] = positions[arg]
    for place, node in enumerate(graph):
        if place in positions:
            node = Node("constant", "int64", attr=positions[place])
        args = [values[arg] for arg in node.args]
        first_check = len(checks)
        op = node.op
        if op == "lookup":
            op = "load"
            args = [
                at
                if (builder.nodes[at.position].op, node.attr, dim) in safe.lookups
                or (role, place, dim) in safe.operands
                else _safe_position(at, last_positions[node.attr, dim], node.attr, dim, checks)
                if node.args[dim] in positions
                else _safe_index(at, node.attr, dim, checks, clamps)
                for dim, at in enumerate(args)
            ]
        elif (
            op in DIVISIONS
            and node.dtype in INTEGERS
            and not _is_nonzero(args[1], safe)
            and (role, place, 1) not in safe.operands
        ):
            is_zero = args[1].apply("eq", 0)
            checks.append(Check(is_zero.position, args[1].position))
            args[1] = args[1].like(1).where(is_zero, args[1])
        values.append(builder.add(op, node.dtype, *args, attr=node.attr))
        failed = [Term(builder, check.failed) for check in checks[first_check:]]
        unknown.append(_either(_inherited(node, args, [unknown[a] for a in node.args]), *failed))

    fault = _either(*(Term(builder, check.failed) for check in checks))
    if fault is not None and role == "mask_mod":
        # A position that is hidden whatever the bad value may be, as in `(j < n) & table[j]`,
        # is no error.
        fault = _either(unknown[-1], fault & values[-1])
    position = None if fault is None else fault.position
    nodes, distinct = tuple(builder.nodes), tuple(dict.fromkeys(checks))
    return LoweredMod(role, nodes, values[-1].position, position, distinct, bool(last_positions))


def _row_positions(graph: Graph) -> dict[int, int]:
    """The value of each node that the recorder wrote for a position in an unrolled row."""
    sources = {
        place: graph[node.args[0]]
        for place, node in enumerate(graph)
        if node.op == "cast" and node.dtype == "int64"
    }
    return {
        place: int(source.attr)
        for place, source in sources.items()
        if source.op == "constant"
        and type(source.attr) is float
        and source.attr in range(MAX_ROW_SIZE)
    }


def _safe_position(position: Term, last: int, tensor: int, dim: int, checks: list[Check]) -> Term:
    """One check serves a whole row. It fails only if the op is given a shorter tensor."""
    failed = position.builder.add("size", "int64", attr=(tensor, dim)).apply("le", last)
    checks.append(Check(failed.position, position.like(last).position, tensor, dim))
    return position.like(0).where(failed, position)


def _is_nonzero(divisor: Term, safe: Safe) -> bool:
    node = divisor.builder.nodes[divisor.position]
    return node.op == "int" and node.dtype == "int64" and node.attr in safe.divisors


def _safe_index(index: Term, tensor: int, dim: int, checks: list[Check], clamps: bool) -> Term:
    size = index.builder.add("size", "int64", attr=(tensor, dim))
    if index.builder.nodes[index.position].op in INDICES:
        wrapped, failed = index, size.apply("le", index)
    else:
        wrapped = (index + size).where(index < 0, index)
        failed = (wrapped < 0) | size.apply("le", wrapped)
    checks.append(Check(failed.position, index.position, tensor, dim))
    if clamps:
        return wrapped.apply("minimum", size - 1).apply("maximum", 0)
    return index.like(0).where(failed, wrapped)


def _inherited(node: Node, args: list[Term], unknown: list[Term | None]) -> Term | None:
    """Three-valued logic: a known operand can decide `and`, `or` and `where` by itself."""
    any_unknown = _either(*unknown)
    if any_unknown is None:
        return None
    never = any_unknown.like(0)
    flags = [never if flag is None else flag for flag in unknown]
    if node.op == "where":
        return flags[0] | flags[1].where(args[0], flags[2])
    if node.op in ("and", "or") and node.dtype == "bool":
        left, right = args if node.op == "and" else [~arg for arg in args]
        return any_unknown & (left | flags[0]) & (right | flags[1])
    return any_unknown
