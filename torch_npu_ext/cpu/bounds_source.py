"""Renders a mask in interval arithmetic (csrc/bounds.h), to decide whole tiles at once."""

from torch_npu_ext.cpu.mod_source import scalar_expression
from torch_npu_ext.mods.graph import Node, needed_for
from torch_npu_ext.mods.lowering import LoweredMod
from torch_npu_ext.mods.operations import COMPARISONS, FLOATS, INDICES, INTEGERS

_ON_INTEGERS = frozenset(
    {"add", "sub", "mul", "neg", "abs", "minimum", "maximum", "floor_div", "remainder"}
)
_ON_BOOLS = frozenset({"and", "or", "not"})
_SIGNATURE = "static INLINE Bounds bounds(const Captures& c, const Box& box)"


def render_bounds(mask: LoweredMod) -> str:
    """A function that gives 0 or 1 for a box only if the mask has that value, with no fault."""
    nodes = mask.nodes
    floats = {n for n, node in enumerate(nodes) if node.dtype in FLOATS}
    outputs = [mask.result] if mask.fault is None else [mask.result, mask.fault]
    lines = []
    for n in needed_for(nodes, outputs, known=floats):
        node = nodes[n]
        if node.op == "load":
            lines.append(f"const auto line{n} = line_of(c.t{node.attr:d}, {{{_operands(node)}}});")
        bounds = _expression(nodes, n) if floats.isdisjoint(node.args) else _unknown(node)
        bounds = f"as_int32({bounds})" if node.dtype == "int32" else bounds
        lines.append(f"const Bounds n{n} = {bounds};")
    if mask.fault is not None:
        lines.append(f"if (n{mask.fault}.high) return kAnyBool;")
    lines.append(f"return n{mask.result};")
    return "\n  ".join([f"{_SIGNATURE} {{", *lines]) + "\n}"


def _operands(node: Node) -> str:
    return ", ".join(f"n{arg}" for arg in node.args)


def _unknown(node: Node) -> str:
    return "kAnyBool" if node.dtype == "bool" else "kAnyInteger"


def _expression(nodes: tuple[Node, ...], position: int) -> str:
    node = nodes[position]
    is_bool, args = node.dtype == "bool", _operands(node)
    if node.op in INDICES:
        return f"box.{node.op}"
    if node.op in ("constant", "size", "int"):
        return f"exactly({scalar_expression(node)})"
    if node.op in ("eq", "ne") and all(_is_integer_load(nodes[arg]) for arg in node.args):
        same = "bound_same(bound_eq({}), line{}, line{})".format(args, *node.args)
        return same if node.op == "eq" else f"bound_not({same})"
    if node.op in (*COMPARISONS, "where") or node.op in (_ON_BOOLS if is_bool else _ON_INTEGERS):
        return f"bound_{node.op}({args})"
    if node.op == "cast":
        value = args
    elif node.op == "load":
        value = f"bound_load(line{position}, {_unknown(node)})"
    else:
        return _unknown(node)
    return f"bound_ne({value}, exactly(0))" if is_bool else value


def _is_integer_load(node: Node) -> bool:
    return node.op == "load" and node.dtype in INTEGERS
