"""Formulas for FlopCounterMode. As for torch's own attention ops, hidden pairs count too."""

import math
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt

from torch_npu_ext.compat.tracing import has_values
from torch_npu_ext.meta.attention.arguments import Arguments, VarlenArguments
from torch_npu_ext.meta.attention.flex_attention import BackwardArguments
from torch_npu_ext.meta.attention.lengths import checked_lengths


def flex_pairs(args: Arguments) -> int:
    return math.prod(args.query.shape[:3]) * args.key.shape[2]


def varlen_pairs(args: VarlenArguments) -> int:
    """While a graph is traced, each sequence is taken to have the longest lengths."""
    heads, offsets = args.query.shape[1], args.cu_seq_q
    if not has_values(offsets):
        return heads * (len(offsets) - 1) * math.prod(args.longest)
    lengths = checked_lengths(args, {name: t.cpu() for name, t in args.index_tensors.items()})
    return heads * int(sum(map(operator.mul, lengths.queries, lengths.keys)))


def register(name: str, kind: Any, count_pairs: Callable[[Any], int]) -> None:
    """Waits until the counter's module is imported, because importing it would import Triton."""

    def flops(args: Any, over_depth: int, over_value_depth: int) -> int:
        """The last two count the matrix products that run over each of the head dims."""
        per_pair = over_depth * args.query.shape[-1] + over_value_depth * args.value.shape[-1]
        return int(2 * count_pairs(args) * per_pair)

    def forward(*arguments: Any, **_: Any) -> int:
        return flops(kind(*arguments), over_depth=1, over_value_depth=1)

    def backward(*arguments: Any, **_: Any) -> int:
        args = BackwardArguments.of(*arguments, kind=kind).args
        return flops(args, over_depth=3, over_value_depth=2)

    def add_to(flop_counter: ModuleType) -> None:
        for op, formula in ((name, forward), (f"{name}_backward", backward)):
            packet = getattr(torch.ops.npu_ext, op)
            flop_counter.register_flop_formula(packet, get_raw=True)(formula)

    wrapt.register_post_import_hook(add_to, "torch.utils.flop_counter")
