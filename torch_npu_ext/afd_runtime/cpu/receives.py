"""Batching and combine on CPU tensors."""

import ctypes
from collections.abc import Callable

from torch import Tensor

from torch_npu_ext.afd_runtime.cpu import structs
from torch_npu_ext.afd_runtime.cpu.library import PENDING, REFUSED
from torch_npu_ext.afd_runtime.cpu.registry import Registration, context_bytes, find_registration
from torch_npu_ext.afd_runtime.cpu.schedulers import missing_sessions, missing_slots
from torch_npu_ext.afd_runtime.cpu.structs import ARRIVAL_BYTES, COUNT_BYTES, Fault, Scratch
from torch_npu_ext.afd_runtime.cpu.waiting import timed_out, wait
from torch_npu_ext.meta.afd.receives import (
    INT8_TOKENS,
    SCALE_BYTES,
    TOKEN_DTYPES,
    Batching,
    Combine,
)
from torch_npu_ext.meta.afd.schedule_context import ATTENTION, FFN, RUN_FLAG
from torch_npu_ext.meta.afd.schedulers import checked_cursor, refuse
from torch_npu_ext.meta.afd.windows import AttentionWindow, FfnWindow


def batch_tokens(call: Batching) -> tuple[Tensor, ...]:
    op, context = call.op, call.schedule_context
    content = context_bytes(op, context)
    registration = find_registration(op, FFN, context, content)
    fields = registration.fields
    has_scale = call.token_dtype == INT8_TOKENS
    row_bytes = call.max_out_shape[3] * TOKEN_DTYPES[call.token_dtype].itemsize
    stride = fields.attn_to_ffn_token_size
    if stride < (needed := row_bytes + SCALE_BYTES * has_scale):
        rule = f"a row of max_out_shape[3] elements takes {needed} bytes"
        refuse(op, "attn_to_ffn_token_size", stride, rule)
    window = FfnWindow(
        sessions=fields.session_num,
        micro_batches=fields.micro_batch_num,
        slots=registration.slots,
        row_stride=stride,
    )
    _check_room(op, registration, window.bytes_needed(needed))
    if call.need_schedule:
        awaited = checked_cursor(op, FFN, content, fields.micro_batch_num)
        records = fields.session_num
    else:
        awaited, records = -1, FFN.own["out_num"].read(content)
        if records > fields.session_num:
            refuse(op, "out_num", records, f"it must be at most session_num, {fields.session_num}")

    outputs = call.empty_outputs()
    capacity = outputs[0].shape[0]
    scratch = Scratch(COUNT_BYTES * call.expert_num + ARRIVAL_BYTES * capacity)
    y, group_list, sessions, micro_batches, tokens, slots, scales, row_count = map(
        Tensor.data_ptr, outputs
    )
    native = structs.Batching(
        memory=registration.memory_address,
        context=context.data_ptr(),
        rows=fields.token_data_buf,
        row_stride=stride,
        row_bytes=row_bytes,
        slots_per_token=fields.selected_expert_num,
        has_scale=has_scale,
        experts=call.expert_num,
        capacity=capacity,
        awaited=awaited,
        records=records,
        y=y,
        group_list=group_list,
        sessions=sessions,
        micro_batches=micro_batches,
        tokens=tokens,
        slots=slots,
        scales=scales,
        row_count=row_count,
        next_row=scratch.address,
        arrived=scratch.address + COUNT_BYTES * call.expert_num,
    )
    outcome = _run(call, registration, registration.kernels.batching_turn, native)
    if outcome == PENDING:
        raise timed_out(op, call.timeout_s, missing_sessions(registration, awaited, records))
    if outcome == REFUSED:
        _refuse_arrival(op, registration, native.fault)
    return outputs


def combine_tokens(call: Combine) -> tuple[Tensor, ...]:
    op, context, hidden = call.op, call.schedule_context, call.hidden_size
    content = context_bytes(op, context)
    registration = find_registration(op, ATTENTION, context, content)
    fields, (tokens, routed) = registration.fields, call.expert_scales.shape
    batch, slots = fields.micro_batch_size, fields.selected_expert_num
    if routed != slots - 1 or tokens > batch or (call.need_schedule and tokens < batch):
        rule = (
            f"it must be [{batch}, {slots - 1}]: a row for each token of the micro-batch, and a "
            "column for each slot but the last, which is the shared expert's"
        )
        refuse(op, "the shape of expert_scales", [tokens, routed], rule)
    window = AttentionWindow(
        micro_batches=fields.micro_batch_num, slots=registration.slots, row_stride=2 * hidden
    )
    _check_room(op, registration, window.bytes_needed(2 * hidden))
    last = checked_cursor(op, ATTENTION, content, fields.micro_batch_num)
    micro_batch = (last + call.need_schedule) % fields.micro_batch_num

    outputs, weights = call.empty_outputs(), call.expert_scales.contiguous()
    y, next_layer = map(Tensor.data_ptr, outputs)
    native = structs.Combine(
        memory=registration.memory_address,
        context=context.data_ptr(),
        rows=fields.token_info_buf + window.rows_offset(micro_batch),
        weights=weights.data_ptr(),
        layer=call.layer_id.data_ptr(),
        is_bfloat16=call.token_dtype,
        hidden=hidden,
        tokens=tokens,
        routed=routed,
        micro_batch=micro_batch,
        waits=call.need_schedule,
        y=y,
        next_layer=next_layer,
    )
    if _run(call, registration, registration.kernels.combine_turn, native) == PENDING:
        raise timed_out(op, call.timeout_s, missing_slots(registration, micro_batch))
    return outputs


def _run(
    call: Batching | Combine,
    registration: Registration,
    kernel: Callable[..., int],
    native: ctypes.Structure,
) -> int:
    def why_hopeless() -> str | None:
        if registration.is_stopped or not call.schedule_context[RUN_FLAG.span].any():
            return f"{call.op}: the schedule was stopped before the micro-batch had arrived."
        return registration.why_hopeless(call.op)

    with registration.window_in_place:
        return wait(kernel, (ctypes.addressof(native),), call.timeout_s, why_hopeless)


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
