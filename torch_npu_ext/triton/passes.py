"""Forward and backward of one call: its tensors, laid out as the kernels' arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_npu_ext.meta.attention.flex_attention import (
    UNWANTED_SHAPE,
    Gradients,
    Results,
    Upstream,
    Wanted,
)
from torch_npu_ext.mods.graph import Captures
from torch_npu_ext.triton.captures import as_float32, captured_values
from torch_npu_ext.triton.launch import Launch
from torch_npu_ext.triton.source import faulting_roles
from torch_npu_ext.triton.spec import (
    FORWARD,
    GRAD_KEYS,
    GRAD_QUERY,
    LARGEST_TILE,
    ROW_TERMS,
    KernelSpec,
)
from torch_npu_ext.triton.walks import Walk

# Offsets within a tile are int32.
_LARGEST_ROW_STRIDE = 2**31 // (2 * LARGEST_TILE)


class Problem(NamedTuple):
    """`values` has the kernels' arguments that say where the sequences lie, if they are packed.

    Its tensors are `[B, H, S, D]`. Packed ones have one entry, and a cache has one for each page.
    """

    spec: KernelSpec
    qkv: Sequence[Tensor]
    captures: Captures
    scale: float
    walk: Walk
    largest_tile: tuple[int, int]
    values: Mapping[str, Any]


def forward_launch(problem: Problem, results: Results) -> tuple[Launch, Tensor | None]:
    """The tensor has a plane for each mod that can fault, with each row's first such key or inf."""
    values = _shared_values(problem) | results._asdict() | _strided(out=results.out)
    faults = None
    if roles := faulting_roles(problem.spec):
        faults = results.lse.new_empty(len(roles), *results.lse.shape)
        values |= {f"{role}_faults": faults[plane] for plane, role in enumerate(roles)}
    return Launch.of(problem.spec, FORWARD, values, problem.largest_tile), faults


def backward_launches(
    problem: Problem, upstream: Upstream, gradients: Gradients, wanted: Wanted
) -> list[Launch]:
    """One kernel makes the gradients of keys and values, so if either is wanted both need room."""
    grad_out, grad_lse, out, row_max, row_sum = upstream
    values = _shared_values(problem) | _strided(grad_out=_in_rows(grad_out), out=_in_rows(out))
    by_row = {"grad_lse": grad_lse, "row_max": row_max, "row_sum": row_sum}
    values |= {name: tensor.contiguous() for name, tensor in by_row.items()}
    values |= {name: row_sum.new_empty(row_sum.shape) for name in ("shift", "inverse_sum", "delta")}
    kernels = [ROW_TERMS]
    if wanted.query:
        kernels.append(GRAD_QUERY)
        values |= _strided(grad_query=gradients.query)
    if wanted.key or wanted.value:
        kernels.append(GRAD_KEYS)
        values |= _strided(grad_key=gradients.key, grad_value=gradients.value)
    return [Launch.of(problem.spec, kernel, values, problem.largest_tile) for kernel in kernels]


def only_wanted(gradients: Gradients, wanted: Wanted) -> Gradients:
    query, key, value = (
        gradient if is_wanted else gradient.new_empty(UNWANTED_SHAPE)
        for gradient, is_wanted in zip(gradients.qkv, wanted.qkv, strict=True)
    )
    return Gradients(query=query, key=key, value=value, tensors=[])


def _shared_values(problem: Problem) -> dict[str, Any]:
    query, key, value = map(_in_rows, problem.qkv)
    batches, heads, queries, _ = query.shape
    return {
        **_strided(query=query, key=key, value=value, **problem.walk.named_tensors),
        **problem.walk.numbers,
        **captured_values(problem.spec, problem.captures, query.device),
        "batches": batches,
        "heads": heads,
        "group": heads // key.shape[1],
        "sharing": batches if key.shape[0] == 1 else 1,
        "all_queries": queries,
        "all_keys": key.shape[2],
        "by_row_batch": heads * queries if batches > 1 else 0,
        "scale": as_float32(problem.scale),
        **problem.values,
    }


def _in_rows(tensor: Tensor) -> Tensor:
    """The kernels copy whole rows that do not overlap. Any other strides serve as they are."""
    rows, depth = tensor.shape[2:]
    has_rows = rows == 1 or depth <= tensor.stride(2) <= _LARGEST_ROW_STRIDE
    return tensor if has_rows and (depth == 1 or tensor.stride(3) == 1) else tensor.contiguous()


def _strided(**tensors: Tensor) -> dict[str, Any]:
    """A batch or a head of size 1 serves every index."""
    found: dict[str, Any] = dict(tensors)
    for name, tensor in tensors.items():
        batches, heads, rows, depth = tensor.shape
        found[f"{name}_batch"] = tensor.stride(0) if batches > 1 else 0
        found[f"{name}_head"] = tensor.stride(1) if heads > 1 else 0
        found[f"{name}_row"] = tensor.stride(2) if rows > 1 else depth
    return found
