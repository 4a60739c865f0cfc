"""Checks the DTensors of a call, and chooses the placements in which it is computed.

Everything here follows from what all ranks know alike, so an error is raised on all of them.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from torch_npu_ext.compat.distributed import coordinates_of
from torch_npu_ext.meta.attention.flex_attention import shares_keys
from torch_npu_ext.meta.attention.sharding import BATCH, HEAD, SEQUENCE, Coordinate, Sharding, Span

Dims = list[int | None]


def check_mesh(name: str, tensor: Any, query: Any) -> None:
    if tensor.device_mesh != query.device_mesh:
        raise ValueError(
            f"flex_attention: {name} is on the mesh {tensor.device_mesh} but query is on "
            f"{query.device_mesh}. Distribute them over one mesh."
        )


def sharded_dims(name: str, tensor: Any) -> Dims:
    """For each dimension of the mesh, the tensor's dimension that it shards, or None."""
    from torch.distributed.tensor import Replicate, Shard

    dims: Dims = []
    for placement, ranks in zip(tensor.placements, tensor.device_mesh.shape, strict=True):
        if type(placement) is Shard and placement.dim % 4 <= SEQUENCE:
            dims.append(placement.dim % 4 if ranks > 1 else None)
        elif type(placement) is Replicate or ranks == 1:
            dims.append(None)
        else:
            raise ValueError(
                f"flex_attention: {name} has the placement {placement!r}, which cannot be served. "
                "Redistribute it to Replicate(), or to Shard(0), Shard(1) or Shard(2) for batch, "
                "heads or sequence."
            )
    return dims


def placements_for(dims: Sequence[int | None]) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    return [Replicate() if dim is None else Shard(dim) for dim in dims]


def key_heads_for(heads: Span, query: Any, key: Any) -> Span:
    if not heads.length:
        return Span(0, 0)
    group = query.shape[1] // key.shape[1]
    return Span(heads.start // group, (heads.stop + group - 1) // group)


def choose_sharding(query: Any, key: Any, value: Any, balanced: bool) -> Sharding:
    """Where keys are sharded the query follows them, so that no rank gathers a sequence of keys."""
    mesh = query.device_mesh
    of_query, of_key, of_value = map(sharded_dims, ("query", "key", "value"), (query, key, value))
    if any(None not in pair and pair[0] != pair[1] for pair in zip(of_key, of_value, strict=True)):
        raise ValueError(
            f"flex_attention: value has the placements {value.placements} but key has "
            f"{key.placements}. Redistribute value to those of key."
        )
    key_dims = [v if k is None else k for k, v in zip(of_key, of_value, strict=True)]
    query_dims = [q if k is None else k for q, k in zip(of_query, key_dims, strict=True)]
    ring_group, ring = _ring(mesh, key_dims)
    in_order = of_query if SEQUENCE in of_query else key_dims
    parts = [ranks for ranks, dim in zip(mesh.shape, in_order, strict=True) if dim == SEQUENCE]
    sharding = Sharding(
        mesh_shape=list(mesh.shape),
        coordinate=list(mesh.get_coordinate()),
        groups=[mesh.get_group(dim).group_name for dim in range(mesh.ndim)],
        query_dims=query_dims,
        key_dims=key_dims,
        ring_group=ring_group,
        ring=ring,
        balanced_over=math.prod(parts) if balanced else 1,
    )
    for dim in (BATCH, HEAD):
        if dim in key_dims and not _covers(sharding, dim, query, key):
            key_dims = [None if each == dim else each for each in key_dims]
    return sharding._replace(key_dims=key_dims)


def every_coordinate(sharding: Sharding) -> list[Coordinate]:
    return list(itertools.product(*map(range, sharding.mesh_shape)))


def _covers(sharding: Sharding, dim: int, query: Any, key: Any) -> bool:
    """Whether every rank has the key heads, or the batch entries, that its queries read."""
    if dim == BATCH and shares_keys(query, key):
        return False
    for at in every_coordinate(sharding):
        needed = sharding.span(sharding.query_dims, dim, query.shape[dim], at)
        needed = key_heads_for(needed, query, key) if dim == HEAD else needed
        held = sharding.span(sharding.key_dims, dim, key.shape[dim], at)
        if (needed & held).length != needed.length:
            return False
    return True


def _ring(mesh: Any, key_dims: Dims) -> tuple[str, list[list[int]]]:
    """The group that shares a sequence of keys, and the coordinate of each of its ranks."""
    axes = [axis for axis, dim in enumerate(key_dims) if dim == SEQUENCE]
    if not axes:
        return "", [list(mesh.get_coordinate())]
    if len(axes) == 1:
        group = mesh.get_group(axes[0])
    elif math.prod(mesh.shape[axis] for axis in axes) == dist.get_world_size():
        group = dist.group.WORLD
    else:
        raise ValueError(
            f"flex_attention: key is sharded by sequence over the mesh's dimensions {axes}, whose "
            "ranks have no process group in common. Use a mesh in which they are one dimension."
        )
    return group.group_name, coordinates_of(mesh, dist.get_process_group_ranks(group))
