"""Reads a schedule context by field name."""

import dataclasses

from torch import Tensor

from torch_npu_ext.afd_runtime.cpu.registry import context_bytes, is_stopped_by_its_holder
from torch_npu_ext.compat.tracing import never_compiled
from torch_npu_ext.meta.afd.schedule_context import ContextFields, decode
from torch_npu_ext.meta.afd.schedulers import check_context_tensor


@never_compiled
def read_context(context: Tensor) -> ContextFields:
    """The context's present values, frozen, under the names of the info string; also `.stopped`.

    It follows no address, so any bytes may be read. On an NPU it waits for the current stream.
    """
    if not isinstance(context, Tensor):
        raise TypeError(
            f"read_context: context is a {type(context).__name__}, but it must be the tensor "
            "from get_schedule_context_tensor() or from a scheduler."
        )
    check_context_tensor("read_context", context)
    values = decode(context_bytes("read_context", context.cpu()))
    if context.is_cpu and is_stopped_by_its_holder(context):
        return dataclasses.replace(values, run_flag=0)
    return values
