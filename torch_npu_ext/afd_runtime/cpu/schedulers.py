"""The schedulers on CPU tensors. Each returns the advanced context: `context`, or a copy."""

from collections.abc import Callable, Sequence

from torch import Tensor

from torch_npu_ext.afd_runtime.cpu.library import PENDING
from torch_npu_ext.afd_runtime.cpu.registry import Registration, context_bytes, find_registration
from torch_npu_ext.afd_runtime.cpu.waiting import listing, timed_out, wait
from torch_npu_ext.meta.afd.schedule_context import ATTENTION, FFN, READY
from torch_npu_ext.meta.afd.schedulers import check_group_size, checked_cursor


def schedule_attention(
    op: str, context: Tensor, in_place: bool, timeout_s: float | None = None
) -> Tensor:
    content = context_bytes(op, context)
    registration = find_registration(op, ATTENTION, context, content)
    micro_batches = registration.fields.micro_batch_num
    awaited = (checked_cursor(op, ATTENTION, content, micro_batches) + 1) % micro_batches
    result = context if in_place else context.clone()
    arguments = (registration.memory_address, context.data_ptr(), result.data_ptr(), awaited)
    kernel = registration.kernels.attention_turn
    if _wait(op, registration, kernel, arguments, timeout_s) == PENDING:
        raise timed_out(op, timeout_s, missing_slots(registration, awaited))
    return result


def schedule_ffn(
    op: str,
    context: Tensor,
    in_place: bool,
    sync_group_size: int = 1,
    execute_mode: int = 0,  # checked to be 0
    timeout_s: float | None = None,
) -> Tensor:
    content = context_bytes(op, context)
    registration = find_registration(op, FFN, context, content)
    awaited = checked_cursor(op, FFN, content, registration.fields.micro_batch_num)
    check_group_size(op, sync_group_size, registration.fields.session_num)
    result = context if in_place else context.clone()
    addresses = (registration.memory_address, context.data_ptr(), result.data_ptr())
    arguments = (*addresses, awaited, sync_group_size)
    kernel = registration.kernels.ffn_turn
    if _wait(op, registration, kernel, arguments, timeout_s) == PENDING:
        raise timed_out(op, timeout_s, missing_sessions(registration, awaited, sync_group_size))
    return result


def _wait(
    op: str,
    registration: Registration,
    kernel: Callable[..., int],
    arguments: Sequence[int],
    timeout_s: float | None,
) -> int:
    with registration.window_in_place:
        return wait(kernel, arguments, timeout_s, lambda: registration.why_hopeless(op))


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
