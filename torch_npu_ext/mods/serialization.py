"""The string form of a program, which travels inside exported programs (see docs/format.md).

A string may come from anywhere, so `parse` accepts only names from our own tables and numbers
in range. Renderers can then trust a Program.
"""

import functools
import json
import math
from typing import Any

from torch_npu_ext.mods.graph import (
    MAX_OPERATIONS,
    MAX_TENSOR_RANK,
    Graph,
    Node,
    Program,
    TensorType,
)
from torch_npu_ext.mods.operations import (
    COMPARISONS,
    DTYPES,
    ELEMENT_TYPES,
    FLOATS,
    INDICES,
    POINTWISE,
)

FORMAT_VERSION = 1
MAX_CHARACTERS = 1 << 20
_FIELDS = {"version", "tensors", "ints", "floats", "score", "mask"}
_OPERATIONS = {"score", "int", "float", "constant", "lookup", "cast", "where", *INDICES, *POINTWISE}


def serialize(program: Program) -> str:
    fields = {
        "version": FORMAT_VERSION,
        "tensors": program.tensors,
        "ints": program.int_count,
        "floats": program.float_count,
        "score": program.score,
        "mask": program.mask,
    }
    return json.dumps(fields, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    _require(len(text) <= MAX_CHARACTERS, f"it is longer than {MAX_CHARACTERS} characters")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(f"it is not JSON ({error})") from None
    _require(isinstance(fields, dict) and "version" in fields, "it has no format version")
    if type(fields["version"]) is not int or fields["version"] != FORMAT_VERSION:
        raise ValueError(
            f"flex_attention: mods has format version {fields['version']!r}, but this release "
            f"reads version {FORMAT_VERSION}. Upgrade torch_npu_ext, or export the program again."
        )
    _require(set(fields) == _FIELDS, f"its fields are {sorted(fields)}, not {sorted(_FIELDS)}")
    for count in ("ints", "floats"):
        _require(_is_below(fields[count], MAX_CHARACTERS), f"{count} is {fields[count]!r}")
    _require(isinstance(fields["tensors"], list), "tensors is not a list")
    tensors = tuple(_tensor_type(entry) for entry in fields["tensors"])
    header = Program(None, None, tensors, fields["ints"], fields["floats"])
    score, mask = _graph("score", fields["score"], header), _graph("mask", fields["mask"], header)
    return Program(score, mask, tensors, header.int_count, header.float_count)


def _invalid(reason: str) -> ValueError:
    return ValueError(
        f"flex_attention: mods is not a valid graph: {reason}. "
        "Call torch_npu_ext.flex_attention, which writes this string, or export the program again."
    )


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise _invalid(reason)


def _is_below(value: Any, limit: int) -> bool:
    return type(value) is int and 0 <= value < limit


def _tensor_type(entry: Any) -> TensorType:
    match entry:
        case [str(dtype), rank] if dtype in ELEMENT_TYPES and _is_below(rank, MAX_TENSOR_RANK + 1):
            return TensorType(dtype, rank)
    raise _invalid(f"{entry!r} is not the dtype and rank of a tensor")


def _graph(kind: str, entries: Any, header: Program) -> Graph | None:
    if entries is None:
        return None
    _require(
        isinstance(entries, list) and 0 < len(entries) <= MAX_OPERATIONS,
        f"{kind} is not a list of 1 to {MAX_OPERATIONS} operations",
    )
    nodes: list[Node] = []
    for entry in entries:
        match entry:
            case [str(op), str(dtype), list(args), attr] if (
                dtype in DTYPES
                and all(_is_below(arg, len(nodes)) for arg in args)
                and (op != "score" or kind == "score")
                and _is_well_typed(op, dtype, [nodes[arg].dtype for arg in args], attr, header)
            ):
                nodes.append(Node(op, dtype, tuple(args), attr))
            case [str(op), str(), list(), _] if op not in _OPERATIONS:
                raise ValueError(
                    f"flex_attention: operation {len(nodes)} of {kind} is {op!r}, which this "
                    "release does not know. Upgrade torch_npu_ext, or export the program again."
                )
            case _:
                raise _invalid(f"operation {len(nodes)} of {kind} is {entry!r}")
    result = nodes[-1].dtype
    _require(result in FLOATS if kind == "score" else result == "bool", f"{kind} gives {result}")
    _require(
        all(node.dtype == result for node in nodes if node.op == "score"),
        "score does not give the dtype that it takes",
    )
    return tuple(nodes)


def _is_well_typed(op: str, dtype: str, operands: list[str], attr: Any, header: Program) -> bool:
    match op:
        case "int":
            return dtype == "int64" and not operands and _is_below(attr, header.int_count)
        case "float":
            return dtype in FLOATS and not operands and _is_below(attr, header.float_count)
        case "constant":
            is_float = dtype in FLOATS and type(attr) is float and math.isfinite(attr)
            return not operands and (is_float or _is_below(attr, 2))
        case "lookup":
            if not _is_below(attr, len(header.tensors)):
                return False
            tensor = header.tensors[attr]
            return dtype == ELEMENT_TYPES[tensor.dtype] and operands == ["int64"] * tensor.rank
        case _ if attr is not None:
            return False
        case "score":
            return dtype in FLOATS and not operands
        case _ if op in INDICES:
            return dtype == "int64" and not operands
        case "cast":
            return len(operands) == 1
        case "where":
            return operands == ["bool", dtype, dtype]
        case _ if op in POINTWISE and operands:
            arity, dtypes = POINTWISE[op]
            result = "bool" if op in COMPARISONS else operands[0]
            return operands == operands[:1] * arity and operands[0] in dtypes and dtype == result
    return False
