"""Turns Python mods into the string and the captured values that the ops take.

A mod runs again on every call, unless its fingerprint proves that it would record the same.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_npu_ext.compat.dispatcher import torch_functions_are_plain
from torch_npu_ext.mods import reductions, rows, vocabulary  # noqa: F401  (they fill the tables)
from torch_npu_ext.mods.fingerprint import Unlisted, add_value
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
from torch_npu_ext.mods.watching import Watch

Mod = Callable[..., Any]
_Recorded = tuple[tuple[NodeFields, ...], int] | None  # all nodes, and which is the result
_dtype_and_rank = operator.attrgetter("dtype", "ndim")
_MAX_KEPT = 1024


class _Kept(NamedTuple):
    """It holds no tensor: `places` says where a fingerprint's walk sees the captured ones."""

    mods: str
    numbers: Captures
    places: list[int]


# By fingerprint. None is for mods that turned out to depend on more than that.
_kept: dict[tuple[Any, ...], _Kept | None] = {}


def trace(
    score_mod: Mod | None, mask_mod: Mod | None, score_dtype: torch.dtype, device: torch.device
) -> tuple[str, Captures]:
    """Raises OutsideClosedSet, with the mod and the operation, if a graph cannot hold them."""
    if score_mod is None and mask_mod is None:
        return _NO_MODS
    seen: list[Any] = []
    fingerprint = _fingerprint(score_mod, mask_mod, score_dtype, device, seen)
    try:
        kept = _kept.get(fingerprint)
    except TypeError:  # What vmap or grad wraps is a plain Tensor, but may have symbolic sizes.
        fingerprint, kept = (), None
    if kept:
        mods, numbers, places = kept
        if not places:
            return mods, numbers
        return mods, Captures([seen[place] for place in places], numbers.ints, numbers.floats)
    if not fingerprint or fingerprint in _kept:
        return record(score_mod, mask_mod, score_dtype, device)

    watch = Watch()
    mods, captures = record(score_mod, mask_mod, score_dtype, device, watch)
    place_of = {id(value): place for place, value in enumerate(seen)}
    # The recorder itself makes a new tensor of `t[i, :2]`.
    if not watch.saw_more and all(id(tensor) in place_of for tensor in captures.tensors):
        places = [place_of[id(tensor)] for tensor in captures.tensors]
        kept = _Kept(mods, Captures([], captures.ints, captures.floats), places)
    # `+=` may have changed a list, and another thread anything.
    if fingerprint == _fingerprint(score_mod, mask_mod, score_dtype, device, seen):
        if len(_kept) >= _MAX_KEPT:
            _kept.clear()
        _kept[fingerprint] = kept
    return mods, captures


def _fingerprint(
    score_mod: Mod | None,
    mask_mod: Mod | None,
    score_dtype: torch.dtype,
    device: torch.device,
    seen: list[Any],
) -> tuple[Any, ...]:
    """It is empty if the mods have none. `seen` collects the functions and tensors they reach."""
    if not torch_functions_are_plain():
        return ()
    entries: list[Any] = [score_dtype, device, torch.get_default_dtype(), torch.is_grad_enabled()]
    try:
        if score_mod is not None:
            add_value(score_mod, entries, seen)
        if mask_mod is not None:
            entries.append("mask_mod")
            add_value(mask_mod, entries, seen)
    except Unlisted:
        return ()
    return tuple(entries)


def record(
    score_mod: Mod | None,
    mask_mod: Mod | None,
    score_dtype: torch.dtype,
    device: torch.device,
    watch: Watch | None = None,
) -> tuple[str, Captures]:
    """As `trace`, but it always runs the mods."""
    tensors, ints, floats = captures = Captures([], [], [])
    score = mask = None
    if score_mod is not None:
        score = _record(score_mod, Recording("score_mod", device, captures), score_dtype, watch)
    if mask_mod is not None:
        mask = _record(mask_mod, Recording("mask_mod", device, captures), torch.bool, watch)
    types = map(_dtype_and_rank, tensors)
    return _serialized(score, mask, len(ints), len(floats), *types), captures


def _record(mod: Mod, recording: Recording, dtype: torch.dtype, watch: Watch | None) -> _Recorded:
    inputs = recording.indices()
    if dtype is not torch.bool:
        inputs.insert(0, recording.emit("score", dtype))
    try:
        result = _checked_result(run_mod(mod, inputs, watch), recording, dtype)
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


_NO_MODS = _serialized(None, None, 0, 0), Captures([], [], [])
