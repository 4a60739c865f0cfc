"""Tries the vendor's dropout on the device, before a process first trains with it.

Forward gets our seed through the generator, and backward as arguments. If a chip or a release made
other bits of the two, the gradients would be wrong and nothing would show it.
"""

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.dropout import Dropout
from torch_npu_ext.meta.attention.flex_attention import AttentionCall
from torch_npu_ext.meta.attention.routes import FUSED, Obstacle, Route
from torch_npu_ext.mods.graph import Captures, Program
from torch_npu_ext.npu.routes import strips
from torch_npu_ext.npu.targets.eager import is_capturing
from torch_npu_ext.ops.attention import trials

NAME = "dropout"
_BATCHES, _HEADS, _QUERIES, _KEYS = 2, 4, 150, 120
_PROBABILITY = 0.25


def obstacle(
    op: str, route: Route, query: Tensor, under_ge: bool, requested: str
) -> Obstacle | None:
    if route.family != FUSED:
        return None
    if under_ge:
        return trials.unless_forced(route, requested)
    trial = (NAME, query.device, query.dtype)
    # Stepping aside only in a capture would give the two directions of a call different bits.
    if is_capturing() and not trials.has_run(*trial):
        return None
    return trials.verdict(op, route, run, *trial)


def run(name: str, device: torch.device, dtype: torch.dtype) -> trials.Outcome:
    """With equal scores, and values that are the identity, the output shows the weights."""
    generator = torch.Generator().manual_seed(0)
    grad_out = torch.randn(_BATCHES, _HEADS, _QUERIES, _KEYS, generator=generator, device="cpu")
    identity = torch.eye(_KEYS, device="cpu").repeat(_BATCHES, _HEADS, 1, 1)
    query, key, value, upstream = (
        tensor.to(dtype).to(device) for tensor in (grad_out * 0, identity, identity, grad_out)
    )
    dropout = Dropout(_PROBABILITY, torch.tensor([1234, 24], device="cpu"))
    no_mods = Program(None, None, (), 0, 0), Captures((), (), ())
    call = AttentionCall(query, key, value, *no_mods, None, 1.0, dropout)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        weights, *_, grad_value = trials.results_of(strips.ROUTE, call, upstream)
        is_kept = (weights != 0).float()
        return [
            ("share of kept weights", is_kept.mean(), is_kept.new_tensor(1 - _PROBABILITY)),
            ("output", weights, is_kept * dropout.factor / _KEYS),
            ("value's gradient", grad_value, weights.mT @ grad_out),
        ]
