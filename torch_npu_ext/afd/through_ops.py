"""The workers' steps as calls of the public ops. This is how they run on the NPU."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.afd.engine import Batch, Place, refuse_expert
from torch_npu_ext.afd.polling import poll
from torch_npu_ext.meta.afd.schedule_context import READY
from torch_npu_ext.meta.afd.sends import INT8_MODE
from torch_npu_ext.ops.afd import exchange as ops
from torch_npu_ext.ops.afd.schedulers import attention_worker_scheduler_, ffn_worker_scheduler_


def _schedule(scheduler: Any, context: Tensor) -> None:
    scheduler(context)
    if not context.is_cpu:  # The host can tell a stop from an arrival only once the op is done.
        torch.get_device_module(context.device).current_stream(context.device).synchronize()


class OpsSender:
    def __init__(self, place: Place) -> None:
        self._layout, self._group, self._context = place
        config, device = self._layout.config, self._group.device
        batch = config.batch_size

        def number(value: int) -> Tensor:
            return torch.tensor([value], dtype=torch.int32, device=device)

        self._session, self._layer_zero = number(self._group.rank), number(0)
        self._micro_batch_ids = [number(m) for m in range(config.micro_batches)]
        tables = self._layout.expert_rank_tables(self._group.rank)
        self._tables = [table.clone().to(device) for table in tables]
        self._x = torch.zeros(1, batch, config.hidden_size, dtype=config.dtype, device=device)
        self._ids = torch.zeros(1, batch, config.top_k, dtype=torch.int32, device=device)
        self._mask = torch.zeros(1, batch, dtype=torch.bool, device=device)
        self._positions = torch.arange(batch, device=device)[None]
        flags = self._group.window[: self._layout.attention_window.table_bytes]
        self._flags = flags.view(torch.int32).view(self._layout.flags_shape)
        self._oldest = 0

    def route(self, x: Tensor, expert_ids: Tensor, layer: int, micro_batch: int) -> None:
        # Before they are narrowed to 32 bits, and because the device would not check them.
        experts = self._layout.config.experts
        for expert in torch.stack(torch.aminmax(expert_ids)).tolist():
            if not 0 <= expert < experts:
                refuse_expert(expert, experts)
        tokens = x.shape[0]
        self._x[0, :tokens], self._ids[0, :tokens] = x, expert_ids
        torch.lt(self._positions, tokens, out=self._mask)
        self._routed = tokens, layer, micro_batch

    def send(self) -> None:
        tokens, layer, micro_batch = self._routed
        # The device sets the padding's flags too, but perhaps in the communicator's default window.
        self._flags[micro_batch, tokens:].fill_(READY)
        self._send(self._x, self._ids, self._mask, self._tables[layer], micro_batch)

    def _send(self, x: Tensor, ids: Tensor, mask: Tensor, table: Tensor, micro_batch: int) -> None:
        layout = self._layout
        ops.attention_to_ffn(
            x=x,
            session_id=self._session,
            micro_batch_id=self._micro_batch_ids[micro_batch],
            layer_id=self._layer_zero,
            expert_ids=ids,
            expert_rank_table=table,
            group=self._group.name,
            world_size=layout.world_size,
            ffn_token_info_table_shape=layout.records_shape,
            ffn_token_data_shape=layout.tokens_shape,
            attn_token_info_table_shape=layout.flags_shape,
            moe_expert_num=layout.config.experts,
            active_mask=mask,
            quant_mode=INT8_MODE if layout.config.quantize else 0,
            sync_flag=1,
            ffn_start_rank_id=layout.config.attention_ranks,
        )

    def collect(self, weights: Tensor, timeout_s: float | None) -> Tensor:
        config, flags = self._layout.config, self._flags[self._oldest]

        def missing() -> int:
            return int((flags.cpu() != READY).sum())

        if not poll(lambda: self._group.is_stopped or not missing(), timeout_s):
            raise TimeoutError(
                f"AttentionWorker: after timeout_s={timeout_s}, micro-batch {self._oldest} lacks "
                f"{missing()} of its results."
            )
        _schedule(attention_worker_scheduler_, self._context)
        tokens = weights.shape[0]
        padded = torch.nn.functional.pad(weights, (0, 0, 0, config.batch_size - tokens))
        return self._combine(padded)[:tokens]

    def _combine(self, weights: Tensor) -> Tensor:
        """The device finds a micro-batch by the number of weights, so they must be padded."""
        config, dtype = self._layout.config, self._layout.result_dtype
        self._oldest = (self._oldest + 1) % config.micro_batches
        return ops.attention_worker_combine(
            self._context, weights, self._layer_zero, config.hidden_size, token_dtype=dtype
        )[0]


class OpsServer:
    def __init__(self, place: Place) -> None:
        self._layout, self._group, self._context = place
        self._group.drops_late_results = True
        config = self._layout.config
        self._local_ids = self._layout.local_ids(self._group.rank)
        sessions = config.attention_ranks * config.micro_batches
        records = self._group.window.view(torch.int32)[: math.prod(self._layout.records_shape)]
        self._flags = records.view(sessions, -1)[:, 0]
        self._flags_shape = self._layout.flags_shape
        if not self._context.is_cpu:
            self._flags_shape = [1, config.micro_batches * config.batch_size, self._layout.slots]
        self._room = [sessions, config.batch_size, self._layout.slots, config.hidden_size]

    def wait(self) -> None:
        self.await_arrival()
        _schedule(ffn_worker_scheduler_, self._context)

    def await_arrival(self) -> None:
        """Until the scheduler would return at once."""
        poll(lambda: self._group.is_stopped or READY in self._flags.tolist())

    def take(self) -> Batch:
        x, group_list, self._origins, scales, _ = self._batch()
        # On the device, what follows the first empty group is garbage.
        groups = list(itertools.takewhile(lambda group: group[1], group_list.tolist()))
        return Batch(x, scales, [group[0] for group in groups], [group[1] for group in groups])

    def answer(self, results: Tensor, rows: slice) -> None:
        count = results.new_full([1], results.shape[0], dtype=torch.int64)
        self._send(results, [origin[rows] for origin in self._origins], count)

    def _batch(self) -> tuple[Tensor, Tensor, list[Tensor], Tensor, Tensor]:
        x, group_list, *origins, scales, count = ops.ffn_worker_batching(
            self._context, self._local_ids, self._room, token_dtype=self._layout.token_dtype
        )
        return x, group_list, self._destinations(*origins), scales, count

    def _send(self, results: Tensor, origins: list[Tensor], count: Tensor) -> None:
        sessions, micro_batches, tokens, slots = origins
        ops.ffn_to_attention(
            x=results,
            session_ids=sessions,
            micro_batch_ids=micro_batches,
            token_ids=tokens,
            expert_offsets=slots,
            actual_token_num=count,
            group=self._group.name,
            world_size=self._layout.world_size,
            token_info_table_shape=self._flags_shape,
            token_data_shape=[*self._flags_shape, self._layout.config.hidden_size],
        )

    def _destinations(
        self, sessions: Tensor, zeros: Tensor, tokens: Tensor, slots: Tensor
    ) -> list[Tensor]:
        """Batching saw each micro-batch as a session, and the send wants an attention rank's."""
        config = self._layout.config
        if config.micro_batches == 1:
            return [sessions, zeros, tokens, slots]
        ranks = sessions // config.micro_batches
        micro_batches = sessions - ranks * config.micro_batches
        if self._context.is_cpu:
            return [ranks, micro_batches, tokens, slots]
        return [ranks, zeros, tokens + micro_batches * config.batch_size, slots]
