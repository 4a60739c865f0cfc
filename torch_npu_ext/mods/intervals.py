"""Proves that each query sees one run of keys, in time and memory that are linear in the lengths.

Whatever depends on the query alone, or on the key alone, is evaluated for every position. That
covers ids, offsets and padding however they are looked up. The comparisons and the logic that join
the two sides then narrow each query's run, one condition at a time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.mods import runs
from torch_npu_ext.mods.graph import Captures, dependencies, needed_for
from torch_npu_ext.mods.lowering import LoweredMod
from torch_npu_ext.mods.operations import COMPARISONS, INTEGERS
from torch_npu_ext.mods.runs import Intervals, NotOneRun
from torch_npu_ext.mods.torch_renderer import TorchRenderer

_BOTH_SIDES = frozenset({"q_idx", "kv_idx"})
_LOGIC = frozenset({"and", "or", "not", "where", *COMPARISONS})
_ARITHMETIC = frozenset({"add", "sub", "neg", "cast", "abs", "minimum", "maximum"})
# These bound the proof's time. A mask beyond them is evaluated pair by pair.
_MAX_STEPS, _MAX_JOINING_NODES, _MAX_SUMS = 1024, 160, 16
# Sums stay far enough below 2**63 that `runs` can add up their steps.
_LIMITS = {"int32": 2**31, "int64": 2**40}

_Narrowing = Callable[[Intervals], Intervals]


class _Sum(NamedTuple):
    of_query: Tensor
    of_key: Tensor


class _Extreme(NamedTuple):
    is_maximum: bool
    left: "_Integer"
    right: "_Integer"


_Integer = _Sum | _Extreme


@functools.lru_cache(maxsize=1024)
def may_be_intervals(mask: LoweredMod) -> bool:
    """Whether the proof can follow the graph. If not, its tables are not worth reading."""
    varies = dependencies(mask.nodes)
    needed = needed_for(mask.nodes, [mask.result])
    joining = [mask.nodes[at] for at in needed if varies[at] >= _BOTH_SIDES]
    return (
        "head" not in mask.varies_with
        and len(joining) <= _MAX_JOINING_NODES
        and all(
            node.op in _LOGIC
            if node.dtype == "bool"
            else node.op in _ARITHMETIC and mask.nodes[node.args[0]].dtype in INTEGERS
            for node in joining
        )
        and all(node.dtype in (*INTEGERS, "bool") for node in joining)
    )


def prove_intervals(
    mask: LoweredMod, captures: Captures, batches: int, queries: int, keys: int
) -> Intervals | None:
    """Takes the mask's tables on the CPU. None also if a lookup or a division fails anywhere."""
    if not may_be_intervals(mask):
        return None
    batches = batches if "batch" in mask.varies_with else 1
    try:
        prover = _Prover(mask, captures, batches, queries, keys)
        first = torch.zeros(batches, queries, dtype=torch.int64, device="cpu")
        return prover.narrowed(mask.result, True, Intervals(first, first + keys))
    except NotOneRun:
        return None


