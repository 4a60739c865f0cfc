"""Runs a mod that no graph can hold over a tile, by mapping the Python function itself."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.compat.autograd import inside_transform
from torch_npu_ext.compat.tracing import assert_at_run_time, has_values
from torch_npu_ext.mods.operations import INDICES
from torch_npu_ext.portable.python.interposer import Call, Interposer


class MappedMod:
    """A mod for one call. Every run, also in backward, sees the captures of the first.

    By then the mod's closure may hold other values, such as the next layer's bias.
    """

    def __init__(self, role: str, mod: Callable[..., Any]) -> None:
        self._role = role
        self._mod = mod
        self._log: list[Call] = []

    def over_tile(
        self, indices: Mapping[str, Tensor], *scores: Tensor, counts: Tensor | None = None
    ) -> Tensor:
        """[B, H, queries, keys]. A lookup that is out of range raises where `counts`."""
        function: Callable[..., Any] = self._on_scalars
        for mapped in reversed(range(4)):
            in_dims = [0 if dim == mapped else None for dim in range(4)]
            function = torch.vmap(function, in_dims=(*[0] * len(scores), *in_dims))
        result, fault = function(*scores, *(indices[name].flatten() for name in INDICES))
        self._raise_on(fault if counts is None else fault & counts, indices)
        return result

    def over_visible(
        self, indices: Mapping[str, Tensor], scores: Tensor, visible: Tensor
    ) -> Tensor:
        """Never shows the mod a hidden position, where it might fail or have a NaN derivative.

        Those get the first visible position instead. Each pair then does its own lookups, which
        makes this dearer than `over_tile`.
        """
        shown = visible.expand(scores.shape).flatten()
        first = shown.to(torch.uint8).argmax().reshape(1)

        def substituted(values: Tensor) -> Tensor:
            flat = values.expand(scores.shape).flatten()
            return torch.where(shown, flat, flat.detach().index_select(0, first))

        inputs = [substituted(values) for values in (scores, *map(indices.__getitem__, INDICES))]
        result, fault = torch.vmap(self._on_scalars)(*inputs)
        self._raise_on((fault & shown).view(scores.shape), indices)
        return result.reshape(scores.shape)

    def _on_scalars(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        mode = Interposer(self._role, inputs, self._log)
        with mode:
            result = self._mod(*inputs)
        result = mode.current(result)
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

    def _raise_on(self, fault: Tensor, indices: Mapping[str, Tensor]) -> None:
        problem = f"flex_attention: {self._role} indexes past a captured tensor"
        way_out = "Enlarge the tensor, clamp the index, or hide that position."
        if not has_values(fault):
            if fault.device.type != "npu":  # where the check would be a host read
                assert_at_run_time(~fault.any(), f"{problem}. {way_out}")
        elif inside_transform():
            # The host cannot read a mapped value, but a lookup can still fail on it.
            fault.new_zeros(1)[fault.any().long().reshape(1)]
        elif fault.any():
            first = fault.nonzero()[0]
            at = [int(indices[n].flatten()[i]) for n, i in zip(INDICES, first, strict=True)]
            place = "b={}, h={}, q_idx={}, kv_idx={}".format(*at)
            raise IndexError(f"{problem} at {place}. {way_out}")
