"""What torch's reductions mean on a small row, in scalar operations.

What torch would refuse, such as the mean of integers, is left outside the closed set. The mod
then runs as Python, and torch raises its own error.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_npu_ext.mods import rows
from torch_npu_ext.mods.recording import (
    MEANING_OF_FUNCTION,
    MEANING_OF_NAME,
    OutsideClosedSet,
    Row,
    Traced,
)
from torch_npu_ext.mods.vocabulary import Meaning, apply, means, promoted, recording_of, where

_SHORT_FLOATS = (torch.float16, torch.bfloat16)


def _row(name: str, value: Any, beside: Any = None, dim: Any = None) -> Row:
    row = rows.unrolled(recording_of((value, beside)), value)
    if type(row) is not Row:
        raise OutsideClosedSet(f"{name} of a scalar")
    dims = dim if type(dim) in (tuple, list) else [dim]
    if len(dims) != 1 or type(dims[0]) is Traced or dims[0] not in (None, 0, -1):
        raise OutsideClosedSet(f"{name} of a row along dim={dim}")
    return row


def _terms(row: Row) -> list[Any]:
    """As in torch, 16-bit floats are reduced in float32."""
    dtype = torch.float32 if row.dtype in _SHORT_FLOATS else row.dtype
    return [promoted(element, dtype, row.recording) for element in row.elements]


def _result(value: Any, dtype: torch.dtype, keepdim: bool = False) -> Any:
    rounds = value.recording.role == "mask_mod"
    value = (value.to(dtype) if rounds else promoted(value, dtype, value.recording)).clone()
    return Row([value]) if keepdim else value


def _folded(
    combine: Callable[..., Any], terms: Sequence[Any], leaf: Callable[[Any], Any] = lambda x: x
) -> Any:
    """A balanced tree, whose steps do not wait for each other and lose fewer bits than a chain's.

    `leaf` is recorded just before its value is used, so that few values are alive at a time.
    """
    if len(terms) == 1:
        return leaf(terms[0])
    half = len(terms) // 2
    return combine(_folded(combine, terms[:half], leaf), _folded(combine, terms[half:], leaf))


_total = functools.partial(_folded, operator.add)


def _floats(name: str, row: Any, dtype: torch.dtype | None) -> Any:
    row = row.to(dtype)
    if not row.dtype.is_floating_point:
        raise OutsideClosedSet(f"{name} of {row.dtype}")
    return row


@means("sum")
def _sum(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    row: Any = _row("sum", input, dim=dim)
    row = row.to(dtype or (row.dtype if row.dtype.is_floating_point else torch.int64))
    return _result(_total(_terms(row)), row.dtype, keepdim)


@means("mean")
def _mean(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    row = _floats("mean", _row("mean", input, dim=dim), dtype)
    return _result(_total(_terms(row)) / len(row.elements), row.dtype, keepdim)


# Products


def _dot(input: Any, other: Any, dim: Any = None) -> Any:
    left, right = _row("dot", input, other, dim), _row("dot", other, input)
    if left.shape != right.shape or left.dtype is not right.dtype or left.dtype is torch.bool:
        raise OutsideClosedSet(
            f"dot of {left.shape[0]} values of {left.dtype} and {right.shape[0]} of {right.dtype}"
        )
    pairs = list(zip(_terms(left), _terms(right), strict=True))
    return _result(_total(pairs, lambda pair: pair[0] * pair[1]), left.dtype)


means("dot")(lambda input, tensor: _dot(input, tensor))
means("vdot", "inner", "matmul", "__matmul__")(lambda input, other: _dot(input, other))
means("__rmatmul__")(lambda input, other: _dot(other, input))


def _vecdot(x: Any, y: Any, *, dim: int = -1) -> Any:
    result = _dot(x, y, dim)
    _floats("vecdot", result, None)
    return result


# Extremes and logic


def _extreme(op: str, terms: Sequence[Any]) -> Any:
    extreme = _folded(functools.partial(apply, op), terms)
    if extreme.recording.role == "mask_mod" or not extreme.dtype.is_floating_point:
        return extreme
    # torch shares the gradient evenly among ties, where the tree would halve it at each level.
    extreme = extreme.detach()
    zero = extreme.new_zeros(())
    ties = [(term, term == extreme) for term in terms]
    count = _total(ties, lambda tie: tie[1].to(extreme.dtype))
    carrier = _total(ties, lambda tie: where(tie[1], tie[0], zero) / count)
    return where(extreme.isfinite(), extreme + (carrier - carrier.detach()), extreme)


def _extremes(name: str, op: str) -> None:
    @means(f"a{name}")
    def of_row(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
        row = _row(f"a{name}", input, dim=dim or None)
        return _result(_extreme(op, _terms(row)), row.dtype, keepdim)

    of_two = MEANING_OF_NAME[name]
    means(name)(lambda input, other=None: of_row(input) if other is None else of_two(input, other))


_extremes("max", "maximum")
_extremes("min", "minimum")


def _logical(name: str, combine: Callable[..., Any]) -> Meaning:
    def meaning(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
        row = _row(name, input, dim=dim)
        dtype = torch.uint8 if row.dtype is torch.uint8 else torch.bool  # as in torch
        return _result(_folded(combine, row.elements, lambda x: x.bool()), dtype, keepdim)

    return meaning


means("any")(_logical("any", operator.or_))
means("all")(_logical("all", operator.and_))


# Norms


def _vector_norm(
    x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if type(ord) not in (int, float, torch.SymInt, torch.SymFloat) or ord not in (1, 2, math.inf):
        raise OutsideClosedSet("a norm whose order is not 1, 2 or inf")
    row = _floats("norm", _floats("norm", _row("norm", x, dim=dim), None), dtype)
    terms = _terms(row)
    if ord == 1:
        norm = _total(terms, abs)
    elif ord == 2:
        squares = _total(terms, lambda term: term * term)
        # torch's gradient at 0 is 0, where that of the root is infinite.
        is_zero = squares == squares.new_zeros(())
        norm = where(is_zero, False, where(is_zero, True, squares).sqrt())
    else:
        norm = _extreme("maximum", [abs(term) for term in terms])
    return _result(norm, row.dtype, keepdim)


def _linalg_norm(
    input: Any, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return _vector_norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@means("norm")
def _norm(
    input: Any,
    p: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    out: Any = None,
    dtype: Any = None,
) -> Any:
    if out is not None:
        raise OutsideClosedSet("norm with out=")
    is_default = type(p) is str and p == "fro"
    return _linalg_norm(input, None if is_default else p, dim, keepdim, dtype=dtype)


MEANING_OF_FUNCTION[torch.linalg.vecdot] = _vecdot
MEANING_OF_FUNCTION[torch.linalg.vector_norm] = _vector_norm
MEANING_OF_FUNCTION[torch.linalg.norm] = _linalg_norm
