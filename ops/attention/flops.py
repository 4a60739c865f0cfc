"""Formulas for FlopCounterMode. As for torch's own attention ops, hidden pairs count too."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import wrapt

from torch_npu_ext.meta.attention.flex_attention import BackwardArguments

Shape = Sequence[int]


def _flops(query: Shape, key: Shape, value: Shape, over_depth: int, over_value_depth: int) -> int:
    """The last two count the matrix products that run over each of the head dims."""
    batches, heads, queries, depth = query
    per_pair = over_depth * depth + over_value_depth * value[3]
    return 2 * batches * heads * queries * key[2] * per_pair


def _forward(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    return _flops(query, key, value, over_depth=1, over_value_depth=1)


def _backward(*arguments: Any, **_: Any) -> int:
    args = BackwardArguments.of(*arguments).args
    return _flops(*args.qkv, over_depth=3, over_value_depth=2)  # type: ignore[arg-type]


def _register(flop_counter: ModuleType) -> None:
    flop_counter.register_flop_formula(torch.ops.npu_ext.flex_attention)(_forward)
    flop_counter.register_flop_formula(torch.ops.npu_ext.flex_attention_backward)(_backward)


def register_with_flop_counter() -> None:
    """Waits until that module is imported, because importing it would import Triton."""
    wrapt.register_post_import_hook(_register, "torch.utils.flop_counter")
