"""Proves that a mask is a band around the diagonal, however it was spelled.

Each comparison in the mask reduces to an atom, `x <= limit`, where x is i, j or j - i. A bool is
then a truth table over the atoms, held as the bits of an integer. Two masks are the same if their
tables agree on every combination of atoms that some pair (i, j) can give.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_npu_ext.compat.tracing import known_true
from torch_npu_ext.mods.graph import Node, needed_for
from torch_npu_ext.mods.lowering import LoweredMod
from torch_npu_ext.mods.operations import COMPARISONS, INTEGERS

_MAX_ATOMS, _MAX_CASES = 10, 16
_ALWAYS = (1 << (1 << _MAX_ATOMS)) - 1
_ATOM_TABLES = [
    sum(1 << row for row in range(1 << _MAX_ATOMS) if row >> atom & 1) for atom in range(_MAX_ATOMS)
]
_LONGEST = 1 << 30


class Band(NamedTuple):
    """A pair is visible if `low <= j - i <= high`, or if `j < prefix`. None is no bound.

    The bounds are ints, or SymInts while a graph is compiled.
    """

    low: Any = None
    high: Any = None
    prefix: Any = None

    @property
    def shows_all(self) -> bool:
        return self.low is None and self.high is None

    @property
    def is_causal(self) -> bool:
        """Whether no query sees a key after its own position."""
        return self.prefix is None and self.high is not None and known_true(self.high <= 0)


class _Linear(NamedTuple):
    per_query: int
    per_key: int
    constant: Any

    def plus(self, other: "_Linear", factor: int = 1) -> "_Linear":
        return _Linear(*(mine + factor * theirs for mine, theirs in zip(self, other, strict=True)))

    def times(self, factor: int) -> "_Linear":
        return _Linear(*(part * factor for part in self))


_Cases = list[
    tuple[int, _Linear]
]  # An integer, as linear forms and the truth table of where each holds.


class _Unproved(Exception):
    """The mask has a part that this proof cannot follow."""


def prove_band(mask: LoweredMod, ints: Sequence[Any], queries: Any, keys: Any) -> Band | None:
    """None for any mask that looks into a tensor. `intervals` can read those."""
    prover = _Prover(ints, queries, keys)
    values: dict[int, Any] = {}
    try:
        for position in needed_for(mask.nodes, [mask.result]):
            node = mask.nodes[position]
            values[position] = prover.value(node, [values[arg] for arg in node.args], mask.nodes)
    except _Unproved:
        return None
    return prover.equal_band(values[mask.result])


def hides_later_keys(mask: LoweredMod, ints: Sequence[Any], queries: Any, keys: Any) -> bool:
    """Whether one of the conditions that the mask joins with `&` is a band inside `j <= i`."""
    pending, tried = [mask.result], set()
    while pending:
        if (position := pending.pop()) in tried:
            continue
        tried.add(position)
        band = prove_band(dataclasses.replace(mask, result=position), ints, queries, keys)
        if band is not None and band.is_causal:
            return True
        if mask.nodes[position].op == "and":
            pending += mask.nodes[position].args
    return False


def band_at_all_lengths(mask: LoweredMod | None, ints: Sequence[Any]) -> Band | None:
    """The mask's band, if it has one with fixed bounds that holds whatever the lengths are."""
    band = prove_band(mask, ints, _LONGEST, _LONGEST) if mask else Band()
    is_fixed = band is not None and all(bound is None or isinstance(bound, int) for bound in band)
    return band if is_fixed else None


def _constant(node: Node, value: Any) -> Any:
    if node.dtype == "bool":
        return _ALWAYS if value else 0
    return [(_ALWAYS, _Linear(0, 0, value))]


