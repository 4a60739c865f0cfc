"""Stands between a Python mod and torch, to give the mod the semantics of a recorded one."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from torch_npu_ext.compat.autograd import is_mapped, version_of
from torch_npu_ext.compat.dispatcher import tree_flatten, tree_unflatten
from torch_npu_ext.meta.attention.captures import check_plain
from torch_npu_ext.mods.recording import python_branch_error

_HOST_READS = (Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.item)
# The value of an operand that decides each of these by itself.
_DECIDED_BY = {
    **dict.fromkeys((Tensor.__and__, Tensor.logical_and, torch.logical_and), False),
    **dict.fromkeys((Tensor.__or__, Tensor.logical_or, torch.logical_or), True),
}


class _Capture(NamedTuple):
    original: Any
    version: int
    widened: Any


class Call(NamedTuple):
    """A torch function that the mod called, and its arguments from outside, by position."""

    function: Any
    captures: dict[int, _Capture]


class Interposer(TorchFunctionMode):
    """Serves one run of a mod. The first run fills `log`, and later ones see its captures.

    It also clamps lookups and notes where it had to, computes 16-bit floats in float32, and turns
    in-place operations, which vmap cannot broadcast, into new values.
    """

    def __init__(self, role: str, inputs: Sequence[Tensor], log: list[Call]) -> None:
        super().__init__()
        self._never = self.fault = torch.zeros((), dtype=torch.bool, device=inputs[0].device)
        self._role = role
        self._log = log
        self._calls = 0
        # The mod's own values, and for each whether it depends on a bad lookup.
        self._own = WeakTensorKeyDictionary(dict.fromkeys(inputs, self._never))
        self._overwritten = WeakTensorKeyDictionary()

    def current(self, value: Any) -> Any:
        return self._overwritten.get(value, value) if isinstance(value, Tensor) else value

    def is_unknown(self, value: Any) -> Tensor:
        return self._own.get(value, self._never) if isinstance(value, Tensor) else self._never

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given, structure = tree_flatten((args, kwargs or {}))
        leaves = [self.current(leaf) for leaf in self._replayed(func, given)]
        args, kwargs = tree_unflatten(leaves, structure)
        if func in _HOST_READS and is_mapped(args[0]):
            raise python_branch_error(self._role)
        pure = _out_of_place(func)
        overwrites = pure is not func and given[0] in self._own
        func = pure if overwrites else func

        unknown = self._inherited(func, leaves)
        if func is Tensor.__getitem__:
            result, failures = _safe_lookup(*args)
            for failed in failures:
                self.fault, unknown = self.fault | failed, unknown | failed
        else:
            result = func(*args, **kwargs)
        result = _widened(result)
        for leaf in tree_flatten(result)[0]:
            if isinstance(leaf, Tensor) and not any(leaf is operand for operand in leaves):
                self._own[leaf] = unknown
        if overwrites:
            self._overwritten[given[0]] = result
            return given[0]
        return result

    def _inherited(self, func: Any, operands: list[Any]) -> Tensor:
        """The three-valued logic of mods/lowering.py."""
        flags = [self.is_unknown(operand) for operand in operands]
        raised = [flag for flag in flags if flag is not self._never]
        if not raised or self._role != "mask_mod":
            return self._never
        if func is torch.where and len(operands) == 3 and operands[0].dim() == 0:
            return flags[0] | torch.where(operands[0], flags[1], flags[2])
        unknown = functools.reduce(torch.logical_or, raised)
        for operand, flag in zip(operands, flags, strict=True) if func in _DECIDED_BY else ():
            if isinstance(operand, Tensor) and operand.dtype is torch.bool:
                unknown = unknown & ((operand != _DECIDED_BY[func]).any() | flag)
        return unknown

    def _replayed(self, func: Any, leaves: list[Any]) -> list[Any]:
        if self._calls == len(self._log):
            captures = {
                position: self._captured(leaf)
                for position, leaf in enumerate(leaves)
                if isinstance(leaf, (int, float))
                or (isinstance(leaf, Tensor) and leaf not in self._own)
            }
            self._log.append(Call(func, captures))
        first, captures = self._log[self._calls]
        self._calls += 1
        if first != func or any(_version(c.original) != c.version for c in captures.values()):
            raise RuntimeError(
                f"flex_attention: {self._role} is run again, but takes another branch, or a "
                "tensor that it captures was changed in place. Keep both until backward."
            )
        return [captures[n].widened if n in captures else leaf for n, leaf in enumerate(leaves)]

    def _captured(self, value: Any) -> _Capture:
        if isinstance(value, Tensor):
            check_plain(f"a tensor that {self._role} captures", value)
        # Widened once for all tiles, so that their gradients are summed before any rounding.
        return _Capture(value, _version(value), _widened(value))


def _version(value: Any) -> int:
    return version_of(value) if isinstance(value, Tensor) else 0


def _widened(value: Any) -> Any:
    is_short = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_short else value


def _out_of_place(func: Any) -> Any:
    """`Tensor.add` for `Tensor.add_`, `Tensor.__and__` for `Tensor.__iand__`, or else `func`."""
    name = getattr(func, "__name__", "")
    if name.startswith("__i") and hasattr(Tensor, f"__r{name[3:]}"):
        return getattr(Tensor, f"__{name[3:]}")
    if name.endswith("_") and not name.startswith("_") and func is getattr(Tensor, name, None):
        pure = getattr(Tensor, name[:-1], None)
        return pure if callable(pure) else func
    return func


def _safe_lookup(tensor: Tensor, index: Any) -> tuple[Tensor, list[Tensor]]:
    """`tensor[index]` with clamped indices, and for each whether it was out of range.

    Plain indexing would also read a 0-dim index on the host, which a mapped one forbids.
    """
    parts = list(index) if isinstance(index, tuple) else [index]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    selects = any(part.dtype in (torch.bool, torch.uint8) for part in tensors)
    if not tensors or selects or any(isinstance(part, (list, bool)) for part in parts):
        return tensor[index], []
    unnamed = tensor.dim() - sum(part is not None and part is not ... for part in parts)
    parts = [p for part in parts for p in ([slice(None)] * unnamed if part is ... else [part])]
    tensor = tensor[tuple(slice(None) if isinstance(p, Tensor) else p for p in parts)]
    indices: list[Tensor | None] = []
    failures = []
    for dim, part in enumerate(p for p in parts if not isinstance(p, (int, torch.SymInt))):
        size = tensor.shape[dim]
        if isinstance(part, Tensor):
            failures.append(((part < -size) | (part >= size)).any())
        indices.append(part.clamp(-size, size - 1) if isinstance(part, Tensor) else None)
    return torch.ops.aten.index.Tensor(tensor, indices), failures
