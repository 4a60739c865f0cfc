"""Finds the unrolled dot products of a query's row and a key's row in a lowered graph.

Where each node is an op over all pairs, one matrix product is far cheaper than such a sum.
"""

import functools
from typing import NamedTuple

from torch_npu_ext.mods.derivatives import ScoreGradient
from torch_npu_ext.mods.graph import Node, dependencies, needed_for
from torch_npu_ext.mods.lowering import LoweredMod
from torch_npu_ext.mods.operations import FLOATS

QUERY_AXIS, KEY_AXIS = 2, 3  # of [batches, heads, queries, keys]


class Factor(NamedTuple):
    """The `load` nodes of a row, which differ only in their index for the dimension `dim`.

    `unit` is the second of them. Its index there, times a position, is the index for that position.
    The row belongs to the queries or to the keys, as `axis` says.
    """

    loads: tuple[int, ...]
    unit: Node
    dim: int
    axis: int


class Product(NamedTuple):
    of_queries: Factor
    of_keys: Factor


class FactorGradient(NamedTuple):
    """The gradient of the row `own` is the node `grad` times the row `other`."""

    own: Factor
    other: Factor
    grad: int


class _Element(NamedTuple):
    load: int
    position: int
    dim: int
    row: tuple[object, ...]  # what all the elements of a row have in common


def _element(nodes: tuple[Node, ...], load: int) -> _Element | None:
    """Recognises the index that `lowering` gives to a position in a row."""
    node = nodes[load]
    for dim, index in enumerate(node.args if node.op == "load" else ()):
        if nodes[index].op == "where":
            failed, zero, position = nodes[index].args
            if nodes[zero].op == nodes[position].op == "constant" and nodes[zero].attr == 0:
                row = (node.attr, node.args[:dim], failed, node.args[dim + 1 :])
                return _Element(load, nodes[position].attr, dim, row)
    return None


def _factor(nodes: tuple[Node, ...], elements: tuple[_Element, ...], axis: int) -> Factor | None:
    first = elements[0]
    if any((each.row, each.position) != (first.row, n) for n, each in enumerate(elements)):
        return None
    return Factor(tuple(each.load for each in elements), nodes[elements[1].load], first.dim, axis)


@functools.lru_cache(maxsize=1024)
def products_in(nodes: tuple[Node, ...]) -> dict[int, Product]:
    """By the node that holds the sum. The first half of such a sum is a product too."""
    varies = dependencies(nodes)
    terms: dict[int, list[tuple[_Element, _Element]]] = {}
    found = {}
    for place, node in enumerate(nodes):
        if node.op == "mul" and node.dtype in FLOATS:
            for left, right in (node.args, node.args[::-1]):
                is_split = "kv_idx" not in varies[left] and "q_idx" not in varies[right]
                of_query, of_key = _element(nodes, left), _element(nodes, right)
                if of_query and of_key and is_split and "score" not in varies[place]:
                    terms[place] = [(of_query, of_key)]
        elif node.op == "add" and all(arg in terms for arg in node.args):
            pairs = terms[node.args[0]] + terms[node.args[1]]
            if len(set(pairs)) < len(pairs):
                continue  # Adding a sum to itself again and again would double the list each time.
            terms[place] = pairs
            lefts, rights = zip(*pairs, strict=True)
            queries, keys = _factor(nodes, lefts, QUERY_AXIS), _factor(nodes, rights, KEY_AXIS)
            if queries and keys:
                found[place] = Product(queries, keys)
    return found


def with_products(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """Each such sum becomes a `product` node, which takes the indices of its two rows."""
    changed = list(nodes)
    for place, product in products_in(nodes).items():
        indices = (*product.of_queries.unit.args, *product.of_keys.unit.args)
        changed[place] = Node("product", nodes[place].dtype, indices, product)
    return tuple(changed)


@functools.lru_cache(maxsize=1024)
def longest_row(mod: LoweredMod) -> int:
    """Of those that ordinary ops take value by value, with a temporary for each. At least 1."""
    if not mod.has_rows:
        return 1
    nodes = with_products(mod.nodes) if mod.role == "score_mod" else mod.nodes
    elements = (_element(nodes, place) for place in needed_for(nodes, [mod.result]))
    return 1 + max((element.position for element in elements if element), default=0)


@functools.lru_cache(maxsize=1024)
def factor_gradients(gradient: ScoreGradient) -> tuple[FactorGradient, ...]:
    """For the rows whose gradient comes from one product and from nothing else."""
    nodes, found = gradient.nodes, []
    shares = {load: nodes[grad] for load, grad in gradient.loads}
    for product in reversed(products_in(nodes).values()):  # A sum comes after its halves.
        for own, other in (product, product[::-1]):
            if (first := shares.get(own.loads[0])) is None or first.op != "mul":
                continue
            expected = [first._replace(args=(first.args[0], load)) for load in other.loads]
            if [shares.get(load) for load in own.loads] == expected:
                found.append(FactorGradient(own, other, first.args[0]))
                shares = {load: share for load, share in shares.items() if load not in own.loads}
    return tuple(found)
