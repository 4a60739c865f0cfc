"""Gives the output the query's order of strides, as torch's flex_attention does.

This happens outside the op: exported programs hold views that rely on the op's own layout.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu_ext.compat.tracing import holds, known_true

Sizes = Sequence[int]


def in_order_of(query: Tensor, out: Tensor) -> Tensor:
    """Copies only if the orders differ, which on the CPU needs a batch that is not outermost."""
    is_eager = type(out) is Tensor  # Symbolic sizes can be neither hashed nor tested for free.
    if is_eager and query.is_contiguous():
        return out
    find = _remembered_order if is_eager else _order_to_restore
    if (order := find(out.shape, query.stride(), out.stride())) is None:
        return out
    if is_eager:
        # A view could not be detached or changed in place as freely.
        like = torch.empty_permuted(out.shape, [*order, 3], device="meta")
        return out.new_empty_strided(out.shape, like.stride()).copy_(out)
    # torchair gives wrong values for a view of a result that is not contiguous.
    stored = out.permute(*order, 3).clone(memory_format=torch.contiguous_format)
    return stored.permute(*map(order.index, range(3)), 3)


def _order_to_restore(shape: Sizes, wanted: Sizes, actual: Sizes) -> list[int] | None:
    dims = [dim for dim in range(3) if not known_true(shape[dim] == 1)]
    if _outermost_first(wanted, dims) == _outermost_first(actual, dims):
        return None
    return _outermost_first(wanted, [0, 1, 2])


_remembered_order = functools.lru_cache(maxsize=256)(_order_to_restore)


def _outermost_first(strides: Sizes, dims: list[int]) -> list[int]:
    def compare(first: int, second: int) -> int:
        return holds(strides[first] < strides[second]) - holds(strides[first] > strides[second])

    # A batch that was expanded from one entry has the stride 0, and still belongs outside.
    outside = [0] if 0 in dims and known_true(strides[0] == 0) else []
    inside = [dim for dim in dims if dim not in outside]
    return outside + sorted(inside, key=functools.cmp_to_key(compare))
