"""Renders a mask in interval arithmetic (csrc/bounds.h), to decide whole tiles at once."""

from torch_npu_ext.cpu.mod_source import scalar_expression
from torch_npu_ext.mods.graph import Node, needed_for
from torch_npu_ext.mods.lowering import LoweredMod
from torch_npu_ext.mods.operations import COMPARISONS, FLOATS, INDICES

_ON_INTEGERS = frozenset(
    {"add", "sub", "mul", "neg", "abs", "minimum", "maximum", "floor_div", "remainder"}
)
_ON_BOOLS = frozenset({"and", "or", "not"})
_SIGNATURE = "static INLINE Bounds bounds(const Captures& c, const Box& box)"


def render_bounds(mask: LoweredMod, integers_fit_32_bits: bool) -> str:
    """A function that gives 0 or 1 for a box only if the mask has that value, with no fault."""
    if not integers_fit_32_bits and mask.nodes[mask.result].op != "constant":
        return f"{_SIGNATURE} {{ return kAnyBool; }}"
    nodes = mask.nodes
    floats = {n for n, node in enumerate(nodes) if node.dtype in FLOATS}
    outputs = [mask.result] if mask.fault is None else [mask.result, mask.fault]
    lines = [
        f"const Bounds n{n} = {_expression(nodes[n], floats)};"
        for n in needed_for(nodes, outputs, known=floats)
    ]
    if mask.fault is not None:
        lines.append(f"if (n{mask.fault}.high) return kAnyBool;")
    lines.append(f"return n{mask.result};")
    return "\n  ".join([f"{_SIGNATURE} {{", *lines]) + "\n}"


def _expression(node: Node, floats: set[int]) -> str:
    is_bool = node.dtype == "bool"
    unknown = "kAnyBool" if is_bool else "kAnyInteger"
    args = ", ".join(f"n{arg}" for arg in node.args)
    if not floats.isdisjoint(node.args):
        return unknown
    if node.op in INDICES:
        return f"box.{node.op}"
    if node.op in ("constant", "size", "int"):
        return f"exactly({scalar_expression(node)})"
    if node.op in (*COMPARISONS, "where") or node.op in (_ON_BOOLS if is_bool else _ON_INTEGERS):
        return f"bound_{node.op}({args})"
    if node.op == "cast":
        value = args
    elif node.op == "load":
        value = f"bound_load(c.t{node.attr:d}, {{{args}}}, {unknown})"
    else:
        return unknown
    return f"bound_ne({value}, exactly(0))" if is_bool else value