class _Prover:
    def __init__(self, ints: Sequence[Any], queries: Any, keys: Any) -> None:
        self._ints = ints
        self._domain = {"i": (0, queries - 1), "j": (0, keys - 1), "d": (1 - queries, keys - 1)}
        self._atoms: list[tuple[str, Any]] = []

    def value(self, node: Node, args: list[Any], nodes: Sequence[Node]) -> Any:
        operand_dtype = nodes[node.args[-1]].dtype if node.args else node.dtype
        if node.op in ("int", "constant") and node.dtype in (*INTEGERS, "bool"):
            return _constant(node, self._ints[node.attr] if node.op == "int" else node.attr)
        if node.dtype == "bool" and operand_dtype == "bool":
            return _logic(node.op, *args)
        if node.dtype == "bool" and node.op in (*COMPARISONS, "cast"):
            other = args[1] if node.op != "cast" else [(_ALWAYS, _Linear(0, 0, 0))]
            return self._compare(node.op if node.op != "cast" else "ne", args[0], other)
        if node.dtype not in INTEGERS:
            raise _Unproved
        if operand_dtype == "bool" and node.op == "cast":
            return [(args[0], _Linear(0, 0, 1)), (_ALWAYS ^ args[0], _Linear(0, 0, 0))]
        cases = [(table, form) for table, form in self._integer(node.op, *args) if table]
        if len(cases) > _MAX_CASES or any(_may_wrap(form, node.dtype) for _, form in cases):
            raise _Unproved
        return cases

    def _integer(self, op: str, *args: Any) -> _Cases:
        if op in ("q_idx", "kv_idx"):
            return [(_ALWAYS, _Linear(int(op == "q_idx"), int(op == "kv_idx"), 0))]
        if op == "cast":
            return list(args[0])
        if op in ("add", "sub"):
            return _combined(args[0], args[1], lambda x, y: x.plus(y, 1 if op == "add" else -1))
        if op == "mul":
            return _combined(args[0], args[1], _product)
        if op == "neg":
            return [(table, form.times(-1)) for table, form in args[0]]
        if op == "abs":
            return self._integer("maximum", args[0], self._integer("neg", args[0]))
        if op in ("minimum", "maximum"):
            picks = args if op == "minimum" else args[::-1]
            return self._integer("where", self._compare("le", *args), *picks)
        if op == "where":
            condition, chosen, other = args
            return [(table & condition, form) for table, form in chosen] + [
                (table & ~condition, form) for table, form in other
            ]
        raise _Unproved

    def _compare(self, op: str, left: _Cases, right: _Cases) -> int:
        result = 0
        for table, difference in _combined(left, right, lambda x, y: x.plus(y, -1)):
            at_most = self._nonpositive(difference) if op != "lt" else 0
            below = self._nonpositive(difference.plus(_Linear(0, 0, 1))) if op != "le" else 0
            equal = at_most & ~below
            result |= table & {"le": at_most, "lt": below, "eq": equal, "ne": ~equal}[op]
        return result

    def _nonpositive(self, form: _Linear) -> int:
        per_query, per_key, constant = form
        if per_query == per_key == 0:
            if known_true(constant <= 0) or known_true(constant > 0):
                return _ALWAYS if known_true(constant <= 0) else 0
            raise _Unproved
        if per_query and per_key and per_query != -per_key:
            raise _Unproved
        variable = "d" if per_query and per_key else "j" if per_key else "i"
        factor = per_key or per_query
        if factor > 0:
            return self._atom(variable, -constant // factor)
        return _ALWAYS ^ self._atom(variable, (constant - 1) // -factor)

    def _atom(self, variable: str, limit: Any) -> int:
        for table, (other, its_limit) in zip(_ATOM_TABLES, self._atoms, strict=False):
            if other == variable and known_true(its_limit == limit):
                return table
        if len(self._atoms) == _MAX_ATOMS:
            raise _Unproved
        self._atoms.append((variable, limit))
        return _ATOM_TABLES[len(self._atoms) - 1]

    def _possible(self, ranges: dict[str, tuple[Any, Any]], decided: int) -> int:
        """The combinations of the remaining atoms that these ranges do not rule out."""
        (i_low, i_high), (j_low, j_high), (d_low, d_high) = ranges["i"], ranges["j"], ranges["d"]
        gaps = [*ranges.values(), (j_low - i_high, d_high), (d_low, j_high - i_low)]
        if any(known_true(low > high) for low, high in gaps):
            return 0
        if decided == len(self._atoms):
            return _ALWAYS
        (variable, limit), table = self._atoms[decided], _ATOM_TABLES[decided]
        low, high = ranges[variable]
        # Where the order of two symbolic bounds is unknown, either is a true bound.
        holds = (low, high if known_true(high <= limit) else limit)
        fails = (low if known_true(low > limit) else limit + 1, high)
        return (table & self._possible({**ranges, variable: holds}, decided + 1)) | (
            ~table & self._possible({**ranges, variable: fails}, decided + 1)
        )

    def equal_band(self, visible: int) -> Band | None:
        """The simplest band that has this table. Its bounds can only be limits of the atoms."""
        possible = self._possible(self._domain, 0)
        atoms = list(zip(self._atoms, _ATOM_TABLES, strict=False))
        distances = [(limit, table) for (variable, limit), table in atoms if variable == "d"]
        prefixes = [(limit + 1, table) for (variable, limit), table in atoms if variable == "j"]
        for (prefix, in_prefix), (low, above), (high, below) in itertools.product(
            [(None, 0), *prefixes],
            [(None, _ALWAYS), *((limit + 1, _ALWAYS ^ table) for limit, table in distances)],
            [(None, _ALWAYS), *distances],
        ):
            if not ((above & below | in_prefix) ^ visible) & possible:
                return Band(low, high, prefix)
        return None


def _logic(op: str, *tables: int) -> int:
    match op, tables:
        case "and", (x, y):
            return x & y
        case "or", (x, y):
            return x | y
        case "xor", (x, y):
            return x ^ y
        case "not", (x,):
            return _ALWAYS ^ x
        case "where", (condition, x, y):
            return condition & x | ~condition & y
    raise _Unproved


def _combined(left: _Cases, right: _Cases, combine: Callable[[Any, Any], _Linear]) -> _Cases:
    return [(a & b, combine(x, y)) for a, x in left for b, y in right if a & b]


def _product(x: _Linear, y: _Linear) -> _Linear:
    for factor, other in ((x, y), (y, x)):
        if factor.per_query == factor.per_key == 0 and isinstance(factor.constant, int):
            return other.times(factor.constant)
    raise _Unproved


def _may_wrap(form: _Linear, dtype: str) -> bool:
    """The proof is about whole numbers, but a mod's integers wrap."""
    if not isinstance(form.constant, int):
        return dtype != "int64"  # A bound is only used if its symbols cancel against the lengths.
    reach = _LONGEST - 1
    lowest = form.constant + reach * (min(form.per_query, 0) + min(form.per_key, 0))
    highest = form.constant + reach * (max(form.per_query, 0) + max(form.per_key, 0))
    limit = 2**31 if dtype == "int32" else 2**63
    return lowest < -limit or highest >= limit
