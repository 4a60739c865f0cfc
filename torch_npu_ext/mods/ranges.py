"""Proves that the integers of a mod fit in 32 bits for one call.

Mods have torch's 64-bit semantics, but 32-bit lanes are several times faster.
"""

from collections.abc import Callable, Sequence

from torch_npu_ext.mods.graph import Node
from torch_npu_ext.mods.lowering import LoweredMod
from torch_npu_ext.mods.operations import INDICES, INTEGERS

Range = tuple[int, int]  # both ends included
INT32_MAX = 2**31 - 1
ANY = (-(2**63), 2**63 - 1)


def _magnitude(a: Range) -> int:
    return max(abs(a[0]), abs(a[1]))


def _around_zero(magnitude: int) -> Range:
    return -magnitude, magnitude


def _product(a: Range, b: Range) -> Range:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def _bitwise(a: Range, b: Range) -> Range:
    limit = 1 << max(_magnitude(a), _magnitude(b)).bit_length()
    return (0 if a[0] >= 0 and b[0] >= 0 else -limit), limit - 1


def _and(a: Range, b: Range) -> Range:
    ceilings = [operand[1] for operand in (a, b) if operand[0] >= 0]
    return (0, min(ceilings)) if ceilings else _bitwise(a, b)


def _quotient(a: Range, b: Range) -> Range:
    if b[0] > 0:
        return min(a[0] // b[0], 0), max(a[1] // b[0], 0)
    return _around_zero(_magnitude(a))


def _power(a: Range, b: Range) -> Range:
    return _around_zero(max(_magnitude(a), 1) ** max(b[1], 0)) if b[1] < 64 else ANY


_RULES: dict[str, Callable[..., Range]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": _product,
    "neg": lambda a: (-a[1], -a[0]),
    "not": lambda a: (~a[1], ~a[0]),
    "abs": lambda a: (0, _magnitude(a)),
    "pow": _power,
    "minimum": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "maximum": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "floor_div": _quotient,
    "trunc_div": _quotient,
    "remainder": lambda a, b: (min(b[0] + 1, 0), max(b[1] - 1, 0)),
    "fmod": lambda a, b: (min(a[0], 0), max(a[1], 0)),
    "and": _and,
    "or": _bitwise,
    "xor": _bitwise,
    "shift_left": lambda a, b: _product(a, (0, 1 << b[1])) if 0 <= b[1] < 32 else ANY,
    "shift_right": lambda a, b: _quotient(a, (1 << min(max(b[0], 0), 31),) * 2),
    "where": lambda c, a, b: (min(a[0], b[0]), max(a[1], b[1])),
    "cast": lambda a: a,
}


def range_of(op: str, operands: Sequence[Range]) -> Range:
    return _RULES[op](*operands)


def _is_small(bounds: Range) -> bool:
    return _magnitude(bounds) <= INT32_MAX


def ranges_of(nodes: Sequence[Node], leaf_range: Callable[[Node], Range]) -> list[Range]:
    """Bounds on each node. One that may not fit in 32 bits, or is a float, gets ANY."""
    ranges: list[Range] = []
    for node in nodes:
        if node.dtype not in INTEGERS:
            ranges.append((0, 1) if node.dtype == "bool" else ANY)
            continue
        if node.op in _RULES:
            bounds = range_of(node.op, [ranges[arg] for arg in node.args])
        else:
            bounds = (node.attr, node.attr) if node.op == "constant" else leaf_range(node)
        ranges.append(bounds if _is_small(bounds) else ANY)
    return ranges


def fits_int32(
    mod: LoweredMod,
    extents: tuple[int, int, int, int],
    ints: tuple[int, ...],
    shapes: tuple[tuple[int, ...], ...],
    contents: tuple[Range, ...],
) -> bool:
    """`extents` bound the four indices; `shapes` and `contents` describe the captured tensors."""

    def leaf_range(node: Node) -> Range:
        if node.op in INDICES:
            return 0, extents[INDICES.index(node.op)]
        if node.op == "load":
            return contents[node.attr]
        number = ints[node.attr] if node.op == "int" else shapes[node.attr[0]][node.attr[1]]
        return number, number

    return _all_fit(mod, leaf_range)


def int32_limit(mod: LoweredMod) -> int:
    """Its integers fit if no index, size, number or element has a greater magnitude than this."""

    def fits(limit: int) -> bool:
        def leaf_range(node: Node) -> Range:
            return _around_zero(limit) if node.op in ("load", "int") else (0, limit)

        return _all_fit(mod, leaf_range)

    return next(filter(fits, (1 << bits for bits in (28, 24, 20, 15, 12))), 0)


def _all_fit(mod: LoweredMod, leaf_range: Callable[[Node], Range]) -> bool:
    bounded = zip(mod.nodes, ranges_of(mod.nodes, leaf_range), strict=True)
    return all(bounds != ANY for node, bounds in bounded if node.dtype in INTEGERS)
