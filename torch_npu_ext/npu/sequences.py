"""Finds the sequences in a mask: runs of queries that see only their own run of keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.mods.runs import Intervals
from torch_npu_ext.npu.targets.interface import BAND, BOTTOM_RIGHT, TOP_LEFT, WHOLE_MASK


class Sequences(NamedTuple):
    """They cover the queries and the keys of the flattened batch, in order.

    Padding is a sequence too, though not `is_real`. It may have keys and no queries. One sparse
    mode holds inside every sequence, and `pairs` is what it computes for each head.
    """

    query_lengths: Tensor
    key_lengths: Tensor
    is_real: Tensor
    sparse_mode: int
    before: int
    after: int
    pairs: int


def find_sequences(intervals: Intervals, batches: int, keys: int) -> Sequences | None:
    starts = torch.arange(batches, device="cpu")[:, None] * keys
    first, stop = ((end + starts).flatten() for end in intervals)
    if not (rows := (stop > first).nonzero()[:, 0]).numel():
        return None
    tokens, first, stop = len(first), first[rows], stop[rows]
    opens = torch.nn.functional.pad(first[1:] >= stop[:-1], (1, 0), value=True)
    closes = opens.roll(-1)
    query_lengths = _with_gaps(rows[opens], rows[closes] + 1, tokens)
    key_lengths = _with_gaps(first[opens], stop[closes], batches * keys)
    is_real = torch.arange(len(query_lengths), device="cpu") % 2 == 1
    if ((key_lengths <= 0) & (query_lengths > 0)).any():
        return None
    exists = key_lengths > 0
    query_lengths, key_lengths, is_real = (
        query_lengths[exists],
        key_lengths[exists],
        is_real[exists],
    )

    of_row = torch.repeat_interleave(query_lengths)
    if int((in_real := is_real[of_row]).sum()) != len(rows):
        return None  # A row in the middle of a sequence sees nothing.
    place = torch.arange(tokens, device="cpu") - (query_lengths.cumsum(0) - query_lengths)[of_row]
    key_starts = (key_lengths.cumsum(0) - key_lengths)[of_row][in_real]
    first, stop, own_keys = first - key_starts, stop - key_starts, key_lengths[of_row]
    diagonal = place + own_keys - query_lengths[of_row]
    before = int((diagonal[in_real] - first).max())
    after = int((stop - 1 - diagonal[in_real]).max())
    zero = torch.zeros_like(place)
    for mode, low, high in (
        (WHOLE_MASK, zero, own_keys),
        (BOTTOM_RIGHT, zero, diagonal + 1),
        (TOP_LEFT, zero, place + 1),
        (BAND, diagonal - before, diagonal + after + 1),
    ):
        low, high = low.clamp(min=0), high.minimum(own_keys)
        # The vendor refuses a mode that leaves a row empty, even a row of padding.
        if low[in_real].equal(first) and high[in_real].equal(stop) and (high > low).all():
            pairs = int((high - low).sum())
            return Sequences(query_lengths, key_lengths, is_real, mode, before, after, pairs)
    return None


def _with_gaps(starts: Tensor, stops: Tensor, total: int) -> Tensor:
    """The lengths of the gap before each run and of that run, and then of the last gap."""
    edges = torch.stack([starts, stops], 1).flatten()
    return torch.cat([edges.new_zeros(1), edges, edges.new_full((1,), total)]).diff()
