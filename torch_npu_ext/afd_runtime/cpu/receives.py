"""Batching and combine on CPU tensors, each prepared for one form of call (see forms.py).

Every run reads the context and finds its holder anew. What follows from the holder is worked out
again whenever that is another than in the last run.
"""

import ctypes
import itertools
import weakref

from torch import Tensor

from torch_npu_ext.afd_runtime.cpu import structs
from torch_npu_ext.afd_runtime.cpu.library import PENDING, REFUSED
from torch_npu_ext.afd_runtime.cpu.registry import Registration, context_bytes, find_registration
from torch_npu_ext.afd_runtime.cpu.schedulers import missing_sessions, missing_slots
from torch_npu_ext.afd_runtime.cpu.structs import ARRIVAL_BYTES, COUNT_BYTES, Fault, Scratch
from torch_npu_ext.afd_runtime.cpu.waiting import timed_out
from torch_npu_ext.compat.storage import empty_on_cpu
from torch_npu_ext.meta.afd.receives import (
    INT8_TOKENS,
    SCALE_BYTES,
    TOKEN_DTYPES,
    Batching,
    Combine,
)
from torch_npu_ext.meta.afd.schedule_context import ATTENTION, FFN, RUN_FLAG
from torch_npu_ext.meta.afd.schedulers import check_context_tensor, checked_cursor, refuse
from torch_npu_ext.meta.afd.windows import AttentionWindow, FfnWindow


class _PreparedReceive:
    def __init__(self, call: Batching | Combine, native: ctypes.Structure) -> None:
        self.op, self._native, self._arguments = call.op, native, (ctypes.addressof(native),)
        self._outputs = [(shape, (*shape[1:], 1), dtype) for shape, dtype in call.outputs()]
        self._waits = call.need_schedule
        # Weak, because a context must be refused once its holder is gone.
        self._registration: weakref.ref[Registration] | None = None

    def _allocate(self) -> tuple[Tensor, ...]:
        # The rows come last. With a small output that lives on behind them, malloc cannot reuse
        # their memory, and each layer of a graph faults in new pages.
        return tuple(itertools.starmap(empty_on_cpu, reversed(self._outputs)))[::-1]

    def _read(self, context: Tensor) -> bytes:
        if not context.is_contiguous():  # Strides are no part of a form.
            check_context_tensor(self.op, context)
        return context_bytes(self.op, context)

    def _why_hopeless(self, waiting: tuple[Registration, Tensor]) -> str | None:
        registration, context = waiting
        if registration.is_stopped or not context[RUN_FLAG.span].any():
            return f"{self.op}: the schedule was stopped before the micro-batch had arrived."
        return registration.why_hopeless(self.op)


class PreparedBatching(_PreparedReceive):
    def __init__(self, call: Batching) -> None:
        sessions, tokens, slots, hidden = call.max_out_shape
        native = structs.Batching(
            row_bytes=hidden * TOKEN_DTYPES[call.token_dtype].itemsize,
            has_scale=call.token_dtype == INT8_TOKENS,
            experts=call.expert_num,
            capacity=sessions * tokens * slots,
        )
        super().__init__(call, native)

    def run(
        self, context: Tensor, *_: object, timeout_s: float | None = None, **__: object
    ) -> tuple[Tensor, ...]:
        op, native = self.op, self._native
        content = self._read(context)
        registration = find_registration(op, FFN, context, content)
        if self._registration is None or self._registration() is not registration:
            self._fit(registration)
        fields = registration.fields
        if self._waits:
            awaited = checked_cursor(op, FFN, content, fields.micro_batch_num)
            records = fields.session_num
        else:
            awaited, records = -1, FFN.own["out_num"].read(content)
            if records > fields.session_num:
                rule = f"it must be at most session_num, {fields.session_num}"
                refuse(op, "out_num", records, rule)

        outputs = self._allocate()
        native.context, native.awaited, native.records = context.data_ptr(), awaited, records
        (
            native.y,
            native.group_list,
            native.sessions,
            native.micro_batches,
            native.tokens,
            native.slots,
            native.scales,
            native.row_count,
        ) = map(Tensor.data_ptr, outputs)
        kernel, waiting = registration.kernels.batching_turn, (registration, context)
        outcome = registration.wait(kernel, self._arguments, timeout_s, self._why_hopeless, waiting)
        if outcome == PENDING:
            raise timed_out(op, timeout_s, missing_sessions(registration, awaited, records))
        if outcome == REFUSED:
            _refuse_arrival(op, registration, native.fault)
        return outputs

    def _fit(self, registration: Registration) -> None:
        native, fields = self._native, registration.fields
        stride = fields.attn_to_ffn_token_size
        if stride < (needed := native.row_bytes + SCALE_BYTES * native.has_scale):
            rule = f"a row of max_out_shape[3] elements takes {needed} bytes"
            refuse(self.op, "attn_to_ffn_token_size", stride, rule)
        window = FfnWindow(
            sessions=fields.session_num,
            micro_batches=fields.micro_batch_num,
            slots=registration.slots,
            row_stride=stride,
        )
        _check_room(self.op, registration, window.bytes_needed(needed))
        counts_bytes = COUNT_BYTES * native.experts
        self._scratch = Scratch(counts_bytes + ARRIVAL_BYTES * window.sessions * window.slots)
        native.next_row, native.arrived = (
            self._scratch.address,
            self._scratch.address + counts_bytes,
        )
        native.memory, native.rows = registration.memory_address, fields.token_data_buf
        native.row_stride, native.slots_per_token = stride, fields.selected_expert_num
        self._registration = weakref.ref(registration)


