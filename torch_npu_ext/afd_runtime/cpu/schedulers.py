"""The schedulers on CPU tensors."""

import ctypes

import torch
from torch import Tensor

from torch_npu_ext.afd_runtime.cpu.library import PENDING
from torch_npu_ext.afd_runtime.cpu.registry import Registration, context_bytes, find_registration
from torch_npu_ext.afd_runtime.cpu.waiting import listing, timed_out
from torch_npu_ext.compat.storage import empty_on_cpu
from torch_npu_ext.compat.tracing import never_compiled
from torch_npu_ext.meta.afd.schedule_context import FFN, READY, Side
from torch_npu_ext.meta.afd.schedulers import check_arguments, check_group_size, checked_cursor


@never_compiled
def schedule(
    op: str,
    side: Side,
    in_place: bool,
    context: Tensor,
    timeout_s: float | None = None,
    sync_group_size: int = 1,
    execute_mode: int = 0,
) -> Tensor:
    """Checks a call and runs it. Returns the advanced context: `context`, or a copy."""
    if timeout_s is not None:
        timeout_s = float(timeout_s)
    check_arguments(op, context, sync_group_size, execute_mode, timeout_s)
    content = context_bytes(op, context)
    registration = find_registration(op, side, context, content)
    fields, memory = registration.fields, registration.memory_address
    awaited = checked_cursor(op, side, content, fields.micro_batch_num)
    result = context
    polled = advanced = context.data_ptr()
    if not in_place:  # This takes half the time of a clone.
        result = empty_on_cpu((size := context.numel(),), (1,), torch.int8)
        ctypes.memmove(advanced := result.data_ptr(), polled, size)
    arguments: tuple[int, ...]
    if side is FFN:
        check_group_size(op, sync_group_size, fields.session_num)
        kernel = registration.kernels.ffn_turn
        arguments = (memory, polled, advanced, awaited, sync_group_size)
    else:
        awaited = (awaited + 1) % fields.micro_batch_num
        kernel = registration.kernels.attention_turn
        arguments = (memory, polled, advanced, awaited)
    if registration.wait(kernel, arguments, timeout_s, registration.why_hopeless, op) != PENDING:
        return result
    if side is FFN:
        raise timed_out(op, timeout_s, missing_sessions(registration, awaited, sync_group_size))
    raise timed_out(op, timeout_s, missing_slots(registration, awaited))


def missing_slots(registration: Registration, micro_batch: int) -> str:
    missing = (registration.token_info()[micro_batch] != READY).nonzero().tolist()
    return f"micro-batch {micro_batch} lacks (token, slot) {listing(list(map(tuple, missing)))}"


def missing_sessions(registration: Registration, awaited: int, group_size: int) -> str:
    is_missing = registration.token_info()[..., 0] != READY

    def describe(micro_batch: int) -> str:
        sessions = is_missing[:, micro_batch].nonzero().flatten().tolist()
        return f"micro-batch {micro_batch} lacks sessions {listing(sessions)}"

    if group_size == registration.fields.session_num:
        return describe(awaited)
    each = [describe(number) for number in range(registration.fields.micro_batch_num)]
    return f"no group of {group_size} is complete: {listing(each, '; ')}"
