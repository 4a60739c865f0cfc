"""Joins flex_attention's operands and recorded mods into the arguments of the op, and calls it."""

from collections.abc import Sequence

from torch import Tensor

from torch_npu_ext.attention.arguments import Operands
from torch_npu_ext.compat.autograd import call_op
from torch_npu_ext.compat.dispatcher import is_dtensor
from torch_npu_ext.compat.tracing import has_values
from torch_npu_ext.meta.attention.arguments import Arguments, is_on_npu
from torch_npu_ext.meta.attention.captures import check_plain
from torch_npu_ext.meta.attention.hints import parse_mark
from torch_npu_ext.mods.graph import Captures
from torch_npu_ext.ops.attention import flex_attention as ops
from torch_npu_ext.ops.attention.direct_forward import direct_forward


def with_mods(
    operands: Operands, mods: str, captures: Captures, is_sharded: bool = False
) -> Arguments:
    query = operands.query
    for tensor in captures.tensors:
        if not (is_sharded and is_dtensor(tensor)):
            check_plain("a tensor that a mod captures", tensor)
    arguments = Arguments(
        query=query,
        key=operands.key,
        value=operands.value,
        mods=mods,
        tensors=captures.tensors,
        ints=captures.ints,
        floats=captures.floats,
        block_lists=operands.block_lists,
        block_grid=operands.block_grid,
        scale=operands.scale,
        route=operands.route,
        dropout_p=float(operands.dropout_p),
    )
    if not is_on_npu(query):
        return arguments
    return arguments.with_hints(
        in_graph=not has_values(query),
        ignores_row_max=operands.ignores_row_max,
        mark=parse_mark(operands.mark) if operands.mark else None,
    )


def call_eagerly(arguments: Arguments, only_out: bool) -> Sequence[Tensor]:
    """The results begin with `out`, and unless `only_out` go on with `lse` and `row_max`."""
    if arguments.query.is_cpu and (direct := direct_forward(arguments, only_out)):
        return direct
    results: Sequence[Tensor] = call_op(ops.flex_attention, arguments, arguments.all_tensors())
    return results
