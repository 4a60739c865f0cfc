"""The schedulers on NPU tensors: the vendor's ops in eager, and its GE ops under torchair.

The checks in meta/ have refused any timeout_s but None before these run.
"""

from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.afd_runtime.npu.graph import emit_in_order
from torch_npu_ext.compat.torchair import ge


def schedule(op: str, context: Tensor, timeout_s: None = None, **options: int) -> Tensor:
    return getattr(torch.ops.npu, op)(context, **options)


# Both GE ops write to their input.


def convert_attention(context: Any, after: Any = None, timeout_s: None = None) -> Any:
    return emit_in_order(ge().AttentionWorkerScheduler, context, after=after)


def convert_ffn(context: Any, after: Any = None, timeout_s: None = None, **options: int) -> Any:
    return emit_in_order(ge().FfnWorkerScheduler, context, after=after, **options)
