"""A layout for sparse masks: each block of queries is a batch entry, with just the keys it sees."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.npu.occupancy import BLOCK
from torch_npu_ext.npu.targets.interface import STATISTIC_COLUMNS


class Positions(NamedTuple):
    """For each of the `B * blocks` entries: its batch entry, its queries and its keys.

    They broadcast to `[entries, 1, BLOCK, longest list]`. A block that overhangs the edge, and a
    list that is shorter than the longest, are filled with positions that exist but are not real.
    """

    batch: Tensor
    q_idx: Tensor
    kv_idx: Tensor
    is_real_query: Tensor
    is_real_key: Tensor

    @classmethod
    def of(cls, seen: Tensor, queries: int, keys: int, device: torch.device) -> "Positions":
        """`seen` is `[B, rows, columns]`, on the CPU."""
        rows, lists = seen.shape[1], seen.flatten(0, 1).to(torch.uint8)
        is_listed, columns = lists.sort(dim=1, descending=True, stable=True)
        longest = int(lists.sum(1).max())
        starts = (columns * BLOCK).where(is_listed == 1, keys)[:, :longest].to(device)
        entry = torch.arange(len(lists), device=device).view(-1, 1, 1, 1)
        within = torch.arange(BLOCK, device=device)
        q_idx = entry % rows * BLOCK + within[:, None]
        kv_idx = (starts[..., None] + within).view(len(lists), 1, 1, -1)
        return cls(
            batch=entry // rows,
            q_idx=q_idx.clamp_max(queries - 1),
            kv_idx=kv_idx.clamp_max(keys - 1),
            is_real_query=q_idx < queries,
            is_real_key=kv_idx < keys,
        )


class Gathering(NamedTuple):
    """A Layout. Each of its tensors numbers rows of an array that is flattened to `[rows, X]`."""

    key_shape: tuple[int, int, int]
    query_rows: Tensor
    key_rows: Tensor
    result_rows: Tensor

    @classmethod
    def of(cls, positions: Positions, query: Tensor, key: Tensor) -> "Gathering":
        def rows(tensor: Tensor, index: Tensor) -> Tensor:
            _, heads, length, _ = tensor.shape
            head = torch.arange(heads, device=tensor.device)[:, None]
            return (positions.batch[..., 0] * heads + head) * length + index.flatten(2)

        batches, heads, queries, _ = query.shape
        query_rows = rows(query, positions.q_idx)
        numbered = torch.arange(query_rows.numel(), device=query.device)
        by_head = numbered.view(batches, -1, heads, BLOCK).transpose(1, 2).flatten(2)
        return cls(
            key_shape=(batches, key.shape[1], key.shape[2]),
            query_rows=query_rows,
            key_rows=rows(key, positions.kv_idx),
            result_rows=by_head[..., :queries].contiguous(),
        )

    def settings(self) -> dict[str, Any]:
        return {"inner_precise": 2}  # The queries that fill the last block see nothing.

    def queries_in(self, rows: Tensor) -> Tensor:
        return _picked(rows, self.query_rows)

    def statistic_in(self, rows: Tensor) -> Tensor:
        return self.queries_in(rows)

    def keys_in(self, rows: Tensor) -> Tensor:
        return _picked(rows, self.key_rows)

    def queries_out(self, rows: Tensor) -> Tensor:
        return _picked(rows, self.result_rows)

    def statistic_out(self, rows: Tensor) -> Tensor:
        return _picked(rows.view(-1, STATISTIC_COLUMNS)[:, :1], self.result_rows)

    def key_gradients_out(self, rows: Tensor) -> Tensor:
        total = rows.new_zeros(*self.key_shape, rows.shape[3], dtype=torch.float32)
        total.flatten(0, 2).index_add_(0, self.key_rows.flatten(), rows.flatten(0, 2).float())
        return total


def _picked(array: Tensor, rows: Tensor) -> Tensor:
    return array.flatten(0, -2).index_select(0, rows.flatten()).unflatten(0, rows.shape)
