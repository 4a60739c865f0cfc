"""Runs flex_attention's CPU kernel without the dispatcher, where nothing could tell.

Dispatching, checking and packing the arguments take several times as long as a short call's
arithmetic. The last two depend only on a call's form: all but the addresses and values of its
tensors. So they are done once for each form, by the same code as inside the op.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext import _torch_private
from torch_npu_ext.cpu.launch import BadBlockList, integer_range
from torch_npu_ext.cpu.prepared import PreparedForward
from torch_npu_ext.meta.flex_attention import Arguments, checked_call
from torch_npu_ext.mods.graph import Captures
from torch_npu_ext.ops.routes import plan_route

_MAX_FORMS = 256
_CPU = torch.device("cpu")
_ONLY_INT = frozenset({int})
_dtype_and_shape = operator.attrgetter("dtype", "shape")
_prepared: dict[tuple[Any, ...], PreparedForward] = {}


def direct_forward(args: Arguments, only_out: bool) -> Sequence[Tensor] | None:
    """The op's results, or with `only_out` its first. None if the call needs the op itself."""
    query, key, value, mods, captured, ints, floats, lists, grid, scale, route, _ = args
    inputs = (query, key, value, *lists)
    tensors = (*inputs, *captured)
    if (
        not _torch_private.is_plain_cpu_call(tensors)
        or _torch_private.may_be_differentiated(tensors)
        # Other types are for the schema to convert or refuse.
        or not (scale is None or type(scale) is float)
        or not _ONLY_INT.issuperset(map(type, (*ints, *grid)))
    ):
        return None
    form = (
        *(mods, route, len(lists), *ints, *grid),
        *map(float.hex, floats if scale is None else (scale, *floats)),  # as 0.0 == -0.0
        *map(_dtype_and_shape, tensors),
        *map(Tensor.stride, tensors),
        *map(integer_range, captured),  # which decides between 32-bit and 64-bit lanes
    )
    prepared = _prepared.get(form) or _prepare(form, args)
    if prepared is None or plan_route(_CPU, route).name != "cpp":
        return None
    try:
        return prepared.run(inputs, Captures(captured, ints, floats), only_out)
    except BadBlockList:
        return None  # the op names the entry


def _prepare(form: tuple[Any, ...], args: Arguments) -> PreparedForward | None:
    call = checked_call(args)
    lists = call.lists.tensors if call.lists else ()
    # The kernel must be able to read each tensor as it was given, and have something to do.
    if (
        0 in call.extents
        or not all(map(operator.is_, lists, args.block_lists))
        or not all(tensor.numel() for tensor in args.tensors)
        or plan_route(_CPU, args.route).name != "cpp"
    ):
        return None
    if len(_prepared) >= _MAX_FORMS:
        _prepared.clear()
    prepared = _prepared[form] = PreparedForward(call)
    return prepared
