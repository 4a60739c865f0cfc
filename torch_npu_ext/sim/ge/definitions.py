"""GE's op definitions, read from the REG_OP text that the installed torchair's wrappers quote."""

import ast
import functools
import importlib
import inspect
import re
from typing import Any, NamedTuple

import numpy
import torch

from torch_npu_ext.sim.ge.amendments import EXTRA_CLAUSES, EXTRA_DTYPES
from torch_npu_ext.sim.ge.dtypes import BY_NAME, CODES, FAMILIES

_WRAPPER_MODULES = (
    "torchair._ge_concrete_graph.auto_generated_ge_raw_ops",
    "torchair.ge._ge_graph",
)
# The quotes are edited by hand and their brackets vary, so a clause runs up to the next one.
_CLAUSE = re.compile(r"\.([A-Z_]+)\(\s*(\w+)\s*,?(.*?)\)\s*(?=\.[A-Z_]+\(|\Z)", re.DOTALL)
_added: dict[str, str] = {}


class Port(NamedTuple):
    """An input or output. `kind` is "required", "optional" or "dynamic"."""

    name: str
    kind: str
    dtypes: frozenset[torch.dtype]


class Attribute(NamedTuple):
    """`kind` is as REG_OP spells it, such as ListInt. A required attribute's default is None."""

    kind: str
    default: Any


class Definition(NamedTuple):
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    attributes: dict[str, Attribute]


@functools.cache
def _quotes() -> dict[str, str]:
    # From the source files, since `python -OO` drops docstrings.
    quotes: dict[str, str] = {}
    for module in _WRAPPER_MODULES:
        with open(inspect.getfile(importlib.import_module(module)), encoding="utf-8") as source:
            quotes.update(re.findall(r'REG_OP\((\w+)\)([^"]*(?:"(?!"")[^"]*)*)', source.read()))
    return quotes


def add_definition(op_type: str, text: str) -> None:
    """`text` is the op's REG_OP, as in its header."""
    found = re.search(rf"REG_OP\({re.escape(op_type)}\)(.*?)(?:\.OP_END_\w+\(|\Z)", text, re.DOTALL)
    if found is None:
        raise ValueError(f"The definition of the GE op {op_type} lacks REG_OP({op_type}).")
    _added[op_type] = found[1]
    find_definition.cache_clear()


@functools.cache
def find_definition(op_type: str) -> Definition | None:
    quote = _added.get(op_type) or _quotes().get(op_type)
    if quote is None:
        return None
    clauses = _CLAUSE.findall(quote.replace("\\n", "") + EXTRA_CLAUSES.get(op_type, ""))
    named_lists = {name: rest for keyword, name, rest in clauses if keyword == "DATATYPE"}
    definition = Definition({}, {}, {})
    for keyword, name, rest in clauses:
        prefix, _, role = keyword.rpartition("_")
        if role in ("INPUT", "OUTPUT"):
            dtypes = _parse_dtypes(named_lists.get(rest.strip(' "'), rest))
            dtypes |= _extra_dtypes(op_type, name)
            ports = definition.inputs if role == "INPUT" else definition.outputs
            ports[name] = Port(name, prefix.lower() or "required", dtypes)
        elif role in ("ATTR", "ATRR"):  # both spellings occur
            kind, _, default = (part.strip() for part in rest.partition(","))
            kind = kind[0].upper() + kind[1:]
            definition.attributes[name] = Attribute(
                kind, None if prefix == "REQUIRED" else _parse_default(kind, default)
            )
    return definition


def _parse_dtypes(text: str) -> frozenset[torch.dtype]:
    if text.strip().startswith('"'):  # a type variable whose list is not quoted
        return FAMILIES["ALL"]
    words = re.findall(r"\w+", text)
    listed = frozenset(BY_NAME[word] for word in words if word in BY_NAME)
    return listed.union(*(FAMILIES[word] for word in words if word in FAMILIES))


def _extra_dtypes(op_type: str, port: str) -> set[torch.dtype]:
    return {dtype for dtype, ops in EXTRA_DTYPES.items() if port in ops.get(op_type, "").split()}


def _parse_default(kind: str, text: str) -> Any:
    """Reads a C++ literal. One that is an expression stays text, and so equals no given value."""
    spelled = text.replace("{", "[").replace("}", "]")
    if "String" not in kind:
        spelled = re.sub(r"(?<=[\d.])f\b", "", spelled)
        spelled = spelled.replace("true", "True").replace("false", "False")
        spelled = re.sub(r"(?:ge::)?(DT_\w+)", lambda m: str(CODES.get(m[1], m[1])), spelled)
    try:
        value = ast.literal_eval(spelled)
    except (SyntaxError, ValueError):
        return text
    if kind == "Float":
        return float(numpy.float32(value))  # as a graph stores it
    return bool(value) if kind == "Bool" else value
