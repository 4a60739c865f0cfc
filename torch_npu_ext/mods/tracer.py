"""Turns Python mods into the string and the captured values that the ops take.

Mods are run on every call, so a changed closure is never stale.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from torch_npu_ext.mods import reductions, rows, vocabulary  # noqa: F401  (they fill the tables)
from torch_npu_ext.mods.graph import Captures, Graph, Node, Program, TensorType, pruned
from torch_npu_ext.mods.operations import DTYPE_NAMES
from torch_npu_ext.mods.recording import (
    NodeFields,
    OutsideClosedSet,
    Recording,
    Row,
    Slice,
    Traced,
    promoted_dtype,
    run_mod,
)
from torch_npu_ext.mods.serialization import serialize

Mod = Callable[..., Any]
_Recorded = tuple[tuple[NodeFields, ...], int] | None  # all nodes, and which is the result
_dtype_and_rank = operator.attrgetter("dtype", "ndim")


def trace(
    score_mod: Mod | None, mask_mod: Mod | None, score_dtype: torch.dtype, device: torch.device
) -> tuple[str, Captures]:
    """Raises OutsideClosedSet, with the mod and the operation, if a graph cannot hold them."""
    tensors, ints, floats = captures = Captures([], [], [])
    score = mask = None
    if score_mod is not None:
        score = _record(score_mod, Recording("score_mod", device, captures), score_dtype)
    if mask_mod is not None:
        mask = _record(mask_mod, Recording("mask_mod", device, captures), torch.bool)
    types = map(_dtype_and_rank, tensors)
    return _serialized(score, mask, len(ints), len(floats), *types), captures


def _record(mod: Mod, recording: Recording, dtype: torch.dtype) -> _Recorded:
    inputs = recording.indices()
    if dtype is not torch.bool:
        inputs.insert(0, recording.emit("score", dtype))
    try:
        result = _checked_result(run_mod(mod, inputs), recording, dtype)
        position = recording.operand(result, dtype)
    except OutsideClosedSet as outside:
        raise OutsideClosedSet(f"{recording.role} uses {outside}") from None
    return tuple(recording.nodes), position


def _checked_result(result: Any, recording: Recording, dtype: torch.dtype) -> Any:
    if type(result) is Traced and result.dtype is dtype:
        return result
    wanted = "one bool, such as q_idx >= kv_idx" if dtype is torch.bool else "the new score"
    has_dimensions = type(result) is Slice or type(result) is Row
    if has_dimensions and all(size == 1 for size in result.shape):
        result = rows.unrolled(recording, result).elements[0]
    if type(result) is not Traced:
        if has_dimensions or (isinstance(result, torch.Tensor) and result.numel() != 1):
            raise ValueError(
                f"flex_attention: {recording.role} returned a tensor of shape "
                f"{tuple(result.shape)}. Return {wanted}."
            )
        if not isinstance(result, (torch.Tensor, int, float, torch.SymInt, torch.SymBool)):
            raise TypeError(
                f"flex_attention: {recording.role} returned {type(result).__name__}. "
                f"Return {wanted}."
            )
        result = recording.scalar(result)
    if dtype is torch.bool and (returned := promoted_dtype([result])) is not torch.bool:
        raise TypeError(f"flex_attention: mask_mod returned {returned}. Return {wanted}.")
    return result


@functools.lru_cache(maxsize=1024)
def _serialized(
    score: _Recorded, mask: _Recorded, ints: int, floats: int, *types: tuple[torch.dtype, int]
) -> str:
    tensors = tuple(TensorType(DTYPE_NAMES[dtype], rank) for dtype, rank in types)
    return serialize(Program(_graph(score), _graph(mask), tensors, ints, floats))


def _graph(recorded: _Recorded) -> Graph | None:
    if recorded is None:
        return None
    nodes, result = recorded
    graph = pruned([Node(*fields) for fields in nodes], result)
    changes_nothing = graph[-1].op == "score" or graph[-1] == Node("constant", "bool", (), 1)
    return None if changes_nothing else graph
