"""Evaluates a mod, or its derivative, over a tile of pairs."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torch_npu_ext.mods.derivatives import ScoreGradient
from torch_npu_ext.mods.lowering import LoweredMod
from torch_npu_ext.mods.torch_renderer import TorchRenderer


def evaluate_checked(
    renderer: TorchRenderer, mod: LoweredMod, inputs: Mapping[str, Tensor], counts: Tensor | None
) -> Tensor:
    """The mod over a tile. Raises if it faults where `counts`, or anywhere if that is None."""
    if mod.fault is None:
        return renderer.evaluate(mod.nodes, [mod.result], inputs)[0]
    result, fault = renderer.evaluate(mod.nodes, [mod.result, mod.fault], inputs)
    fault = fault if counts is None else fault & counts
    if fault.any():
        indices = [inputs[name] for name in ("batch", "head", "q_idx", "kv_idx")]
        fault, *indices = torch.broadcast_tensors(fault, *indices)
        first = tuple(fault.nonzero()[0])
        raise renderer.fault_error(mod, [int(index[first]) for index in indices])
    return result


def through_score_mod(
    renderer: TorchRenderer,
    gradient: ScoreGradient,
    inputs: Mapping[str, Tensor],
    active: Tensor,
    origin: Tensor,
    total_dtype: torch.dtype,
) -> tuple[Tensor, list[tuple[int, Tensor, Tensor]]]:
    """The gradient of the unmodified scores, and the captured tensors' shares of it.

    A share is a tensor's position, offsets into its flattened form, and what to add there.
    `origin` is an int64 zero with four dimensions. Where a weight is 0 the mod's derivative may
    be infinite, so only `active` pairs count.
    """
    outputs = [gradient.score]
    for load, grad in gradient.loads:
        outputs += [grad, *gradient.nodes[load].args]
    values = dict(zip(outputs, renderer.evaluate(gradient.nodes, outputs, inputs), strict=True))
    shares = []
    for load, grad in gradient.loads:
        node, offsets = gradient.nodes[load], origin
        for index, size in zip(node.args, renderer.captures.tensors[node.attr].shape, strict=True):
            offsets = offsets * size + values[index]
        share = values[grad].where(active, 0.0).to(total_dtype).sum_to_size(offsets.shape)
        shares.append((node.attr, offsets.flatten(), share.flatten()))
    return values[gradient.score].where(active, 0.0), shares
