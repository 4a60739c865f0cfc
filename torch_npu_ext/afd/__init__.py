"""Attention/FFN disaggregation. The names in `__all__` are public."""

from torch_npu_ext.afd.context import read_context
from torch_npu_ext.afd.holder import ScheduleContextHolder, create_schedule_context_holder
from torch_npu_ext.afd.schedulers import (
    attention_worker_scheduler,
    attention_worker_scheduler_,
    ffn_worker_scheduler,
    ffn_worker_scheduler_,
)

__all__ = [
    "ScheduleContextHolder",
    "attention_worker_scheduler",
    "attention_worker_scheduler_",
    "create_schedule_context_holder",
    "ffn_worker_scheduler",
    "ffn_worker_scheduler_",
    "read_context",
]