class _Prover:
    def __init__(
        self, mask: LoweredMod, captures: Captures, batches: int, queries: int, keys: int
    ) -> None:
        self._nodes, self._varies = mask.nodes, dependencies(mask.nodes)
        self._shapes = {"q_idx": (batches, queries), "kv_idx": (batches, keys)}
        self._steps = 0
        self._integers: dict[int, _Integer] = {}
        needed = needed_for(mask.nodes, [mask.result])
        used = {mask.result}.union(*(mask.nodes[at].args for at in needed if self._joins(at)))
        one_sided = [at for at in used if not self._joins(at)]
        failures = [check.failed for check in mask.checks]
        indices = {
            "batch": torch.arange(batches, device="cpu")[:, None],
            "q_idx": torch.arange(queries, device="cpu"),
            "kv_idx": torch.arange(keys, device="cpu"),
        }
        renderer = TorchRenderer(captures, torch.device("cpu"))
        values = renderer.evaluate(mask.nodes, [*one_sided, *failures], indices)
        if any(failed.any() for failed in values[len(one_sided) :]):
            raise NotOneRun  # Evaluating the mask will tell whether that matters, and where.
        self._values = {
            at: value.expand(self._shapes[self._side(at)])
            for at, value in zip(one_sided, values, strict=False)
        }

    def _joins(self, position: int) -> bool:
        return self._varies[position] >= _BOTH_SIDES

    def _side(self, position: int) -> str:
        return "kv_idx" if "kv_idx" in self._varies[position] else "q_idx"

    def narrowed(self, position: int, wanted: bool, within: Intervals) -> Intervals:
        """The keys of `within` at which this bool has the value `wanted`."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise NotOneRun
        node = self._nodes[position]
        if position in self._values:
            holds = self._values[position] == wanted
            pick = runs.marked_keys if self._side(position) == "kv_idx" else runs.marked_queries
            return pick(holds, within)
        if node.op in COMPARISONS:
            return self._compared(node.op, *node.args, wanted=wanted, within=within)
        if node.op == "not":
            return self.narrowed(node.args[0], not wanted, within)
        if node.op == "where":
            condition, *choices = node.args
            cases = [
                functools.partial(_all_of, [self._as(condition, side), self._as(choice, wanted)])
                for side, choice in zip((True, False), choices, strict=True)
            ]
            return _any_of(cases, within)
        join = _all_of if (node.op == "and") == wanted else _any_of
        return join([self._as(at, wanted) for at in self._operands(position)], within)

    def _as(self, position: int, wanted: bool) -> _Narrowing:
        return functools.partial(self.narrowed, position, wanted)

    def _operands(self, position: int) -> list[int]:
        """Those of a chain of `&`, or of `|`, however it is bracketed."""
        op, found = self._nodes[position].op, {position}
        for at in range(position, -1, -1):
            if at in found and self._nodes[at].op == op and self._joins(at):
                found = found - {at} | set(self._nodes[at].args)
        return sorted(found)

    def _compared(self, op: str, *args: int, wanted: bool, within: Intervals) -> Intervals:
        left, right = args
        if self._joins(left) or self._joins(right):
            difference = _added(self._integer(left), _negated(self._integer(right)))
        else:
            # Ranks compare as the values do, be those floats or hashes.
            ranks = runs.ranks(self._values[left], self._values[right])
            difference = _added(self._sum(left, ranks[0]), _negated(self._sum(right, ranks[1])))
        if op in ("lt", "le"):
            limit = -1 if op == "lt" else 0
            if wanted:
                return _at_most(difference, limit, within)
            return _at_most(_negated(difference), -limit - 1, within)
        if isinstance(difference, _Sum):
            equal = runs.equal_keys(difference.of_key, -difference.of_query, within)
        else:
            equal = _at_most(_Extreme(True, difference, _negated(difference)), 0, within)
        return equal if (op == "eq") == wanted else runs.without(equal, within)

    def _sum(self, position: int, value: Tensor) -> _Sum:
        side = self._side(position)
        return _Sum(
            *(
                value.long() if name == side else value.new_zeros(shape, dtype=torch.int64)
                for name, shape in self._shapes.items()
            )
        )

    def _integer(self, position: int) -> _Integer:
        if position not in self._integers:
            value = self._computed(position)
            sums = _sums_in(value)
            # The proof is about whole numbers, but a mod's integers wrap.
            limit = _LIMITS[self._nodes[position].dtype]
            if len(sums) > _MAX_SUMS or any(sum(map(_magnitude, s)) >= limit for s in sums):
                raise NotOneRun
            self._integers[position] = value
        return self._integers[position]

    def _computed(self, position: int) -> _Integer:
        if position in self._values:
            return self._sum(position, self._values[position])
        node = self._nodes[position]
        x, *others = map(self._integer, node.args)
        if node.op in ("add", "sub"):
            return _added(x, others[0] if node.op == "add" else _negated(others[0]))
        if node.op in ("minimum", "maximum"):
            return _Extreme(node.op == "maximum", x, others[0])
        if node.op == "abs":
            return _Extreme(True, x, _negated(x))
        return _negated(x) if node.op == "neg" else x


def _magnitude(values: Tensor) -> int:
    return max(-int(values.min()), int(values.max()))


def _sums_in(value: _Integer) -> list[_Sum]:
    return [value] if isinstance(value, _Sum) else _sums_in(value.left) + _sums_in(value.right)


def _negated(value: _Integer) -> _Integer:
    if isinstance(value, _Sum):
        return _Sum(-value.of_query, -value.of_key)
    return _Extreme(not value.is_maximum, _negated(value.left), _negated(value.right))


def _added(x: _Integer, y: _Integer) -> _Integer:
    if isinstance(x, _Extreme):
        return _Extreme(x.is_maximum, _added(x.left, y), _added(x.right, y))
    if isinstance(y, _Extreme):
        return _added(y, x)
    return _Sum(x.of_query + y.of_query, x.of_key + y.of_key)


def _at_most(value: _Integer, limit: int, within: Intervals) -> Intervals:
    if isinstance(value, _Sum):
        return runs.keys_at_most(value.of_key, limit - value.of_query, within)
    parts = [functools.partial(_at_most, part, limit) for part in (value.left, value.right)]
    return (_all_of if value.is_maximum else _any_of)(parts, within)


def _all_of(steps: Sequence[_Narrowing], start: Intervals) -> Intervals:
    """A step that fails may succeed after the others, as padding does inside one document."""
    while steps:
        deferred = []
        for step in steps:
            try:
                start = step(start)
            except NotOneRun:
                deferred.append(step)
        if len(deferred) == len(steps):
            raise NotOneRun
        steps = deferred
    return start


def _any_of(conditions: Sequence[_Narrowing], within: Intervals) -> Intervals:
    first, *others = (condition(within) for condition in conditions)
    return _all_of([functools.partial(runs.union, other) for other in others], first)
