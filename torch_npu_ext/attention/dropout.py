"""Draws the seed of a call's dropout, outside the op."""

from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.compat.autograd import inside_transform
from torch_npu_ext.compat.torchair import is_npugraph_ex_tracing
from torch_npu_ext.compat.tracing import has_values, is_recording_graph
from torch_npu_ext.meta.attention.arguments import is_on_npu
from torch_npu_ext.meta.attention.dropout import SEED_SHAPE
from torch_npu_ext.npu import vendor_dropout
from torch_npu_ext.npu.targets.eager import is_capturing


def draw_seed(query: Tensor) -> Tensor:
    """From the default generator of the query's device."""
    if is_on_npu(query) and _is_plain_eager(query):
        return vendor_dropout.take_state(query.device)
    # torchair draws integers through float32, so a higher bound would add no bits there.
    return torch.randint(2**31, SEED_SHAPE, device=query.device)


def _is_plain_eager(query: Tensor) -> bool:
    """Anything that records the call would keep a seed from the host as a constant."""
    is_recorded = is_recording_graph() or torch.jit.is_tracing() or is_capturing()
    return has_values(query) and not is_recorded and not inside_transform()


def seeded(arguments: Any) -> Any:
    """The arguments of either op, with a new seed if they have dropout."""
    if not arguments.dropout_p:
        return arguments
    return with_seed(arguments, draw_seed(arguments.query))


def with_seed(arguments: Any, seed: Tensor) -> Any:
    # Backward may run outside the capture, and must still take the route that forward took.
    is_replayed = is_on_npu(seed) and (is_capturing() or is_npugraph_ex_tracing())
    return arguments._replace(dropout_seed=seed).with_hints(replayed=is_replayed)
