"""The workers' steps for a graph that runs without the host, as GE's do.

Shapes are static and nothing reads a tensor's values. Dynamo traces the rest, so these steps and
the eager ones that they extend can take turns on one worker.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_npu_ext.afd import graph_ops
from torch_npu_ext.afd.engine import Engine, Place, check_results
from torch_npu_ext.afd.through_ops import OpsSender, OpsServer
from torch_npu_ext.compat.frames import mark_static
from torch_npu_ext.meta.afd.schedule_context import READY, RUN_FLAG
from torch_npu_ext.ops.afd.schedulers import attention_worker_scheduler_, ffn_worker_scheduler_


class GraphSender(OpsSender):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._flags_by_token = self._flags.flatten(0, 1)
        self._all_tables = torch.stack(self._tables)  # so that the layer may be symbolic
        mark_static(self._context, self._positions, self._flags_by_token, self._all_tables)

    def send_in_graph(self, x: Tensor, expert_ids: Tensor, layer: int, micro_batch: int) -> Tensor:
        """Returns the ids that are out of range, among zeros. If there is one, nothing is sent."""
        config, positions, ids = self._layout.config, self._positions[0], expert_ids.long()
        is_bad = ((ids < 0) | (ids >= config.experts)).long()
        # After a stop, a dead rank may still hold the record, and the send would wait for it.
        is_running = self._context[RUN_FLAG.offset].int() != 0
        is_sent = (positions < x.shape[0]) & is_running & (is_bad.sum() == 0)
        flags = torch.logical_not(is_sent).int() * READY
        mask = graph_ops.write_flags(
            self._flags_by_token,
            (positions + micro_batch * config.batch_size)[:, None],
            flags[:, None].expand(-1, self._layout.slots).contiguous(),
            is_sent[None],
        )
        self._send(
            self._padded(x.to(config.dtype))[None],
            self._padded(ids.int())[None],
            mask,
            self._all_tables[layer],
            micro_batch,
        )
        return ids * is_bad

    def collect_in_graph(self, weights: Tensor) -> Tensor:
        attention_worker_scheduler_(self._context)
        return self._combine(self._padded(weights))[: weights.shape[0]]

    def _padded(self, rows: Tensor) -> Tensor:
        """torchair cannot pad by a symbolic amount, so this repeats the first row."""
        positions = self._positions[0]
        return rows.index_select(0, positions * (positions < rows.shape[0]).long())


class GraphServer(OpsServer):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        config, (sessions, tokens, slots, _) = self._layout.config, self._room
        self._counts_shape = [config.layers, len(config.experts_of(self._group.rank))]
        self._rows = torch.arange(sessions * tokens * slots, device=self._group.device)
        mark_static(self._context, self._rows)

    def step(self, experts: Callable[..., Tensor]) -> None:
        """Takes what has arrived, and answers it. `experts` gets all the room, and the counts."""
        config, (layers, own) = self._layout.config, self._counts_shape
        ffn_worker_scheduler_(self._context)
        x, group_list, origins, scales, row_count = self._batch()
        ids, sizes = group_list[:, 0], group_list[:, 1]
        # On the device, what follows the first empty group is garbage.
        is_real = ((sizes == 0).int().cumsum(0, dtype=torch.int32) == 0).long()
        counts = torch.zeros_like(sizes).scatter_add(0, ids * is_real, sizes * is_real)
        counts = counts[: layers * own].reshape(layers, own)
        if config.quantize:
            x = (x.float() * scales[:, None]).to(config.dtype)
        is_an_experts = self._rows < counts.sum()  # The filler's rows come last.
        results = check_results(experts(x, counts), x.shape, x.device, config.dtype)
        self._send(results.masked_fill(~is_an_experts[:, None], 0), origins, row_count)


ENGINE = Engine(GraphSender, GraphServer)
