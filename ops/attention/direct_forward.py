"""Runs flex_attention's CPU kernel without the dispatcher, where nothing could tell.

Dispatching, checking and packing the arguments take several times as long as a short call's
arithmetic. The last two depend only on a call's form: all but the addresses and values of its
tensors. So they are done once for each form, by the same code as inside the op.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from torch_npu_ext.compat.autograd import may_be_differentiated
from torch_npu_ext.compat.dispatcher import is_plain_cpu_call
from torch_npu_ext.cpu import route as cpp
from torch_npu_ext.cpu.launch import BadBlockList, integer_range
from torch_npu_ext.cpu.prepared import PreparedForward
from torch_npu_ext.jit.toolchain import configured_compiler
from torch_npu_ext.meta.attention.arguments import Arguments
from torch_npu_ext.ops.attention.jobs import choose_route, eager_job

_MAX_FORMS = 256
_prepared: dict[Hashable, PreparedForward] = {}


def _getter(*kinds: str) -> Callable[[Arguments], Any]:
    fields = Arguments.SCHEMA_TYPES.items()
    return operator.attrgetter(*(name for name, kind in fields if kind in kinds))


# Between them, these three and Arguments.all_tensors read every field, whatever its type.
_texts, _tensor_lists = _getter("str"), _getter("Tensor[]")
_numbers = _getter(*{*Arguments.SCHEMA_TYPES.values()} - {"Tensor", "Tensor?", "Tensor[]", "str"})
_dtype_and_shape = operator.attrgetter("dtype", "shape")


def direct_forward(args: Arguments, only_out: bool) -> Sequence[Tensor] | None:
    """The op's results, or with `only_out` its first. None if the call needs the op itself."""
    tensors = args.all_tensors()
    if args.dropout_p or not is_plain_cpu_call(tensors) or may_be_differentiated(tensors):
        return None
    form = form_of(args, tensors)
    if (prepared := _prepared.get(form) or _prepare(form, args)) is None:
        return None
    try:
        return prepared.run(args, only_out)
    except BadBlockList:
        return None  # The op meets the same entry, and names it in its error.


def form_of(args: Arguments, tensors: Sequence[Tensor]) -> Hashable:
    return (
        _texts(args),
        # Unlike ==, the text of a number tells 0.0 from -0.0, and 1 from 1.0 and from True.
        repr(_numbers(args)),
        *map(len, _tensor_lists(args)),
        *map(_dtype_and_shape, tensors),
        *map(Tensor.stride, tensors),
        # These two decide between 32-bit and 64-bit lanes, and whether there is a kernel at all.
        *map(integer_range, args.tensors),
        configured_compiler(),
    )


def _prepare(form: Hashable, args: Arguments) -> PreparedForward | None:
    # Numbers of other types are for the schema to convert or refuse.
    if not (args.scale is None or type(args.scale) is float) or any(
        type(number) is not int for number in (*args.ints, *args.block_grid)
    ):
        return None
    job = eager_job(args)
    lists = job.call.lists.tensors if job.call.lists else ()
    # The kernel must be able to read each tensor as it was given, and have something to do.
    if (
        job.is_empty
        or not all(map(operator.is_, lists, args.block_lists))
        or not all(tensor.numel() for tensor in args.tensors)
        or choose_route(job, args).route is not cpp.ROUTE
    ):
        return None
    if len(_prepared) >= _MAX_FORMS:
        _prepared.clear()
    prepared = _prepared[form] = PreparedForward(job.call)
    return prepared
