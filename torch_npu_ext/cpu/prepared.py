"""A forward call that is checked and packed once, and then run on other tensors of its form.

Each step of decoding has more keys and other positions. So the number of keys, the strides of keys
and values, and the sizes, strides and numbers that the mods capture are no part of a form.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_npu_ext.compat.guards import empty_on_cpu
from torch_npu_ext.cpu.launch import (
    PackedArguments,
    has_integers,
    integers_fit_32_bits,
    magnitude,
    pack,
    room_for_contents,
)
from torch_npu_ext.cpu.pages import in_huge_pages, is_worth_huge_pages
from torch_npu_ext.cpu.route import spec_and_inputs
from torch_npu_ext.meta.attention import flex_attention as meta
from torch_npu_ext.meta.attention.block_lists import MAX_LENGTH
from torch_npu_ext.mods.graph import Captures

# All that a form leaves free but the floats, then those, the arguments, and `room_for_contents`.
_Fitted = tuple[list[Any], Sequence[float], PackedArguments, int]


class PreparedForward:
    """It keeps no reference to a tensor, so caching it holds no memory."""

    def __init__(self, call: meta.AttentionCall) -> None:
        spec, inputs = spec_and_inputs("forward", call)
        results = meta.empty_results(call.query, call.value)
        self._packed = pack(spec, {**inputs, **results._asdict()}, call.captures, pairs=0)
        self._shares_keys = meta.shares_keys(call.query, call.key)
        self._integer_slots = [at for at, t in enumerate(call.captures.tensors) if has_integers(t)]
        self._rows = call.extents[:3]
        self._out, self._row = ((tuple(t.shape), t.stride(), t.dtype) for t in results[:2])
        self._is_large = is_worth_huge_pages(results.out)
        # The layers of a model repeat it. It is replaced as a whole, since threads may share it.
        self._last: _Fitted = ([], (), self._packed, -1)

    def run(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        lists: Sequence[Tensor],
        captures: Captures,
        only_out: bool,
    ) -> list[Tensor] | None:
        """Returns `[out]` if `only_out`, else `[out, lse, row_max, row_sum]`.

        Returns None if this kernel cannot take what the form leaves free.
        """
        tensors, ints, floats = captures
        free = [key.shape, key.stride(), value.shape, value.stride(), ints]
        for tensor in tensors:
            free += tensor.shape, tensor.stride()
        last_free, last_floats, packed, room = self._last
        # Equal floats may still be 0.0 and -0.0.
        if free != last_free or (floats and floats is not last_floats):
            if (fitted := self._fitted(free, captures)) is None:
                return None
            _, _, packed, room = self._last = fitted
        is_narrow = room >= 0
        for slot in self._integer_slots:
            is_narrow = is_narrow and magnitude(tensors[slot]) <= room
        spec = packed.spec
        if not is_narrow:
            is_narrow = integers_fit_32_bits(spec.program, captures, (*self._rows, key.shape[2]))
        if is_narrow is not spec.integers_fit_32_bits:
            return None

        out = empty_on_cpu(*self._out)
        results = [in_huge_pages(out) if self._is_large else out]
        addresses = [query.data_ptr(), key.data_ptr(), value.data_ptr()]
        for tensor in lists:
            addresses.append(tensor.data_ptr())
        if only_out:
            addresses += out.data_ptr(), 0, 0, 0
        else:
            results += [empty_on_cpu(*self._row) for _ in range(3)]
            addresses += map(Tensor.data_ptr, results)
        for tensor in tensors:
            addresses.append(tensor.data_ptr())
        packed.run(addresses, captures)
        return results

    def _fitted(self, free: list[Any], captures: Captures) -> _Fitted | None:
        key_shape, key_strides, value_shape, value_strides = free[:4]
        keys = key_shape[2]
        if keys != value_shape[2] or not 0 < keys <= MAX_LENGTH:
            return None
        for tensor in captures.tensors:
            if not tensor.numel():
                return None
        key, value = [*key_shape, *key_strides], [*value_shape, *value_strides]
        if self._shares_keys:  # as expand() would
            key[0] = value[0] = self._rows[0]
            key[4] = value[4] = 0
        extents = (*self._rows, keys)
        views = {"attention.key": key, "attention.value": value}
        packed = self._packed.resized(views, captures, math.prod(extents))
        room = room_for_contents(packed.spec.program, captures, extents)
        return free, captures.floats, packed, room
