"""The vendor's TND layout, in which the tokens of all sequences follow one another."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.npu.sequences import Sequences
from torch_npu_ext.npu.targets.interface import STATISTIC_COLUMNS


class Packing(NamedTuple):
    """A Layout.

    The op's statistics have the shape `[T, H, 8]`, but each sequence's share of their memory is
    `[H, its length, 8]`. `places` says where each of `[B, H, Sq]` lies there, and `sources` is its
    inverse. Asking for another order needs a recent CANN, and `_v2` ignores the request.
    """

    batches: int
    heads: int
    query_ends: list[int]
    key_ends: list[int]
    places: Tensor
    sources: Tensor
    empty_rows: Tensor | None
    unseen_keys: Tensor | None

    @classmethod
    def of(cls, sequences: Sequences, batches: int, heads: int, device: torch.device) -> "Packing":
        lengths, is_padding = sequences.query_lengths, ~sequences.is_real
        ends, of_row = lengths.cumsum(0), torch.repeat_interleave(lengths)
        of_first_head = torch.arange(len(of_row), device="cpu") + (ends - lengths)[of_row] * (
            heads - 1
        )
        by_row = torch.stack([of_first_head, lengths[of_row]]).view(2, batches, 1, -1).to(device)
        places = (by_row[0] + torch.arange(heads, device=device)[:, None] * by_row[1]).flatten()
        rows = torch.arange(len(places), device=device)
        empty_rows, unseen_keys = (
            is_padding.repeat_interleave(counts).view(batches, 1, -1, 1)
            for counts in (lengths, sequences.key_lengths)
        )
        return cls(
            batches=batches,
            heads=heads,
            query_ends=ends.tolist(),
            key_ends=sequences.key_lengths.cumsum(0).tolist(),
            places=places,
            sources=torch.empty_like(rows).scatter_(0, places, rows),
            empty_rows=empty_rows.to(device) if empty_rows.any() else None,
            unseen_keys=unseen_keys.to(device) if unseen_keys.any() else None,
        )

    def settings(self) -> dict[str, Any]:
        return {
            "input_layout": "TND",
            "actual_seq_qlen": self.query_ends,
            "actual_seq_kvlen": self.key_ends,
            "inner_precise": 0,  # Padding is a sequence, so the op itself meets no empty row.
        }

    def queries_in(self, rows: Tensor) -> Tensor:
        return rows.transpose(1, 2).contiguous().flatten(0, 1)

    def keys_in(self, rows: Tensor) -> Tensor:
        return self.queries_in(rows)

    def queries_out(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (self.batches, -1)).transpose(1, 2)

    def key_gradients_out(self, rows: Tensor) -> Tensor:
        # Nothing says that the op writes the gradients of a sequence without queries.
        gradients = self.queries_out(rows)
        return gradients if self.unseen_keys is None else gradients.masked_fill(self.unseen_keys, 0)

    def statistic_in(self, rows: Tensor) -> Tensor:
        packed = rows.reshape(-1, STATISTIC_COLUMNS).index_select(0, self.sources)
        return packed.view(-1, self.heads, STATISTIC_COLUMNS)

    def statistic_out(self, rows: Tensor) -> Tensor:
        column = rows.view(-1, STATISTIC_COLUMNS)[:, 0]
        return column.index_select(0, self.places).view(self.batches, self.heads, -1, 1)
