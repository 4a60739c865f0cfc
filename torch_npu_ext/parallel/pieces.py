"""Turns a rectangle of the whole call into the arguments of an ordinary, local call."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.arguments import Arguments
from torch_npu_ext.meta.attention.block_lists import FULL, HIDDEN, PARTIAL, BlockGrid
from torch_npu_ext.meta.attention.sharded import ShardedArguments
from torch_npu_ext.meta.attention.sharding import BATCH, HEAD, Span, parse_sharding
from torch_npu_ext.mods.graph import Program
from torch_npu_ext.mods.operations import INDICES
from torch_npu_ext.mods.positions import shifted, with_block_states
from torch_npu_ext.mods.serialization import parse, serialize
from torch_npu_ext.portable.tiles import BlockMap, block_edges


class Piece(NamedTuple):
    """`queries` and `keys` are positions. `rows` and `columns` say where the rank has them."""

    queries: Span
    keys: Span
    rows: Span
    columns: Span


def part_of(tensor: Tensor, span: Span, dim: int = 2) -> Tensor:
    if span.length == tensor.shape[dim]:
        return tensor
    return tensor.narrow(dim, span.start, span.length)


def entries_and_heads(args: ShardedArguments) -> tuple[Span, Span]:
    sharding = parse_sharding(args.sharding)
    return sharding.own(BATCH, args.extents[0]), sharding.own(HEAD, args.extents[1])


def own_planes(args: ShardedArguments, table: Tensor, trailing: int) -> Tensor:
    """This rank's part of `[B or 1, H or 1, ...]`, from which leading 1s may be left out."""
    for dim, span in zip((-2 - trailing, -1 - trailing), entries_and_heads(args), strict=True):
        if table.dim() >= -dim and table.shape[dim] != 1:
            table = part_of(table, span, dim)
    return table


def offsets_of(args: ShardedArguments, piece: Piece | None) -> tuple[int, ...]:
    positions = (0, 0) if piece is None else (piece.queries.start, piece.keys.start)
    return *(span.start for span in entries_and_heads(args)), *positions


@functools.lru_cache(maxsize=1024)
def _rewritten(mods: str, rewrite: Callable[..., Program], *settings: Any) -> str:
    return serialize(rewrite(parse(mods), *settings))


def shifted_to(args: ShardedArguments, local: Arguments, offsets: Sequence[int]) -> Arguments:
    """An offset of 0 is added too, so that all ranks and pieces share one built kernel."""
    sharding = parse_sharding(args.sharding)
    by_dim = [dim in sharding.query_dims for dim in (BATCH, HEAD)] + [sharding.splits_sequence] * 2
    moved = [n for n, is_split in enumerate(by_dim) if is_split]
    return local._replace(
        mods=_rewritten(local.mods, shifted, tuple(INDICES[n] for n in moved)),
        ints=[*local.ints, *(offsets[n] for n in moved)],
    )


def _salted_seed(args: ShardedArguments, piece: Piece | None) -> Tensor | None:
    """Dropout counts pairs from 0 in every call. Only replicas may get the same bits from that."""
    sharding, seed = parse_sharding(args.sharding), args.dropout_seed
    axes = zip(sharding.coordinate, sharding.query_dims, strict=True)
    shard = [place for place, dim in axes if dim is not None]
    if seed is None or not shard:
        return seed
    salt = zlib.crc32(repr((shard, piece)).encode()) >> 1
    return torch.cat([seed.narrow(0, 0, 1) + salt, seed.narrow(0, 1, 1)])


def whole_sequences(args: ShardedArguments) -> Arguments:
    """The call of a rank that has all the queries and keys of its batch entries and heads."""
    lists = [own_planes(args, table, 1 + n % 2) for n, table in enumerate(args.block_lists)]
    local = args.for_flex(block_lists=lists, dropout_seed=_salted_seed(args, None))
    return shifted_to(args, local, offsets_of(args, None))


def call_for(
    args: ShardedArguments, blocks: BlockMap | None, piece: Piece, key: Tensor, value: Tensor
) -> Arguments:
    """`blocks` are those of the whole call, and None if the mask mod says all."""
    local = args.for_flex(
        query=part_of(args.query, piece.rows),
        key=part_of(key, piece.columns),
        value=part_of(value, piece.columns),
        block_lists=[],
        block_grid=[],
        dropout_seed=_salted_seed(args, piece),
    ).with_hints(mark=None)
    if blocks is not None:
        local = _with_blocks(args, local, blocks, piece)
    return shifted_to(args, local, offsets_of(args, piece))


def _with_blocks(
    args: ShardedArguments, local: Arguments, blocks: BlockMap, piece: Piece
) -> Arguments:
    device, (_, _, q_block, kv_block) = args.query.device, blocks.grid
    starts_inside_a_block = piece.queries.start % q_block or piece.keys.start % kv_block
    if starts_inside_a_block or not blocks.states.is_cpu:
        by_batch, by_head = (size != 1 for size in blocks.states.shape[:2])
        local = local._replace(
            mods=_rewritten(local.mods, with_block_states, by_batch, by_head),
            tensors=[*local.tensors, blocks.states.to(device, torch.int32)],
            ints=[*local.ints, q_block, kv_block],
        )
    if not blocks.states.is_cpu:  # A graph cannot read lists, so they would skip nothing.
        return local
    grid = BlockGrid(piece.queries.length, piece.keys.length, q_block, kv_block)
    states = _states_within(own_planes(args, blocks.states, 2), grid, piece)
    lists = [table.to(device) for state in (PARTIAL, FULL) for table in _as_lists(states == state)]
    return local._replace(block_lists=lists, block_grid=list(grid))


def _states_within(states: Tensor, grid: BlockGrid, piece: Piece) -> Tensor:
    """A block of the piece overlaps up to two by two blocks of the whole call."""
    lowest = highest = states
    for dim, span, block in ((2, piece.queries, grid.q_block), (3, piece.keys, grid.kv_block)):
        first, last = ((edge + span.start) // block for edge in block_edges(span.length, block))
        lowest = lowest.index_select(dim, first).minimum(lowest.index_select(dim, last))
        highest = highest.index_select(dim, first).maximum(highest.index_select(dim, last))
    return torch.where(lowest == FULL, FULL, torch.where(highest == HIDDEN, HIDDEN, PARTIAL))


def _as_lists(marked: Tensor) -> tuple[Tensor, Tensor]:
    order = marked.argsort(dim=-1, descending=True, stable=True)
    return marked.sum(-1, dtype=torch.int32), order.int()
