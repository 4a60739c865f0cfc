"""Runs a mod that no graph can hold over a tile, by mapping the Python function itself."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from torch_npu_ext import _torch_private
from torch_npu_ext.meta.captures import check_plain
from torch_npu_ext.mods.operations import INDICES
from torch_npu_ext.mods.recording import python_branch_error


class MappedMod:
    """A mod for one tile. A second call, which backward makes, sees the captures of the first.

    By then the mod's closure may hold other values, such as the next layer's bias.
    """

    def __init__(self, role: str, mod: Callable[..., Any]) -> None:
        self._role = role
        self._mod = mod
        self._log: list[_Call] = []

    def __call__(
        self, indices: Mapping[str, Tensor], scores: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The results as [B, H, queries, keys], and where a lookup that was out of range counts.

        The rule for a mask is that of mods/lowering.py.
        """
        inputs = [indices[name].flatten() for name in INDICES]
        function: Callable[..., Any] = self._on_scalars
        for mapped in reversed(range(4)):
            in_dims = [0 if dim == mapped else None for dim in range(4)]
            function = torch.vmap(function, in_dims=(*([] if scores is None else [0]), *in_dims))
        result, fault = function(*([] if scores is None else [scores]), *inputs)
        return result, fault

    def _on_scalars(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        mode = _Interposer(self._role, inputs, self._log)
        with mode:
            result = self._mod(*inputs)
        if not isinstance(result, Tensor):
            result = torch.tensor(result, device=inputs[0].device)
        if result.numel() != 1:
            raise ValueError(
                f"flex_attention: {self._role} returned a tensor of shape {tuple(result.shape)}. "
                "Return one value."
            )
        if self._role == "mask_mod" and result.dtype is not torch.bool:
            raise TypeError(f"flex_attention: mask_mod returned {result.dtype}. Return one bool.")
        fault = mode.fault
        if self._role == "mask_mod":
            fault = (fault & result.reshape(())) | mode.is_unknown(result)
        return result.reshape(()), fault

    def raise_on(self, fault: Tensor, indices: Mapping[str, Tensor]) -> None:
        problem = f"flex_attention: {self._role} indexes past a captured tensor"
        way_out = "Enlarge the tensor, clamp the index, or hide that position."
        if not _torch_private.has_values(fault):
            _torch_private.assert_at_run_time(~fault.any(), f"{problem}. {way_out}")
        elif _torch_private.inside_transform():
            # The host cannot read a mapped value, but a lookup can still fail on it.
            fault.new_zeros(1)[fault.any().long().reshape(1)]
        elif fault.any():
            first = fault.nonzero()[0]
            at = [int(indices[n].flatten()[i]) for n, i in zip(INDICES, first, strict=True)]
            place = "b={}, h={}, q_idx={}, kv_idx={}".format(*at)
            raise IndexError(f"{problem} at {place}. {way_out}")


_HOST_READS = (Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.item)
_CONJUNCTIONS = (Tensor.__and__, Tensor.logical_and, torch.logical_and, torch.bitwise_and)

# A function, and its arguments from outside the mod: {position: (value, its version)}
_Call = tuple[Any, dict[int, tuple[Any, int]]]


class _Interposer(TorchFunctionMode):
    """Replays captured values, and makes lookups safe at hidden positions."""

    def __init__(self, role: str, inputs: Sequence[Tensor], log: list[_Call]) -> None:
        super().__init__()
        self._never = self.fault = torch.zeros((), dtype=torch.bool, device=inputs[0].device)
        self._role = role
        self._log = log
        self._calls = 0
        # The mod's own values, and for each whether it depends on a bad lookup.
        self._own = WeakTensorKeyDictionary(dict.fromkeys(inputs, self._never))

    def is_unknown(self, value: Any) -> Tensor:
        return self._own.get(value, self._never) if isinstance(value, Tensor) else self._never

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, structure = _torch_private.tree_flatten((args, kwargs or {}))
        leaves = self._replayed(func, leaves)
        args, kwargs = _torch_private.tree_unflatten(leaves, structure)
        if func in _HOST_READS and args[0] in self._own:
            raise python_branch_error(self._role)
        unknown = self._inherited(func, leaves)
        if func is Tensor.__getitem__:
            result, failures = _safe_lookup(*args)
            for failed in failures:
                self.fault, unknown = self.fault | failed, unknown | failed
        else:
            result = func(*args, **kwargs)
        if any(isinstance(leaf, Tensor) and leaf in self._own for leaf in leaves):
            for leaf in _torch_private.tree_flatten(result)[0]:
                if isinstance(leaf, Tensor):
                    self._own[leaf] = unknown
        return result

    def _inherited(self, func: Any, operands: list[Any]) -> Tensor:
        flags = [self.is_unknown(operand) for operand in operands]
        raised = [flag for flag in flags if flag is not self._never]
        if not raised or self._role != "mask_mod":
            return self._never
        unknown = functools.reduce(torch.logical_or, raised)
        if func in _CONJUNCTIONS:
            for operand, flag in zip(operands, flags, strict=True):
                if isinstance(operand, Tensor) and operand.dtype is torch.bool:
                    unknown = unknown & (operand.any() | flag)
        return unknown

    def _replayed(self, func: Any, leaves: list[Any]) -> list[Any]:
        if self._calls == len(self._log):
            captured = {
                position: (leaf, _version(leaf))
                for position, leaf in enumerate(leaves)
                if isinstance(leaf, (int, float))
                or (isinstance(leaf, Tensor) and leaf not in self._own)
            }
            for leaf, _ in captured.values():
                if isinstance(leaf, Tensor):
                    check_plain(f"a tensor that {self._role} captures", leaf)
            self._log.append((func, captured))
        first_func, captured = self._log[self._calls]
        self._calls += 1
        if first_func != func or any(_version(v) != version for v, version in captured.values()):
            raise RuntimeError(
                f"flex_attention: backward runs {self._role} again, but it takes another branch "
                "or a tensor that it captures was changed in place. Keep both until backward."
            )
        return [captured[n][0] if n in captured else leaf for n, leaf in enumerate(leaves)]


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


def _version(value: Any) -> int:
    return _torch_private.version_of(value) if isinstance(value, Tensor) else 0
