"""A GE graph as plain Python values, copied out of torchair's protobuf."""

import math
from typing import Any, NamedTuple

import torch

from torch_npu_ext.sim.ge.dtypes import torch_dtype

# Notes for GE's layout passes. Like the attributes that start with "_", they change no value.
_HINTS = frozenset({"input_layout_info", "output_layout_info"})
_KINDS = {"i": "Int", "f": "Float", "b": "Bool", "s": "String", "dt": "Type"}


class Edge(NamedTuple):
    """One output of a node."""

    node: str
    output: int

    def __str__(self) -> str:
        return f"{self.node}:{self.output}"


class Value(NamedTuple):
    """An attribute's value, with its kind as REG_OP spells it. An empty list's kind is "List"."""

    kind: str
    content: Any


class Declared(NamedTuple):
    """A graph input or output. A size of -1 is any size, and the shape (-2,) is any shape."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    on_host: bool = False

    def fits(self, shape: torch.Size) -> bool:
        return self.shape == (-2,) or (
            len(shape) == len(self.shape)
            and all(wanted in (-1, size) for wanted, size in zip(self.shape, shape, strict=True))
        )

    def __str__(self) -> str:
        return describe(self.dtype, self.shape)


class Node(NamedTuple):
    name: str
    op_type: str
    inputs: list[tuple[str, Edge | None]]
    after: list[str]  # control edges
    outputs: list[str]
    attributes: dict[str, Value]
    is_kept: bool  # even if no output needs it


class Graph(NamedTuple):
    name: str
    nodes: dict[str, Node]
    inputs: dict[str, Declared]  # by node name, in the order of the arguments
    outputs: list[Declared]
    sink: Node


def describe(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def read_graph(proto: Any) -> Graph:
    nodes = {op.name: _read_node(op) for op in proto.op}
    if len(nodes) != len(proto.op):
        raise RuntimeError(f"GE graph {proto.name} gives one name to several nodes.")
    sinks = [op for op in proto.op if op.type == "NetOutput"]
    if len(sinks) != 1:
        raise RuntimeError(f"GE graph {proto.name} has {len(sinks)} NetOutput nodes, not one.")
    inputs = {}
    data = (op for op in proto.op if op.type in ("Data", "RefData"))
    for op in sorted(data, key=lambda op: op.attr["index"].i):
        desc = op.output_desc[0]
        inputs[op.name] = Declared(
            _dtype_of(desc), tuple(desc.shape.dim), desc.device_type == "CPU"
        )
    outputs = [
        Declared(torch_dtype(code), tuple(desc.shape.dim))
        for code, desc in zip(proto.attr["_output_dtypes"].list.i, sinks[0].input_desc, strict=True)
    ]
    return Graph(proto.name, nodes, inputs, outputs, nodes[sinks[0].name])


def _read_node(op: Any) -> Node:
    edges: list[Edge | None] = []
    after = []
    for source in op.input:
        node, _, output = source.rpartition(":")
        if output == "-1":
            after.append(node)
        else:
            edges.append(Edge(node, int(output)) if source else None)
    # A Data node describes an input that has no edge.
    inputs = [(desc.name, edge) for desc, edge in zip(op.input_desc, edges, strict=False)]
    attributes = {
        name: _read_value(op.attr[name])
        for name in sorted(op.attr)
        # Merely reading a protobuf map makes an entry, which holds no value.
        if not name.startswith("_") and name not in _HINTS and op.attr[name].WhichOneof("value")
    }
    outputs = [desc.name for desc in op.output_desc]
    is_kept = "_force_skip_prune" in op.attr and op.attr["_force_skip_prune"].b
    return Node(op.name, op.type, inputs, after, outputs, attributes, is_kept)


def _read_value(attribute: Any) -> Value:
    field = attribute.WhichOneof("value")
    content = getattr(attribute, field)
    if field in _KINDS:
        return Value(_KINDS[field], content.decode() if field == "s" else content)
    if field == "t":
        return Value("Tensor", _read_tensor(content))
    if field == "list_list_int":
        return Value("ListListInt", [list(inner.list_i) for inner in content.list_list_i])
    if field == "list":
        for member, kind in _KINDS.items():
            if items := list(getattr(content, member)):
                return Value(f"List{kind}", [s.decode() for s in items] if member == "s" else items)
        return Value("List", [])
    raise NotImplementedError(f"GE attributes of the type {field} are not simulated.")


def _read_tensor(tensor: Any) -> torch.Tensor:
    dtype, shape = _dtype_of(tensor.desc), tuple(tensor.desc.shape.dim)
    if math.prod(shape) == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(tensor.data), dtype=dtype, count=math.prod(shape)).view(shape)


def _dtype_of(desc: Any) -> torch.dtype:
    # Descriptors number the types differently from attributes, so go by the name.
    names = desc.DESCRIPTOR.fields_by_name["dtype"].enum_type.values_by_number
    return torch_dtype(names[desc.dtype].name)
