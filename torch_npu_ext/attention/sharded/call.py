"""Runs a call whose query, key and value are DTensors. Dynamo traces only `stand_ins`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.attention.sharded import shards
from torch_npu_ext.attention.sharded.placements import (
    check_mesh,
    choose_sharding,
    every_coordinate,
)
from torch_npu_ext.compat.autograd import call_op, may_be_differentiated
from torch_npu_ext.compat.dispatcher import is_dtensor
from torch_npu_ext.compat.torchair import is_torchair_tracing
from torch_npu_ext.compat.tracing import has_values
from torch_npu_ext.meta.attention.arguments import Arguments, is_on_npu
from torch_npu_ext.meta.attention.block_lists import fitted_grid
from torch_npu_ext.meta.attention.captures import check_plain
from torch_npu_ext.meta.attention.flex_attention import check_arguments
from torch_npu_ext.meta.attention.sharded import ShardedArguments
from torch_npu_ext.meta.attention.sharding import BATCH, HEAD, Sharding
from torch_npu_ext.mods.lowering import Safe, lower
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.ops.attention.flex_attention import flex_attention
from torch_npu_ext.ops.attention.pair import autocast_qkv
from torch_npu_ext.ops.attention.routes import AUTO
from torch_npu_ext.ops.attention.sharded import sharded_flex_attention, unrolled
from torch_npu_ext.parallel.pieces import whole_sequences


def stand_ins(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Plain tensors of one element, with the whole tensors' shapes, for the usual checks."""
    for name, tensor in (("key", key), ("value", value)):
        if not is_dtensor(tensor):
            raise TypeError(
                f"flex_attention: query is a DTensor but {name} is {type(tensor).__name__}. Wrap "
                "it with DTensor.from_local, as Replicate() if every rank has the whole of it."
            )
    return [
        torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
        for tensor in (query, key, value)
    ]


def attend(
    whole: Arguments, query: Any, key: Any, value: Any, balanced: bool
) -> tuple[Tensor, ...]:
    """`out`, `lse` and `row_max`. `whole` has the stand-ins, and the captures as found."""
    check_mesh("key", key, query)
    check_mesh("value", value, query)
    if query.device_mesh.get_coordinate() is None:
        raise ValueError(
            f"flex_attention: query is on the mesh {query.device_mesh}, of which this rank is no "
            "part. Make the call only on the ranks of the mesh."
        )
    for table in whole.block_lists:
        check_plain("a list of block_mask", table)
    # A graph is compiled for the head counts. If tracing found that out only in backward, it would
    # have miscounted the symbolic sizes of the results.
    heads, _ = int(query.shape[1]), int(key.shape[1])
    extents = [query.shape[0], heads, query.shape[2], key.shape[2]]
    for_ge = is_on_npu(whole.query) and not has_values(whole.query) and is_torchair_tracing()
    if for_ge and may_be_differentiated([query, key, value]):
        # A DTensor's gradient comes with its strides, and GE cannot return symbolic ones.
        for size in (*query.shape, *key.shape, *value.shape):
            int(size)
    check_arguments(whole)
    if whole.block_lists and (for_ge or has_values(whole.query)):
        fitted_grid(whole.block_lists, whole.block_grid, *extents[2:])
    sharding = choose_sharding(query, key, value, balanced)
    fields: dict[str, Any] = whole._asdict() | {
        "tensors": [shards.local_capture(tensor, query, sharding) for tensor in whole.tensors],
        "query": shards.local_query(query, sharding),
        "key": shards.local_keys("key", key, query, sharding),
        "value": shards.local_keys("value", value, query, sharding),
        "dropout_seed": shards.seed_of_replicas(whole.dropout_seed, query.device, sharding),
    }
    args = ShardedArguments(extents=extents, sharding=str(sharding), **fields)
    out, lse, row_max, _ = _run(args, sharding, for_ge)
    return tuple(shards.like_query(t, query, sharding.query_dims) for t in (out, lse, row_max))


def _run(args: ShardedArguments, sharding: Sharding, for_ge: bool) -> Sequence[Tensor]:
    if for_ge:
        _check_no_shard_is_empty(args, sharding)
    if not sharding.splits_sequence and not _may_fail_alone(args, sharding):
        local = whole_sequences(args)
        return call_op(flex_attention, local, local.all_tensors())
    if not for_ge:
        return call_op(sharded_flex_attention, args, args.all_tensors())
    # Which keys travel is part of the graph, so it is compiled for these numbers.
    fixed: dict[str, Any] = {
        name: list(map(int, getattr(args, name))) for name in ("extents", "ints", "block_grid")
    }
    query, key, value = autocast_qkv(*(t.view(list(map(int, t.shape))) for t in args.qkv))
    return unrolled(args._replace(query=query, key=key, value=value, **fixed))


def _may_fail_alone(args: ShardedArguments, sharding: Sharding) -> bool:
    """Whether a rank may meet an error that the others do not. Telling them takes a message."""
    on_npu = is_on_npu(args.query)
    if set(sharding.query_dims) == {None} or (on_npu and not has_values(args.query)):
        return False  # A graph on the NPU clamps what is out of range.
    # The message is cheap on the CPU. On the NPU the host would have to wait for the device.
    safe = Safe.of(args.captures, args.extents) if on_npu else Safe()
    may_fault = any(mod and mod.checks for mod in lower(parse(args.mods), False, safe))
    lists_differ = any(
        counts.dim() >= 3 - dim and counts.shape[dim - 3] != 1
        for counts in args.block_lists[::2]
        for dim in (BATCH, HEAD)
        if dim in sharding.query_dims
    )
    return may_fault or lists_differ or args.route != AUTO


def _check_no_shard_is_empty(args: ShardedArguments, sharding: Sharding) -> None:
    batches, heads, queries, keys = args.extents
    for name, dims, sizes in (
        ("query", sharding.query_dims, {0: batches, 1: heads, 2: queries}),
        ("key", sharding.key_dims, {2: keys}),
    ):
        for at in every_coordinate(sharding):
            for dim, size in sizes.items():
                if dim in dims and not sharding.span(dims, dim, size, at).length:
                    raise ValueError(
                        f"flex_attention: {name} has size {size} in dimension {dim}, which leaves "
                        "a rank an empty shard, and torchair would drop that rank's collectives. "
                        "Pad it, or use eager or Inductor."
                    )
