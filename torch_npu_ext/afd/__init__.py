"""Attention/FFN disaggregation. The names in `__all__` are public."""

from torch_npu_ext.afd.attention_worker import AttentionWorker
from torch_npu_ext.afd.config import Config
from torch_npu_ext.afd.context import read_context
from torch_npu_ext.afd.exchange import (
    attention_to_ffn,
    attention_worker_combine,
    ffn_to_attention,
    ffn_worker_batching,
)
from torch_npu_ext.afd.ffn_worker import FfnWorker
from torch_npu_ext.afd.holder import ScheduleContextHolder, create_schedule_context_holder
from torch_npu_ext.afd.schedulers import (
    attention_worker_scheduler,
    attention_worker_scheduler_,
    ffn_worker_scheduler,
    ffn_worker_scheduler_,
)
from torch_npu_ext.afd.windows import open_windows

__all__ = [
    "AttentionWorker",
    "Config",
    "FfnWorker",
    "ScheduleContextHolder",
    "attention_to_ffn",
    "attention_worker_combine",
    "attention_worker_scheduler",
    "attention_worker_scheduler_",
    "create_schedule_context_holder",
    "ffn_to_attention",
    "ffn_worker_batching",
    "ffn_worker_scheduler",
    "ffn_worker_scheduler_",
    "open_windows",
    "read_context",
]
