"""Renders lowered mods as Triton functions.

Only names from our own tables and numbers formatted here reach the source.

A value that varies along neither axis of a tile is a scalar, and one that varies along one axis
has one dimension. Ascend turns some operations into scalar loops, and those then stay short.
"""

import math
from collections.abc import Iterable, Sequence

from torch_npu_ext.mods.derivatives import differentiate
from torch_npu_ext.mods.graph import Node, dependencies, needed_for
from torch_npu_ext.mods.operations import COMPARISONS, FLOATS, INDICES
from torch_npu_ext.triton.spec import KernelSpec

_PRIMITIVES = ("exp", "exp2", "log", "log2", "sqrt", "erf", "sin", "cos", "floor", "ceil", "abs")
# templates/operations.jinja composes these from the primitives, which every target has.
_COMPOSED = (
    *("expm1", "log10", "log1p", "sigmoid", "erfc", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "trunc", "round"),
)
_ON_BOTH = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "where": "tl.where({}, {}, {})"}
ON_FLOATS = {
    **_ON_BOTH,
    **{op: f"tl.{op}({{}})" for op in _PRIMITIVES},
    **{op: f"op_{op}({{}})" for op in _COMPOSED},
    **{op: f"op_{op}({{}}, {{}})" for op in ("pow", "atan2", "fmod", "remainder", "floor_div")},
    **{op: f"tl.{op}({{}}, {{}}, tl.PropagateNan.ALL)" for op in ("minimum", "maximum")},
    "neg": "{} * -1.0",  # Triton's minus sign subtracts from 0, which loses the sign of a zero.
    "div": "{} / {}",
    "trunc_div": "op_trunc({} / {})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "detach": "{}",
    "round_bfloat16": "{}.to(tl.bfloat16).to(tl.float32)",
    "round_float16": "{}.to(tl.float16).to(tl.float32)",
}
# They also serve bools. Ascend's first compiler makes a scalar loop of a comparison of integers.
ON_INTEGERS = {
    **_ON_BOTH,
    **{op: ON_FLOATS[op].format(*["{}.to(tl.float32)"] * 2) for op in COMPARISONS},
    **{op: f"tl.{op}({{}}, {{}})" for op in ("minimum", "maximum")},
    **{
        op: f"integer_{op}({{}}, {{}})"
        for op in ("pow", "fmod", "remainder", "floor_div", "shift_left", "shift_right")
    },
    "neg": "-{}",
    "abs": "tl.abs({})",
    "trunc_div": "{} // {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "~{}",
}
_TYPES = {"bool": "tl.int1", "int32": "tl.int32", "int64": "tl.int32", "float32": "tl.float32"}
_ROWS, _COLUMNS = frozenset({"q_idx"}), frozenset({"kv_idx"})
_PAIRS = _ROWS | _COLUMNS
_WIDENED = {_ROWS: "[:, None]", _COLUMNS: "[None, :]"}
_INPUTS = (*INDICES, "score", "grad")


def capture_parameters(spec: KernelSpec) -> dict[str, str]:
    """The name and the annotation of each run-time value of the mods. A pointer has none."""
    found = {}
    for slot, tensor in enumerate(spec.program.tensors):
        found[f"t{slot}"] = ""
        for dim in range(tensor.rank):
            found[f"t{slot}_size{dim}"] = found[f"t{slot}_stride{dim}"] = "tl.int32"
    return found | {name: _TYPES[node.dtype] for name, node in captured_numbers(spec).items()}


def captured_numbers(spec: KernelSpec) -> dict[str, Node]:
    nodes = [node for mod in spec.mods if mod for node in mod.nodes if node.op in ("int", "float")]
    return {_number_name(node): node for node in nodes}


def _number_name(node: Node) -> str:
    return f"{node.op}{node.attr:d}"


def render_mods(spec: KernelSpec) -> str:
    """Up to five functions. Each returns a whole tile, or what broadcasts to one."""
    (score, mask), functions = spec.mods, []
    for mod, inputs in ((mask, INDICES), (score, ("score", *INDICES))):
        if mod:
            functions.append(_function(spec, mod.role, inputs, mod.nodes, mod.result))
        if mod and mod.fault is not None:
            functions.append(_function(spec, f"{mod.role}_fault", inputs, mod.nodes, mod.fault))
    if score:
        gradient, given = differentiate(score, ()), ("grad", "score", *INDICES)
        functions.append(_function(spec, "score_mod_grad", given, gradient.nodes, gradient.score))
    return "\n\n\n".join(functions)


def _function(
    spec: KernelSpec, name: str, inputs: Iterable[str], nodes: tuple[Node, ...], result: int
) -> str:
    renderer = _Renderer(spec, nodes)
    lines = [f"n{n} = {renderer.expression(n)}" for n in needed_for(nodes, [result])]
    lines.append(f"return {renderer.operand(result, _PAIRS)}")
    parameters = ", ".join([*inputs, *capture_parameters(spec)])
    return "\n    ".join([f"@triton.jit\ndef {name}({parameters}):", *lines])


