"""The schedulers as users call them."""

import torch
from torch import Tensor

from torch_npu_ext.afd_runtime.cpu.schedulers import schedule
from torch_npu_ext.compat.dispatcher import is_plain_cpu_call
from torch_npu_ext.meta.afd.schedule_context import ATTENTION, FFN
from torch_npu_ext.ops.afd import schedulers as ops

_SECONDS = (float, int)


def _can_skip_dispatcher(
    context: Tensor, timeout_s: float | None, sync_group_size: int = 1, execute_mode: int = 0
) -> bool:
    """Going through it would be a large part of a ready call.

    Numbers of other types are for the schema to convert or refuse.
    """
    return (
        not torch.compiler.is_compiling()
        and type(sync_group_size) is type(execute_mode) is int
        and (timeout_s is None or type(timeout_s) in _SECONDS)
        and is_plain_cpu_call((context,))
    )


def attention_worker_scheduler_(input: Tensor, *, timeout_s: float | None = None) -> Tensor:
    """Waits until every slot of the next micro-batch is ready, and clears their flags.

    Stores that micro-batch's number in the context `input` (int8 [1024]), and returns `input`.
    A stop also ends the wait: `read_context(result).stopped` tells the two apart. After
    `timeout_s` seconds it raises TimeoutError and has changed nothing (CPU only).
    """
    if _can_skip_dispatcher(input, timeout_s):
        return schedule("attention_worker_scheduler_", ATTENTION, True, input, timeout_s)
    return ops.attention_worker_scheduler_(input, timeout_s=timeout_s)


def attention_worker_scheduler(input: Tensor, *, timeout_s: float | None = None) -> Tensor:
    """As `attention_worker_scheduler_`, but advances and returns a copy of the context.

    The flags in the window are consumed all the same.
    """
    if _can_skip_dispatcher(input, timeout_s):
        return schedule("attention_worker_scheduler", ATTENTION, False, input, timeout_s)
    return ops.attention_worker_scheduler(input, timeout_s=timeout_s)


def ffn_worker_scheduler_(
    input: Tensor,
    *,
    sync_group_size: int = 1,
    execute_mode: int = 0,
    timeout_s: float | None = None,
) -> Tensor:
    """Waits for `sync_group_size` neighbouring sessions, and moves their records to the workspace.

    A group of all sessions takes the micro-batches in turn. Smaller groups each give their lowest
    complete one. Stores the number of records in the context `input` (int8 [1024]), and returns
    `input`. A stop also ends the wait: `read_context(result).stopped` tells the two apart. After
    `timeout_s` seconds it raises TimeoutError and has changed nothing (CPU only).
    """
    arguments = (input, timeout_s, sync_group_size, execute_mode)
    if _can_skip_dispatcher(*arguments):
        return schedule("ffn_worker_scheduler_", FFN, True, *arguments)
    return ops.ffn_worker_scheduler_(
        input, sync_group_size=sync_group_size, execute_mode=execute_mode, timeout_s=timeout_s
    )


def ffn_worker_scheduler(
    input: Tensor,
    *,
    sync_group_size: int = 1,
    execute_mode: int = 0,
    timeout_s: float | None = None,
) -> Tensor:
    """As `ffn_worker_scheduler_`, but advances and returns a copy of the context.

    The records in the window are consumed, and the workspace is overwritten, all the same.
    """
    arguments = (input, timeout_s, sync_group_size, execute_mode)
    if _can_skip_dispatcher(*arguments):
        return schedule("ffn_worker_scheduler", FFN, False, *arguments)
    return ops.ffn_worker_scheduler(
        input, sync_group_size=sync_group_size, execute_mode=execute_mode, timeout_s=timeout_s
    )
