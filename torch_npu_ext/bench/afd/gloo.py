"""The routed exchange as one would write it with Gloo's send and recv and torch's indexing."""

from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.afd import Config
from torch_npu_ext.afd.ffn_worker import Experts

ATTENTION_RANK, FFN_RANK = 0, 1


class GlooExchange:
    """For one rank on each side, which spares it the split by rank. Its buffers are reused."""

    def __init__(self, gloo: Any, config: Config) -> None:
        self._gloo, self._slots = gloo, config.top_k + 1
        rows = config.batch_size * self._slots
        self._head = torch.full([1 + rows], config.experts)  # the row count, then the expert ids
        self._rows, self._sorted = torch.empty(2, rows, config.hidden_size, dtype=config.dtype)
        self._token_of_row = torch.arange(rows) // self._slots
        self._weights = torch.ones(config.batch_size, self._slots, 1, dtype=config.dtype)

    def exchange(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        tokens, count = len(x), len(x) * self._slots
        self._head[0] = count
        self._head[1:].view(-1, self._slots)[:tokens, :-1] = expert_ids
        rows = torch.index_select(x, 0, self._token_of_row[:count], out=self._rows[:count])
        for work in [self._gloo.send([part], FFN_RANK, 0) for part in (self._head, rows)]:
            work.wait()
        self._weights[:tokens, :-1, 0] = weights
        self._gloo.recv([rows], FFN_RANK, 0).wait()
        return rows.view(tokens, self._slots, -1).mul_(self._weights[:tokens]).sum(1)

    def finish(self) -> None:
        self._head[0] = 0
        self._gloo.send([self._head], FFN_RANK, 0).wait()

    def serve(self, experts: Experts) -> None:
        while True:
            self._gloo.recv([self._head], ATTENTION_RANK, 0).wait()
            if not (count := int(self._head[0])):
                return
            rows = self._rows[:count]
            arriving = self._gloo.recv([rows], ATTENTION_RANK, 0)
            ids, order = self._head[1 : 1 + count].sort(stable=True)
            present, counts = ids.unique_consecutive(return_counts=True)
            arriving.wait()
            x = torch.index_select(rows, 0, order, out=self._sorted[:count])
            results = experts(x, dict(zip(present.tolist(), counts.tolist(), strict=True)), 0)
            torch.index_select(results, 0, order.argsort(), out=rows)
            self._gloo.send([rows], ATTENTION_RANK, 0).wait()
