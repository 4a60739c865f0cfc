"""The checks of the two schedulers. The fake kernels make those that need no byte of a context."""

from typing import NoReturn

import torch
from torch import Tensor

from torch_npu_ext.meta.afd.schedule_context import (
    COMMON,
    CONTEXT_BYTES,
    FFN,
    Side,
    decode,
    token_info_bytes,
    workspace_buffers,
)

DEVICES = ("cpu", "npu")


def refuse(op: str, name: str, value: object, rule: str) -> NoReturn:
    """RuntimeError, because that is what code written for the vendor's ops catches."""
    raise RuntimeError(f"{op}: {name} is {value}, but {rule}.")


def check_context_tensor(op: str, context: Tensor) -> None:
    if context.dtype is not torch.int8:
        refuse(op, "the dtype of the context", context.dtype, "it must be torch.int8")
    if context.dim() != 1 or context.numel() < CONTEXT_BYTES:
        rule = f"it must be one dimension of at least {CONTEXT_BYTES} bytes"
        refuse(op, "the shape of the context", list(context.shape), rule)
    if not context.is_contiguous():
        refuse(op, "the stride of the context", context.stride(0), "it must be 1")


def check_arguments(
    op: str,
    context: Tensor,
    sync_group_size: int = 1,
    execute_mode: int = 0,
    timeout_s: float | None = None,
) -> None:
    check_context_tensor(op, context)
    if sync_group_size < 1:
        refuse(op, "sync_group_size", sync_group_size, "it must be at least 1")
    if execute_mode != 0:
        refuse(op, "execute_mode", execute_mode, "it must be 0")
    if not (context.is_cpu or context.is_meta or context.device.type in DEVICES):
        refuse(op, "the device of the context", context.device, "it must be the CPU or an NPU")
    check_timeout(op, context, timeout_s)


def check_timeout(op: str, tensor: Tensor, timeout_s: float | None) -> None:
    if timeout_s is None:
        return
    if not timeout_s >= 0:
        raise ValueError(f"{op}: timeout_s is {timeout_s}, but it must be None or at least 0.")
    if not (tensor.is_cpu or tensor.is_meta):
        raise NotImplementedError(
            f"{op}: timeout_s is {timeout_s}, but the NPU's kernel cannot time out. Pass None, "
            "and end an in-place scheduler's wait with stop_schedule() from another thread."
        )


def check_fixed_fields(op: str, side: Side, context: bytes) -> None:
    """The vendor's rules for the fields that a holder sets once."""
    if (mode := COMMON["schedule_mode"].read(context)) != side.mode:
        refuse(op, "schedule_mode", mode, f"it must be {side.mode} for the {side.name} scheduler")
    values = decode(context)
    buffers = {"token_info_buf": token_info_bytes(values), **workspace_buffers(values)}
    counts = ["micro_batch_num", "micro_batch_size", "selected_expert_num"]
    if side is FFN:
        counts.append("session_num")
    for name in (*counts, *buffers, "token_data_buf"):
        if getattr(values, name) == 0:
            refuse(op, name, 0, "it must not be 0")
    for name, needed in buffers.items():
        if (size := getattr(values, f"{name}_size")) < needed:
            refuse(op, f"{name}_size", size, f"it must be at least {needed}")


def checked_cursor(op: str, side: Side, context: bytes, micro_batch_num: int) -> int:
    cursor: int = side.read_cursor(context)[0]
    if cursor >= micro_batch_num:
        refuse(op, side.cursor, cursor, f"it must be below micro_batch_num, {micro_batch_num}")
    return cursor


def check_group_size(op: str, sync_group_size: int, session_num: int) -> None:
    if session_num % sync_group_size:
        refuse(op, "sync_group_size", sync_group_size, f"it must divide session_num, {session_num}")
