"""The lengths of varlen_attn's sequences, read and checked on the host."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.arguments import VarlenArguments
from torch_npu_ext.meta.attention.block_lists import MAX_LENGTH


class Lengths(NamedTuple):
    """Each has one entry for each sequence, as a list or an array. In pages all keys start at 0."""

    query_starts: Any
    queries: Any
    key_starts: Any
    keys: Any


def checked_lengths(args: VarlenArguments, on_host: Mapping[str, Tensor]) -> Lengths:
    """`on_host` has the call's index tensors, by name."""
    query_starts, queries = _spans("cu_seq_q", on_host["cu_seq_q"], "query", args.query.shape[0])
    if args.block_table is None:
        key_starts, room = _spans("cu_seq_k", on_host["cu_seq_k"], "key", args.key.shape[0])
        way_out = "cu_seq_k gives it room for {} keys. Correct one of the two."
    else:
        key_starts = [0] * len(queries)
        room = [args.block_table.shape[1] * args.key.shape[1]] * len(queries)
        way_out = "its row of block_table has room for {} keys. Give the table more columns."
    keys = room
    if args.seqused_k is not None:
        keys = on_host["seqused_k"].tolist()
        for number, (length, most) in enumerate(zip(keys, room, strict=True)):
            if not 0 <= length <= most:
                why = "a length cannot be negative." if length < 0 else way_out.format(most)
                raise ValueError(f"varlen_attn: seqused_k[{number}] is {length}, but {why}")
    for name, lengths, limit in zip(("max_q", "max_k"), (queries, keys), args.longest, strict=True):
        _check_longest(name, lengths, limit)
    if args.block_table is not None:
        _check_pages(on_host["block_table"], on_host["seqused_k"], *args.key.shape[:2])
    return Lengths(query_starts=query_starts, queries=queries, key_starts=key_starts, keys=keys)


def _spans(name: str, offsets: Tensor, of: str, tokens: int) -> tuple[list[int], list[int]]:
    edges = offsets.tolist()
    lengths = list(map(operator.sub, edges[1:], edges))
    if edges[0] != 0:
        raise ValueError(f"varlen_attn: {name} begins with {edges[0]}. Begin it with 0.")
    if min(lengths, default=0) < 0:
        at = next(n for n, (a, b) in enumerate(itertools.pairwise(edges), 1) if b < a)
        raise ValueError(
            f"varlen_attn: {name} falls from {edges[at - 1]} to {edges[at]} at entry {at}. "
            "Pass the running total of the lengths."
        )
    if edges[-1] > tokens or tokens > MAX_LENGTH:
        raise ValueError(
            f"varlen_attn: {name} ends at {edges[-1]}, and {of} has {tokens} tokens. It may not "
            f"pass them, and they are limited to {MAX_LENGTH}."
        )
    return edges[:-1], lengths


def _check_longest(name: str, lengths: Sequence[int], limit: int) -> None:
    if (longest := max(lengths, default=0)) > min(limit, MAX_LENGTH):
        raise ValueError(
            f"varlen_attn: sequence {lengths.index(longest)} has length {longest}, but {name} is "
            f"{limit}. Pass at least the longest length, which is limited to {MAX_LENGTH}."
        )


def _check_pages(table: Tensor, keys: Tensor, pages: int, page_size: int) -> None:
    """The entries beyond a sequence's length may hold anything."""
    if not table.numel():
        return
    low, high = table.aminmax()
    if int(low) >= 0 and int(high) < pages:
        return
    is_used = torch.arange(table.shape[1], device="cpu") * page_size < keys[:, None]
    if len(wrong := (((table < 0) | (table >= pages)) & is_used).nonzero()):
        row, column = wrong[0].tolist()
        raise IndexError(
            f"varlen_attn: block_table[{row}, {column}] is {int(table[row, column])}, but the "
            f"cache has {pages} pages. Give each of a sequence's keys a page in that range."
        )
