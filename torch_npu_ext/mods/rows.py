"""Unrolls small rows into scalars, since a graph holds nothing else.

A row is a 1-D value inside a mod: what a lookup leaves of a captured tensor, a whole captured
tensor, or the result of arithmetic on those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.compat.tracing import fixed_value, holds
from torch_npu_ext.mods.graph import MAX_ROW_SIZE
from torch_npu_ext.mods.recording import (
    OutsideClosedSet,
    Recording,
    Row,
    Slice,
    Traced,
    promoted_dtype,
)


def unrolled(recording: Recording, value: Any) -> Any:
    """`value` as a Row if it has a dimension, and else as a Traced or a Python number."""
    if type(value) is Row:
        return value
    if type(value) is not Slice:
        if type(value) is Traced or not isinstance(value, Tensor) or value.dim() == 0:
            return recording.scalar(value)
        value = recording.index(value, ())
    if value.ndim != 1:
        raise OutsideClosedSet(f"arithmetic on a tensor of shape {tuple(value.shape)}")
    return Row(value.recording.elements(value, _size_to_unroll(value.shape[0])))


def _size_to_unroll(size: Any) -> int:
    # Export refuses a program that fixes a size which the user has declared dynamic.
    if torch.compiler.is_exporting() and fixed_value(size) is None:
        raise OutsideClosedSet("a row of dynamic size")
    if not holds(size <= MAX_ROW_SIZE):
        raise OutsideClosedSet(f"a row of more than {MAX_ROW_SIZE} values")
    if not holds(size > 0):
        raise OutsideClosedSet("an empty row")
    return int(size)


def common_dtype(operands: Sequence[Any]) -> torch.dtype:
    """torch's promotion rule: beside a row, a scalar counts only if it is of a higher kind."""
    of_all = promoted_dtype([x.elements[0] if type(x) is Row else x for x in operands])
    elements = [operand.elements[0] for operand in operands if type(operand) is Row]
    of_rows = promoted_dtype(elements)
    return of_rows if elements and torch.can_cast(of_all, of_rows) else of_all


def mapped(function: Callable[..., Traced], *operands: Any) -> Any:
    """`function` of each element. Scalars and rows of one element broadcast."""
    sizes = {len(operand.elements) for operand in operands if type(operand) is Row}
    if not sizes:
        return function(*operands)
    if len(sizes - {1}) > 1:
        raise OutsideClosedSet(f"rows of the different sizes {sorted(sizes)}")
    parts = [operand.elements if type(operand) is Row else [operand] for operand in operands]
    broadcast = [part * (max(sizes) // len(part)) for part in parts]
    return Row([function(*scalars) for scalars in zip(*broadcast, strict=True)])


def indexed(recording: Recording, source: Any, parts: Sequence[Any]) -> Any:
    """`source[parts]`, where `source` is a Row or `parts` has a slice or an ellipsis."""
    parts = _without_ellipsis(parts, source.ndim)
    for part in parts:
        bounds = (part.start, part.stop, part.step) if type(part) is slice else ()
        if any(type(bound) not in (int, torch.SymInt, type(None)) for bound in bounds):
            raise OutsideClosedSet("a slice with computed bounds")
    if source.ndim == 0:
        raise OutsideClosedSet("indexing a scalar")
    if type(source) is Row:
        return _part_of_row(source, parts)
    if type(source) is not Slice:
        source = recording.index(source, ())
    whole = slice(None)
    if any(type(part) is slice and part != whole for part in parts):
        # A view is captured, so torch works out its bounds and routes its gradient.
        cuts = source.placed([part if type(part) is slice else None for part in parts])
        view = source.tensor[tuple(cut if type(cut) is slice else whole for cut in cuts)]
    else:
        view = source.tensor
    return recording.index(view, source.placed([None if type(p) is slice else p for p in parts]))


def _without_ellipsis(parts: Sequence[Any], rank: int) -> list[Any]:
    named = sum(part is not Ellipsis for part in parts)
    if named > rank or len(parts) > named + 1:
        raise OutsideClosedSet(f"{len(parts)} indices on {rank} dimensions")
    skipped = [slice(None)] * (rank - named)
    return [each for part in parts for each in (skipped if part is Ellipsis else [part])]


def _part_of_row(row: Row, parts: Sequence[Any]) -> Any:
    """It shares its elements with `row`, as a view would."""
    part: Any = parts[0] if parts else slice(None)
    size = len(row.elements)
    if type(part) in (int, torch.SymInt) and -size <= part < size:
        return row.elements[part]
    if type(part) is slice and (part.step is None or part.step > 0) and row.elements[part]:
        return Row(row.elements[part])
    raise OutsideClosedSet("a computed row with an index that is not a constant inside it")