class _Renderer:
    def __init__(self, spec: KernelSpec, nodes: tuple[Node, ...]) -> None:
        self._spec, self._nodes = spec, nodes
        self._axes: list[frozenset[str]] = []
        for node, varies in zip(nodes, dependencies(nodes), strict=True):
            is_tile = node.op in ("score", "grad") or any(
                self._axes[arg] == _PAIRS for arg in node.args
            )
            self._axes.append(_PAIRS if is_tile else varies & _PAIRS)

    def operand(self, position: int, axes: frozenset[str]) -> str:
        """The node, as an operand of one that varies along `axes`."""
        return f"n{position}{self._widening(position, axes)}"

    def _widening(self, position: int, axes: frozenset[str]) -> str:
        return _WIDENED.get(self._axes[position], "") if axes == _PAIRS else ""

    def expression(self, position: int) -> str:
        node, axes = self._nodes[position], self._axes[position]
        if node.op in _INPUTS:
            return node.op
        if node.op == "load":
            return self._load(node, axes)
        if not node.args:
            return _leaf(node)
        operands = [self.operand(arg, axes) for arg in node.args]
        source = self._nodes[node.args[-1]].dtype
        if node.op == "cast":
            return _converted(operands[0], source, node.dtype)
        return (ON_FLOATS if source in FLOATS else ON_INTEGERS)[node.op].format(*operands)

    def _load(self, node: Node, axes: frozenset[str]) -> str:
        slot, layout = node.attr, self._spec.tables[node.attr]
        varying = [dim for dim, index in enumerate(node.args) if self._axes[index]]
        # An index that is proved in range is guarded too. Lanes beyond the end of the call may hold
        # anything, and an edit that torch does not count can outdate the proof.
        clamped = [f"clamped(n{n}, t{slot:d}_size{dim})" for dim, n in enumerate(node.args)]
        fixed = [self._step(slot, d, at) for d, at in enumerate(clamped) if d not in varying]
        base = " + ".join([f"t{slot:d}", *fixed])
        if not varying:
            return self._decoded(f"tl.load({base})", node)
        if all(self._is_coordinate(node.args[dim]) for dim in varying):
            return self._decoded(self._block_copy(node, axes, base, varying), node)
        indices = {dim: clamped[dim] + self._widening(node.args[dim], axes) for dim in varying}
        dim = varying[0]
        if axes == _PAIRS and len(varying) == 1 and (room := layout.rooms[dim]):
            places = f"tl.arange(0, {room:d})"
            inside = f"{places} < t{slot:d}_size{dim}"
            row = f"tl.load({base} + {self._step(slot, dim, places)}, {inside}, 0)"
            table = _converted(self._decoded(row, node), node.dtype, "float32")
            return _converted(f"gathered({table}, {indices[dim]})", "float32", node.dtype)
        steps = " + ".join(self._step(slot, dim, index) for dim, index in indices.items())
        return self._decoded(f"tl.load({base} + ({steps}))", node)

    def _block_copy(self, node: Node, axes: frozenset[str], base: str, dims: Sequence[int]) -> str:
        slot, indices = node.attr, {dim: self.operand(node.args[dim], axes) for dim in dims}
        steps = " + ".join(self._step(slot, dim, index) for dim, index in indices.items())
        inside = " & ".join(
            f"({at} >= 0) & ({at} < t{slot:d}_size{dim})" for dim, at in indices.items()
        )
        return f"tl.load({base} + ({steps}), {inside}, 0)"

    def _step(self, slot: int, dim: int, index: str) -> str:
        is_unit = dim == self._spec.tables[slot].unit_dim
        return index if is_unit else f"{index} * t{slot:d}_stride{dim}"

    def _is_coordinate(self, position: int) -> bool:
        """Whether it is q_idx or kv_idx plus a scalar. A masked load at one is a block copy."""
        node = self._nodes[position]
        if node.op not in ("add", "sub"):
            return node.op in _PAIRS
        left, right = node.args
        if node.op == "add" and not self._axes[left]:
            left, right = right, left
        return not self._axes[right] and self._is_coordinate(left)

    def _decoded(self, raw: str, load: Node) -> str:
        """Bools and unsigned bytes are passed as int8, since Ascend lacks their types."""
        stored = self._spec.program.tensors[load.attr].dtype
        if stored == "bool":
            return f"({raw}.to(tl.float32) != 0)"
        value = f"{raw}.to({_TYPES[load.dtype]})"
        return f"({value} & 255)" if stored == "uint8" else value


def _leaf(node: Node) -> str:
    if node.op == "size":
        return "t{:d}_size{:d}".format(*node.attr)
    if node.op != "constant":
        return _number_name(node)
    if node.dtype in FLOATS:
        number = float(node.attr)
        text = repr(number) if math.isfinite(number) else f'float("{number}")'
    else:
        text = f"{int(node.attr):d}"
    return f"tl.full((), {text}, {_TYPES[node.dtype]})"


def _converted(value: str, source: str, dtype: str) -> str:
    if _TYPES[source] == _TYPES[dtype]:
        return value
    if dtype == "bool":
        return f"({value}.to(tl.float32) != 0)"
    if source == "bool":
        return f"tl.where({value}, 1, 0).to({_TYPES[dtype]})"
    return f"to_integer({value})" if source in FLOATS else f"{value}.to(tl.float32)"