class PreparedCombine(_PreparedReceive):
    def __init__(self, call: Combine) -> None:
        tokens, routed = call.expert_scales.shape
        native = structs.Combine(
            is_bfloat16=call.token_dtype,
            hidden=call.hidden_size,
            tokens=tokens,
            routed=routed,
            waits=call.need_schedule,
        )
        super().__init__(call, native)

    def run(
        self,
        context: Tensor,
        expert_scales: Tensor,
        layer_id: Tensor,
        *_: object,
        timeout_s: float | None = None,
        **__: object,
    ) -> tuple[Tensor, ...]:
        op, native = self.op, self._native
        content = self._read(context)
        registration = find_registration(op, ATTENTION, context, content)
        if self._registration is None or self._registration() is not registration:
            self._fit(registration)
        micro_batches = registration.fields.micro_batch_num
        last = checked_cursor(op, ATTENTION, content, micro_batches)
        native.micro_batch = micro_batch = (last + self._waits) % micro_batches
        native.rows = self._first_row + micro_batch * self._micro_batch_bytes

        outputs = self._allocate()
        weights = expert_scales.contiguous()
        native.context, native.y, native.next_layer, native.weights, native.layer = map(
            Tensor.data_ptr, (context, *outputs, weights, layer_id)
        )
        native.tokens_done = 0
        kernel, waiting = registration.kernels.combine_turn, (registration, context)
        outcome = registration.wait(kernel, self._arguments, timeout_s, self._why_hopeless, waiting)
        if outcome == PENDING:
            raise timed_out(op, timeout_s, missing_slots(registration, micro_batch))
        return outputs

    def _fit(self, registration: Registration) -> None:
        fields, tokens, routed = registration.fields, self._native.tokens, self._native.routed
        batch, slots = fields.micro_batch_size, fields.selected_expert_num
        if routed != slots - 1 or tokens > batch or (self._waits and tokens < batch):
            rule = (
                f"it must be [{batch}, {slots - 1}]: a row for each token of the micro-batch, and "
                "a column for each slot but the last, which is the shared expert's"
            )
            refuse(self.op, "the shape of expert_scales", [tokens, routed], rule)
        row_bytes = 2 * self._native.hidden
        window = AttentionWindow(
            micro_batches=fields.micro_batch_num, slots=registration.slots, row_stride=row_bytes
        )
        _check_room(self.op, registration, window.bytes_needed(row_bytes))
        self._native.memory = registration.memory_address
        self._first_row = fields.token_info_buf + window.rows_offset(0)
        self._micro_batch_bytes = window.rows_offset(1) - window.rows_offset(0)
        self._registration = weakref.ref(registration)


def _check_room(op: str, registration: Registration, needed: int) -> None:
    fields = registration.fields
    size = fields.token_data_buf + fields.token_data_buf_size - fields.token_info_buf
    if size < needed:
        refuse(op, "the size of the window", size, f"its rows need {needed}")


def _refuse_arrival(op: str, registration: Registration, fault: Fault) -> None:
    if fault.what == "the row count":
        fault.refuse(op, "the number of rows that arrived", ", which is what max_out_shape holds")
    if fault.what == "the expert id":
        session, slot = divmod(fault.position, registration.slots)
        token, slot = divmod(slot, registration.fields.selected_expert_num)
        described = f"the expert id of session {session}, token {token}, slot {slot}"
        fault.refuse(op, described, ", as expert_num says")
    fault.refuse(op, f"{fault.what}[{fault.position}]")
