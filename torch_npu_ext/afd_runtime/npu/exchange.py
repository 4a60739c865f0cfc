"""The four data ops on NPU tensors: the vendor's ops in eager, and its GE ops under torchair.

The checks in meta/ have refused any timeout_s but None before these run.
"""

from typing import Any

import torch

from torch_npu_ext.afd_runtime.npu.cards import made_current
from torch_npu_ext.afd_runtime.npu.graph import emit_in_order
from torch_npu_ext.afd_runtime.transport.group import find_group
from torch_npu_ext.compat.torchair import ge, set_on_latest_node
from torch_npu_ext.meta.afd.receives import Batching, Combine
from torch_npu_ext.meta.afd.sends import ResultSend, TokenSend

Call = TokenSend | ResultSend | Batching | Combine

_GE_OPS = {
    TokenSend: "AttentionToFFN",
    ResultSend: "FFNToAttention",
    Batching: "FfnWorkerBatching",
    Combine: "AttentionWorkerCombine",
}


def run(call: Call) -> Any:
    _await_receivers(call)
    with made_current(call[0].device):
        return getattr(torch.ops.npu, f"npu_{call.op}")(**_vendor_arguments(call))


def convert(call: Call) -> Any:
    """`call` holds GE tensors. A GE op's inputs and attributes have the eager op's names."""
    _await_receivers(call)
    outputs = emit_in_order(getattr(ge(), _GE_OPS[type(call)]), **_vendor_arguments(call))
    if isinstance(call, Combine):
        # torchair's wrapper takes this attribute and drops it.
        set_on_latest_node("need_schedule", call.need_schedule)
    return outputs if isinstance(call, (Batching, Combine)) else None


def _vendor_arguments(call: Call) -> dict[str, Any]:
    return {name: value for name, value in call._asdict().items() if name != "timeout_s"}


def _await_receivers(call: Call) -> None:
    """Only the device knows which ranks a send reaches, so all must have made their holders."""
    if isinstance(call, (TokenSend, ResultSend)) and (group := find_group(call.group)):
        if reason := group.why_unreachable(()):
            raise RuntimeError(f"{call.op}: {reason}.")
        group.await_holders(call.op)
