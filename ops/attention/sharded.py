"""npu_ext::sharded_flex_attention and its backward, which every rank of a mesh calls together.

A compiled graph holds them whole, so that which keys travel can depend on a mask's values. GE can
run no such op, so for torchair the same code is traced into local calls and collectives.
"""

import itertools
import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_npu_ext.compat.distributed import all_to_all, group_for_ge
from torch_npu_ext.compat.torchair import ge, ge_dtype, register_converter
from torch_npu_ext.meta.attention import sharded as meta
from torch_npu_ext.meta.attention.flex_attention import BackwardArguments, Gradients, Results
from torch_npu_ext.meta.attention.sharded import ShardedArguments
from torch_npu_ext.ops.attention import flops
from torch_npu_ext.ops.attention.jobs import for_backward
from torch_npu_ext.ops.attention.pair import Pair, as_promised, autocast_qkv
from torch_npu_ext.ops.library import define, register_autocast_rule
from torch_npu_ext.parallel import ring

NAME = "sharded_flex_attention"


def _forward_kernel(*arguments: Any) -> tuple[Tensor, ...]:
    with torch.no_grad():
        return tuple(map(as_promised, ring.forward(ShardedArguments(*arguments))))


def _backward_kernel(*arguments: Any) -> tuple[Any, ...]:
    upstream, wanted, args = BackwardArguments.of(*arguments, kind=ShardedArguments)
    with torch.no_grad():
        gradients = ring.backward(for_backward(args, wanted.tensors), upstream, wanted)
    return *map(as_promised, gradients.qkv), gradients.tensors


def _refuse_ge(*arguments: Any) -> NoReturn:
    raise NotImplementedError(
        f"{NAME}: this graph was traced for another backend, and torchair cannot run the op in it. "
        "Give torchair the Python function that calls flex_attention."
    )


_pair = Pair(
    NAME,
    ShardedArguments,
    (_forward_kernel, meta.fake_forward),
    (_backward_kernel, meta.fake_backward),
)
sharded_flex_attention = _pair.forward
register_autocast_rule(sharded_flex_attention, autocast_qkv)
register_converter(_pair.forward, _refuse_ge)
register_converter(_pair.backward, _refuse_ge)
flops.register(
    NAME, ShardedArguments, lambda args: math.prod(args.query.shape[:3]) * args.extents[3]
)


def _convert_all_to_all(sent: Any, sizes_in: list[int], sizes_out: list[int], group: str) -> Any:
    tables = [
        ge().Const(numbers, dtype=ge_dtype(torch.int64))
        for sizes in (sizes_out, sizes_in)
        for numbers in (list(sizes), [0, *itertools.accumulate(sizes[:-1])])
    ]
    return ge().HcomAllToAllV(sent, *tables, group=group_for_ge(group))


# torchair marks its own all-to-all as a side effect. torch then repeats forward's in backward, and
# refuses a checkpoint around it. This one is kept alive and in order by the graph's edges alone.
pure_all_to_all = define(
    "pure_all_to_all(Tensor sent, int[] sizes_in, int[] sizes_out, str group) -> Tensor",
    all_to_all,
    lambda sent, sizes_in, sizes_out, group: sent.new_empty(sum(sizes_in)),
)
register_converter(pure_all_to_all, _convert_all_to_all)


def unrolled(args: ShardedArguments) -> Results:
    """What the op does, as a graph of other ops. Every size and number must be fixed."""
    tensors = args.all_tensors()
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return Results(*_Unrolled.apply(args, *tensors))
    return ring.forward(args, is_traced=True)


class _Unrolled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, args: ShardedArguments, *tensors: Tensor) -> Any:
        needs: Any = args.with_tensors(ctx.needs_input_grad[1:])
        ctx.differentiated = [slot for slot, is_learned in enumerate(needs.tensors) if is_learned]
        ctx.args = args.for_training(bool(ctx.differentiated)).needing_gradients(*needs.qkv)
        results = ring.forward(args.for_training(bool(ctx.differentiated)), is_traced=True)
        ctx.mark_non_differentiable(results.row_max, results.row_sum)
        ctx.save_for_backward(results.out, results.row_max, results.row_sum)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any) -> Any:
        out, row_max, row_sum = ctx.saved_tensors
        upstream, wanted, args = BackwardArguments.of(
            torch.zeros_like(out) if grad_out is None else grad_out,
            torch.zeros_like(row_max) if grad_lse is None else grad_lse,
            *(out, row_max, row_sum, ctx.differentiated),
            *ctx.args.with_hints(no_lse_grad=grad_lse is None),
            kind=ShardedArguments,
        )
        gradients: Gradients = ring.backward(args, upstream, wanted, is_traced=True)
        by_slot = dict(zip(ctx.differentiated, gradients.tensors, strict=True))
        gradients = gradients._replace(tensors=[*map(by_slot.get, range(len(args.tensors)))])
        in_order = (None, *args._replace(**gradients._asdict()).all_tensors())
        needed = zip(in_order, ctx.needs_input_grad, strict=True)
        return tuple(gradient if is_needed else None for gradient, is_needed in needed)
