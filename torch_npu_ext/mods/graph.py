"""Typed graphs of scalar operations, and the captured values that they read."""

import functools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from torch_npu_ext.mods.operations import INDICES

MAX_OPERATIONS = 2048
MAX_TENSOR_RANK = 8
MAX_ROW_SIZE = 128


class Node(NamedTuple):
    """One operation. `args` are the positions of earlier nodes.

    `attr` is the value of a `constant`, and the position among the captures for an `int`, a
    `float` or a `lookup`.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    attr: Any = None


Graph = tuple[Node, ...]  # The last node is the result.


class TensorType(NamedTuple):
    dtype: str
    rank: int


@dataclass(frozen=True, eq=False)
class Program:
    """The mods of one call. Compared by identity, so that the caches keyed on it are cheap."""

    score: Graph | None
    mask: Graph | None
    tensors: tuple[TensorType, ...]
    int_count: int
    float_count: int


class Captures(NamedTuple):
    """The run-time values behind a program."""

    tensors: Sequence[Tensor]
    ints: Sequence[int]
    floats: Sequence[float]


def needed_for(
    nodes: Sequence[Node], outputs: Iterable[int], known: Container[int] = ()
) -> list[int]:
    """The nodes to evaluate, in order, to get `outputs` when those in `known` are at hand."""
    needed: set[int] = set()
    pending = list(outputs)
    while pending:
        position = pending.pop()
        if position not in needed and position not in known:
            needed.add(position)
            pending += nodes[position].args
    return sorted(needed)


@functools.lru_cache(maxsize=1024)
def dependencies(nodes: tuple[Node, ...]) -> tuple[frozenset[str], ...]:
    """For each node, which of the mod's arguments it varies with."""
    found: list[frozenset[str]] = []
    for node in nodes:
        own = [node.op] if node.op in (*INDICES, "score") else []
        found.append(frozenset(own).union(*(found[arg] for arg in node.args)))
    return tuple(found)


def pruned(nodes: Sequence[Node], result: int) -> Graph:
    """The graph that computes `result` and nothing else."""
    moved = {old: new for new, old in enumerate(needed_for(nodes, [result]))}
    return tuple(
        nodes[old]._replace(args=tuple(moved[arg] for arg in nodes[old].args)) for old in moved
    )
