"""The workers' steps on the CPU: the ops' kernels, with arguments that are prepared once.

The dispatcher and the ops' checks would take about as long as a small batch does, and the
layout has settled all that they check. Both ends being ours, a rank also gets each token only
once, however many of its experts the token goes to.
"""

import ctypes

import torch
from torch import Tensor

from torch_npu_ext.afd.engine import Batch, Engine, Place, refuse_expert
from torch_npu_ext.afd_runtime.cpu import structs
from torch_npu_ext.afd_runtime.cpu.library import DONE, PENDING
from torch_npu_ext.afd_runtime.cpu.registry import context_bytes, find_registration
from torch_npu_ext.afd_runtime.cpu.schedulers import missing_slots
from torch_npu_ext.afd_runtime.cpu.structs import (
    ARRIVAL_BYTES,
    COUNT_BYTES,
    RESULT_ROUTE_BYTES,
    TOKEN_ROUTE_BYTES,
    Scratch,
)
from torch_npu_ext.afd_runtime.cpu.waiting import timed_out, wait
from torch_npu_ext.afd_runtime.transport.delivery import Delivery, rows_by_rank
from torch_npu_ext.meta.afd.receives import SCALE_BYTES, TOKEN_DTYPES
from torch_npu_ext.meta.afd.schedule_context import ATTENTION, FFN, WORD_BYTES, Side

_CPU = torch.device("cpu")


class _End:
    """What both ends keep: the holder's record, and the way to the ranks that they write to."""

    def __init__(self, op: str, place: Place, side: Side, ranks: range, row_bytes: int) -> None:
        self._op, (layout, self._group, context) = op, place
        self._config = layout.config
        self._registration = find_registration(op, side, context, context_bytes(op, context))
        self._kernels, self._context = self._registration.kernels, context.data_ptr()
        self._peers, self._row_bytes = self._group.peers, row_bytes
        self._rows_to = Scratch(COUNT_BYTES * layout.world_size)
        self._row_counts = self._rows_to.counts(layout.world_size)
        self._mapped: Delivery | None = None
        if all(self._peers[rank].address for rank in ranks):
            self._mapped = Delivery(self._peers, dict.fromkeys(ranks, 0), row_bytes)

    def _delivery(self) -> Delivery:
        return self._mapped or Delivery(
            self._peers, rows_by_rank(self._row_counts), self._row_bytes
        )

    def _why_hopeless(self) -> str | None:
        return self._registration.why_hopeless(self._op)


class DirectSender(_End):
    def __init__(self, place: Place) -> None:
        layout, rank, config = place.layout, place.group.rank, place.layout.config
        hidden, is_bfloat16 = config.hidden_size, config.dtype is torch.bfloat16
        ffn_ranks = range(config.attention_ranks, layout.world_size)
        super().__init__(
            "AttentionWorker", place, ATTENTION, ffn_ranks, 2 * hidden + 2 * WORD_BYTES
        )
        fields, slots = self._registration.fields, self._registration.slots
        self._tables = layout.expert_rank_tables(rank)
        self._table_addresses = [table.data_ptr() for table in self._tables]
        self._routes, self._quantised = (
            Scratch(TOKEN_ROUTE_BYTES * slots),
            Scratch(hidden + SCALE_BYTES),
        )
        theirs, own = layout.ffn_window, layout.attention_window
        self._sends, self._combines = [], []
        for micro_batch in range(config.micro_batches):
            send = structs.TokenSend(
                is_bfloat16=is_bfloat16,
                hidden=hidden,
                batch=config.batch_size,
                routed=config.top_k,
                slots=layout.slots,
                experts=config.experts,
                table_width=self._tables.shape[-1],
                world_size=layout.world_size,
                session=rank,
                record_offset=theirs.record_offset(rank, micro_batch),
                rows_offset=theirs.rows_offset(rank, micro_batch),
                row_stride=theirs.row_stride,
                routes=self._routes.address,
                rows_to=self._rows_to.address,
                own_flags=fields.token_info_buf + own.flags_offset(micro_batch),
                quantised=self._quantised.address if config.quantize else 0,
                scale_offset=hidden,
                shares_rows=True,
            )
            combine = structs.Combine(
                memory=self._registration.memory_address,
                rows=fields.token_info_buf + own.rows_offset(micro_batch),
                context=self._context,
                is_bfloat16=is_bfloat16,
                hidden=hidden,
                routed=config.top_k,
                micro_batch=micro_batch,
                waits=True,
                obeys_stop=True,
            )
            self._sends.append(send)
            self._combines.append(combine)
        self._oldest = 0

    def route(self, x: Tensor, expert_ids: Tensor, layer: int, micro_batch: int) -> None:
        if x.dtype is not self._config.dtype:
            x = x.to(self._config.dtype)
        if expert_ids.dtype is not torch.int64 and expert_ids.dtype is not torch.int32:
            expert_ids = expert_ids.int()
        x, expert_ids, send = _dense(x), _dense(expert_ids), self._sends[micro_batch]
        send.x, send.expert_ids, send.active = x.data_ptr(), expert_ids.data_ptr(), x.shape[0]
        send.has_int64_ids = expert_ids.dtype is torch.int64
        send.table, send.layer = self._table_addresses[layer], layer
        if self._kernels.route_tokens(ctypes.addressof(send)) != DONE:
            refuse_expert(send.fault.value, self._config.experts)
        self._routed = [(send, x)]

    def send(self) -> None:
        # The round trip has freed the record, so nothing waits here or asks a remote rank.
        (send, _rows_kept_alive), delivery = self._routed.pop(), self._delivery()
        send.destinations = delivery.address
        wait(self._kernels.tokens_turn, (ctypes.addressof(send),), None, self._why_hopeless)
        delivery.post(self._group.address)

    def collect(self, weights: Tensor, timeout_s: float | None) -> Tensor:
        config, combine, weights = self._config, self._combines[self._oldest], _dense(weights)
        combine.tokens, combine.tokens_done = weights.shape[0], 0
        sums = torch.empty(combine.tokens, config.hidden_size, dtype=config.dtype, device=_CPU)
        combine.weights, combine.y = weights.data_ptr(), sums.data_ptr()
        kernel, arguments = self._kernels.combine_turn, (ctypes.addressof(combine),)
        if wait(kernel, arguments, timeout_s, self._why_hopeless) == PENDING:
            raise timed_out(self._op, timeout_s, missing_slots(self._registration, self._oldest))
        self._oldest = (self._oldest + 1) % config.micro_batches
        return sums


