"""From DTensors to the plain tensors of one rank and back, with the right gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.attention.sharded.placements import (
    check_mesh,
    key_heads_for,
    placements_for,
    sharded_dims,
)
from torch_npu_ext.compat.dispatcher import is_dtensor
from torch_npu_ext.compat.distributed import all_gather, all_reduce
from torch_npu_ext.compat.tracing import holds
from torch_npu_ext.meta.attention.flex_attention import FLOAT8_DTYPES, shares_keys
from torch_npu_ext.meta.attention.sharding import BATCH, HEAD, Sharding, Span
from torch_npu_ext.parallel.link import joined
from torch_npu_ext.parallel.pieces import part_of


class _SummingGradient(torch.autograd.Function):
    """For a tensor that several ranks hold alike, and use for different queries."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, groups: Sequence[str]) -> Tensor:
        ctx.groups = groups
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        for group in ctx.groups:
            gradient = all_reduce(gradient, "sum", group)
        return gradient, None


def _shared(tensor: Tensor, dims: Sequence[int | None], sharding: Sharding) -> Tensor:
    """`dims` says how the tensor is sharded."""
    axes = zip(sharding.groups, sharding.query_dims, dims, strict=True)
    groups = [group for group, of_query, own in axes if own is None and of_query is not None]
    if groups and tensor.requires_grad and torch.is_grad_enabled():
        return _SummingGradient.apply(tensor, groups)
    return tensor


def _local(name: str, tensor: Any, dims: Sequence[int | None], sharding: Sharding) -> Tensor:
    if sharded_dims(name, tensor) != list(dims):
        tensor = tensor.redistribute(placements=placements_for(dims))
    local = tensor.to_local()
    for dim, what in ((BATCH, "batch entries"), (HEAD, "heads")):
        expected = sharding.span(dims, dim, tensor.shape[dim], sharding.coordinate).length
        if local.shape[dim] != expected:
            raise ValueError(
                f"flex_attention: {name} has {local.shape[dim]} of its {tensor.shape[dim]} {what} "
                f"on this rank, but its placement gives it {expected}. Split it as torch.chunk does."
            )
    return local


def local_query(query: Any, sharding: Sharding) -> Tensor:
    return _local("query", query, sharding.query_dims, sharding)


def local_keys(name: str, tensor: Any, query: Any, sharding: Sharding) -> Tensor:
    """Of key or value, the batch entries and heads that this rank's queries read."""
    dims, at = sharding.key_dims, sharding.coordinate
    local = _local(name, tensor, dims, sharding)
    if local.dtype in FLOAT8_DTYPES and local.requires_grad:  # Its gradient is a sum of parts.
        local = local.to(query.dtype)
    local = _shared(local, dims, sharding)
    entries, heads = (sharding.own(dim, query.shape[dim]) for dim in (BATCH, HEAD))
    first_entry, first_head = (
        sharding.span(dims, dim, tensor.shape[dim], at).start for dim in (BATCH, HEAD)
    )
    if not entries.length:
        local = local.narrow(BATCH, 0, 0)
    elif not shares_keys(query, tensor):
        local = part_of(local, entries.moved(-first_entry), BATCH)
    if not heads.length:
        return local.narrow(HEAD, 0, 0)
    needed = key_heads_for(heads, query, tensor)
    group = query.shape[1] // tensor.shape[1]
    if needed.length == 1 or heads.start % group == heads.stop % group == 0:
        return part_of(local, needed.moved(-first_head), HEAD)
    # The rank has parts of several groups. They are cut into equal ones, with a key head each.
    size = math.gcd(*map(int, (group, *heads)))
    numbers = [head // group - first_head for head in range(*heads, size)]
    return joined([part_of(local, Span(n, n + 1), HEAD) for n in numbers], HEAD)


def local_capture(tensor: Any, query: Any, sharding: Sharding) -> Tensor:
    """The whole of a captured tensor, since a mod may read any of it."""
    everywhere = [None] * len(sharding.mesh_shape)
    if is_dtensor(tensor):
        check_mesh("a tensor that a mod captures", tensor, query)
        if not all(placement.is_replicate() for placement in tensor.placements):
            tensor = tensor.redistribute(placements=placements_for(everywhere))
        tensor = tensor.to_local()
    return _shared(tensor, everywhere, sharding)


def seed_of_replicas(
    seed: Tensor | None, device: torch.device, sharding: Sharding
) -> Tensor | None:
    """Ranks that compute the same result must drop the same weights, however they were seeded."""
    axes = zip(sharding.groups, sharding.mesh_shape, sharding.query_dims, strict=True)
    for group, ranks, dim in axes:
        if seed is not None and dim is None and ranks > 1:
            seed = all_gather(seed.to(device), ranks, group)[0]
    return seed


def like_query(local: Tensor, query: Any, dims: Sequence[int | None]) -> Tensor:
    """A result as a DTensor with the query's placements. `out` also gets its order of strides."""
    from torch.distributed.tensor import DTensor

    shape = (*query.shape[:3], *local.shape[3:])
    order = list(range(len(shape)))
    if local.dim() == 4 and holds(query.stride(1) < query.stride(2)):
        order = [0, 2, 1, 3]
        local = local.transpose(1, 2).contiguous().transpose(1, 2)
    else:
        local = local.contiguous()
    strides = [math.prod(shape[n] for n in order[order.index(dim) + 1 :]) for dim in sorted(order)]
    is_moved = sharded_dims("query", query) != list(dims)
    result = DTensor.from_local(
        local,
        query.device_mesh,
        placements_for(dims) if is_moved else query.placements,
        shape=torch.Size(shape),
        stride=tuple(strides),
    )
    return result.redistribute(placements=query.placements) if is_moved else result
