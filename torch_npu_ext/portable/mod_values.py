"""Evaluates a mod, or its derivative, over a tile of pairs."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torch_npu_ext.mods.derivatives import ScoreGradient
from torch_npu_ext.mods.lowering import LoweredMod
from torch_npu_ext.mods.products import QUERY_AXIS, FactorGradient, factor_gradients
from torch_npu_ext.mods.torch_renderer import TorchRenderer, is_grid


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
    rows = factor_gradients(gradient) if is_grid(inputs) else ()
    in_rows = {load for row in rows for load in row.own.loads}
    loads = [(gradient.nodes[load], grad) for load, grad in gradient.loads if load not in in_rows]
    outputs = [gradient.score]
    for node, grad in loads:
        outputs += [grad, *node.args]
    for row in rows:
        outputs += [row.grad, *row.own.unit.args, *row.other.unit.args]
    values = dict(zip(outputs, renderer.evaluate(gradient.nodes, outputs, inputs), strict=True))

    def share(slot: int, indices: list[Tensor], grad: Tensor) -> tuple[int, Tensor, Tensor]:
        offsets = origin
        for index, size in zip(indices, renderer.captures.tensors[slot].shape, strict=True):
            offsets = offsets * size + index
        return slot, offsets.flatten(), grad.to(total_dtype).sum_to_size(offsets.shape).flatten()

    shares = [
        share(node.attr, [values[index] for index in node.args], values[grad].where(active, 0.0))
        for node, grad in loads
    ]
    for row in rows:
        of_row = _through_product(renderer, row, values, active)
        shares.append(share(row.own.unit.attr, renderer.row_indices(row.own, values), of_row))
    return values[gradient.score].where(active, 0.0), shares


def _through_product(
    renderer: TorchRenderer, row: FactorGradient, values: Mapping[int, Tensor], active: Tensor
) -> Tensor:
    grad, other = values[row.grad].where(active, 0.0), renderer.row(row.other, values)
    # A row that only hidden pairs read may hold anything, and 0 times infinity is NaN.
    other = other.where(other - other == 0, 0.0)
    (*planes, queries, keys), size = grad.shape, len(row.own.loads)
    if row.own.axis == QUERY_AXIS:
        return grad @ other.expand(*planes, size, keys).mT
    return other.expand(*planes, queries, size).mT @ grad
