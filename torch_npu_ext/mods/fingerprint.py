"""Lists all that a mod can read, so that an equal list proves that it would record the same graph.

A tensor is listed by its metadata. That the mod reads no more of it is for `watching` to show.
"""

import functools
import math
import operator
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.mods import reductions, vocabulary  # noqa: F401  (they fill the tables)
from torch_npu_ext.mods.bytecode import Read, reads_of
from torch_npu_ext.mods.recording import MEANING_OF_FUNCTION, MEANING_OF_NAME
from torch_npu_ext.mods.watching import METADATA

# This also ends the walk of a function or a list that refers to itself.
_MAX_ENTRIES = 256
_MAX_CODES = 1024

# On every value that can be listed, these lead to nothing that changes or is changed.
_ATTRIBUTES = frozenset((*MEANING_OF_NAME, *METADATA))
_BY_EQUALITY = frozenset((int, bool, str, type(None), torch.dtype, torch.device))
_SEQUENCES = frozenset((tuple, list, torch.Size))
_TENSORS = frozenset((Tensor, torch.nn.Parameter))
_KINDS = frozenset((*_BY_EQUALITY, *_SEQUENCES, *_TENSORS, float))
_PLAIN_LOOKUPS = (object.__getattribute__, SimpleNamespace.__getattribute__)
_PARAMETER_OR_BUFFER = torch.nn.Module.__getattr__
# By their ids, since a user's object may claim to equal one.
_PURE_FUNCTIONS = {
    id(function): function
    for function in (
        *(abs, min, max, sum, pow, round, len, range, zip, enumerate, reversed),
        *(bool, int, float, tuple, list, torch.finfo, torch.iinfo, functools.reduce),
        *(operator.and_, operator.or_, operator.add, operator.mul),
        *(each for each in vars(math).values() if type(each) is BuiltinFunctionType),
        *MEANING_OF_FUNCTION,
    )
}


class Unlisted(Exception):
    """The mod may read something that cannot be listed, or have an effect."""


class _Code:
    """Stands for a code object, whose own hash is slow. Holding it keeps its id from reuse."""

    __slots__ = ("code", "reads")

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.reads: tuple[Read, ...] | None = None
        if (found := reads_of(code)) is not None and found.attributes <= _ATTRIBUTES:
            self.reads = found.variables


_codes: dict[int, _Code] = {}


def add_value(value: Any, entries: list[Any], seen: list[Any]) -> None:
    """Appends hashable entries that keep no tensor or closure alive. `seen` collects those.

    A value's first entries decide how many follow, so different values never give equal lists.
    """
    kind = type(value)
    if kind is FunctionType and id(value) not in _PURE_FUNCTIONS:
        _add_function(value, entries, seen)
    elif kind in _BY_EQUALITY:
        entries += kind, value
    elif kind is float and value == value:
        entries += kind, value or str(value)  # 0.0 equals -0.0.
    elif kind in _TENSORS and not value.is_nested and _hides_no_method(value):
        entries += kind, _place(value, seen), value.dtype, value.shape, value.device
    elif id(value) in _PURE_FUNCTIONS:
        entries.append(id(value))
    elif kind in _SEQUENCES:
        entries += kind, len(value)
        _add_each(value, entries, seen)
    elif kind is functools.partial and _hides_no_method(value):
        entries.append(kind)
        _add_each((value.func, value.args, [*value.keywords.items()]), entries, seen)
    else:
        raise Unlisted


def _add_each(values: Iterable[Any], entries: list[Any], seen: list[Any]) -> None:
    for value in values:
        if len(entries) > _MAX_ENTRIES:
            raise Unlisted
        add_value(value, entries, seen)


def _hides_no_method(value: Any) -> bool:
    return not value.__dict__ or _ATTRIBUTES.isdisjoint(value.__dict__)


def _place(value: Any, seen: list[Any]) -> int:
    """A mod can tell one object under two names from two that are alike."""
    place = 0
    for known in seen:
        if known is value:
            return place
        place += 1
    seen.append(value)
    return place


def _add_function(function: Any, entries: list[Any], seen: list[Any]) -> None:
    code = _codes.get(id(function.__code__)) or _new_code(function.__code__)
    if code.reads is None or len(entries) > _MAX_ENTRIES or not _hides_no_method(function):
        raise Unlisted
    if function.__defaults__ or function.__kwdefaults__:
        entries.append("defaults")
        add_value(function.__defaults__, entries, seen)
        add_value([*(function.__kwdefaults__ or {}).items()], entries, seen)
    entries += code, _place(function, seen)
    for variable, attributes in code.reads:
        try:
            if type(variable) is int:
                value = function.__closure__[variable].cell_contents
            elif type(names := function.__globals__) is not dict:
                raise Unlisted
            elif variable in names:
                value = names[variable]
            else:
                value = function.__builtins__[variable]
            for attribute in attributes:
                if type(value) is ModuleType:
                    value = value.__dict__[attribute]
                elif type(value) not in _KINDS:
                    value = _stored_attribute(value, attribute)
                elif attribute not in _ATTRIBUTES:
                    raise Unlisted
        except (KeyError, ValueError, AttributeError):  # The name is not bound, or is computed.
            raise Unlisted from None
        add_value(value, entries, seen)


def _stored_attribute(owner: Any, name: str) -> Any:
    """Such as `self.window`, if getting it runs no code of the user's."""
    kind: Any = type(owner)
    if type(kind) is not type or kind.__getattribute__ not in _PLAIN_LOOKUPS or hasattr(kind, name):
        raise Unlisted
    if issubclass(kind, torch.nn.Module) and kind.__getattr__ is _PARAMETER_OR_BUFFER:
        return getattr(owner, name)
    return object.__getattribute__(owner, name)


def _new_code(code: CodeType) -> _Code:
    if len(_codes) >= _MAX_CODES:
        _codes.clear()
    known = _codes[id(code)] = _Code(code)
    return known