class DirectServer(_End):
    def __init__(self, place: Place) -> None:
        layout, config = place.layout, place.layout.config
        result_bytes = 2 * config.hidden_size
        super().__init__("FfnWorker", place, FFN, range(config.attention_ranks), result_bytes)
        fields, local_ids = self._registration.fields, layout.local_ids(place.group.rank)
        most_rows = fields.session_num * self._registration.slots
        self._token_dtype = TOKEN_DTYPES[layout.token_dtype]
        self._out_num = ctypes.c_uint32.from_address(self._context + FFN.own["out_num"].offset)
        self._scales = torch.zeros(most_rows, dtype=torch.float32, device=_CPU)
        self._origins = [Scratch(WORD_BYTES * most_rows) for _ in range(4)]
        group_list = Scratch(2 * COUNT_BYTES * local_ids)
        self._groups = group_list.counts(2 * local_ids)
        sizes = (COUNT_BYTES, COUNT_BYTES * local_ids, ARRIVAL_BYTES * most_rows)
        self._scratch = [*map(Scratch, sizes), Scratch(RESULT_ROUTE_BYTES * most_rows)]
        row_count, next_row, arrived, routes = (scratch.address for scratch in self._scratch)
        sessions, micro_batches, tokens, slots = (origin.address for origin in self._origins)
        self._batching = structs.Batching(
            memory=self._registration.memory_address,
            rows=fields.token_data_buf,
            row_stride=layout.ffn_row_bytes,
            row_bytes=config.hidden_size * self._token_dtype.itemsize,
            slots_per_token=layout.slots,
            has_scale=config.quantize,
            experts=local_ids,
            awaited=-1,
            group_list=group_list.address,
            sessions=sessions,
            micro_batches=micro_batches,
            tokens=tokens,
            slots=slots,
            scales=self._scales.data_ptr(),
            row_count=row_count,
            next_row=next_row,
            arrived=arrived,
            shares_rows=True,
        )
        self._send = structs.ResultSend(
            row_bytes=result_bytes,
            session_count=config.attention_ranks,
            micro_batches=config.micro_batches,
            batch=config.batch_size,
            slots=layout.slots,
            world_size=layout.world_size,
            rows_offset=layout.attention_window.rows_offset(0),
            row_stride=layout.attention_window.row_stride,
            routes=routes,
            rows_to=self._rows_to.address,
            folded=config.micro_batches,
        )

    def wait(self) -> None:
        # There is one micro-batch, and each session is a group of its own.
        arguments = (self._registration.memory_address, self._context, self._context, 0, 1)
        wait(self._kernels.ffn_turn, arguments, None, self._why_hopeless)

    def take(self) -> Batch:
        batching = self._batching
        batching.records = records = self._out_num.value
        batching.capacity = rows = self._kernels.count_taken_rows(batching.memory, records)
        x = torch.empty(rows, self._config.hidden_size, dtype=self._token_dtype, device=_CPU)
        batching.y = x.data_ptr()
        if self._kernels.batching_turn(ctypes.addressof(batching), 0, 0) != DONE:
            batching.fault.refuse(self._op, batching.fault.what)
        groups = self._groups[: 2 * batching.group_count].tolist()
        return Batch(x, self._scales, groups[::2], groups[1::2])

    def answer(self, results: Tensor, rows: slice) -> None:
        send, results, skipped = self._send, _dense(results), WORD_BYTES * rows.start
        send.x, send.rows = results.data_ptr(), rows.stop - rows.start
        send.sessions, send.micro_batch_ids, send.token_ids, send.slot_ids = [
            origin.address + skipped for origin in self._origins
        ]
        if self._kernels.route_results(address := ctypes.addressof(send)) != DONE:
            send.fault.refuse(self._op, send.fault.what)
        delivery = self._delivery()
        send.destinations = delivery.address
        self._kernels.results_turn(address)
        delivery.post(self._group.address)


def _dense(tensor: Tensor) -> Tensor:
    """With its values at its address, which the dispatcher would have seen to."""
    tensor = (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()
    if not tensor.data_ptr():
        raise ValueError(f"A {type(tensor).__name__} that has no memory of its own cannot be sent.")
    return tensor


ENGINE = Engine(DirectSender, DirectServer)
