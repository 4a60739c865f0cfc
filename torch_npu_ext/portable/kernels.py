"""Flash attention in ATen ops, for mods that a graph holds. The backward recomputes each tile."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.meta import flex_attention as meta
from torch_npu_ext.meta.block_lists import FULL, PARTIAL, check_list_values
from torch_npu_ext.meta.flex_attention import AttentionCall
from torch_npu_ext.mods.derivatives import ScoreGradient, differentiate
from torch_npu_ext.mods.lowering import LoweredMod, lower
from torch_npu_ext.mods.torch_renderer import TorchRenderer
from torch_npu_ext.portable.tiles import (
    TILE_QUERIES,
    BlockMap,
    Tile,
    grouped,
    per_head_product,
    pieces,
    shift_for,
    tiles_of_band,
)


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


class _VisibleTile(NamedTuple):
    tile: Tile
    indices: dict[str, Tensor]
    visible: Tensor | None  # None if every pair is


class _Tiler:
    """What forward and backward share: finding the visible tiles, and scoring them."""

    def __init__(self, call: AttentionCall) -> None:
        self.call = call
        self.dtype = meta.compute_dtype(call.query.dtype)
        self.renderer = TorchRenderer(call.captures, call.query.device)
        self.score_mod, self._mask_mod = lower(call.program)
        if call.lists:
            check_list_values(call.lists)
        self._blocks = BlockMap.of(call.lists) if call.lists else None

    def bands(self) -> Iterator[slice]:
        return pieces(slice(0, self.call.query.shape[2]), TILE_QUERIES)

    def visible_tiles(self, queries: slice) -> Iterator[_VisibleTile]:
        batches, heads, _, keys = self.call.extents
        for tile in tiles_of_band(queries, keys, self._blocks):
            indices = tile.indices(batches, heads, self.call.query.device)
            visible = self._visible(tile, indices)
            if visible is None or visible.any():
                yield _VisibleTile(tile, indices, visible)

    def _visible(self, tile: Tile, indices: dict[str, Tensor]) -> Tensor | None:
        mask, blocks = self._mask_mod, self._blocks
        if blocks is None:
            return evaluate_checked(self.renderer, mask, indices, None) if mask else None
        if blocks.is_full(tile):
            return None
        states = blocks.by_pair(indices["q_idx"], indices["kv_idx"])
        partial = states == PARTIAL
        if mask:
            partial = partial & evaluate_checked(self.renderer, mask, indices, partial)
        return partial | (states == FULL)

    def rows(self, tensor: Tensor, positions: slice) -> Tensor:
        return tensor[:, :, positions].to(self.dtype)

    def modified(self, scores: Tensor, part: _VisibleTile) -> Tensor:
        if self.score_mod:
            inputs = {**part.indices, "score": scores}
            result = evaluate_checked(self.renderer, self.score_mod, inputs, part.visible)
            scores = result.expand(scores.shape)
        return scores if part.visible is None else torch.where(part.visible, scores, -torch.inf)


def count_pairs(call: AttentionCall) -> int:
    tiler = _Tiler(call)
    per_head = sum(
        part.tile.pairs() for band in tiler.bands() for part in tiler.visible_tiles(band)
    )
    return per_head * call.extents[0] * call.extents[1]


def forward(call: AttentionCall) -> meta.Results:
    tiler = _Tiler(call)
    results = meta.empty_results(call.query, call.value)
    for band in tiler.bands():
        queries = (tiler.rows(call.query, band) * call.scale).contiguous()
        row_max = queries.new_full((*queries.shape[:3], 1), -torch.inf)
        row_sum = torch.zeros_like(row_max)
        weighted = queries.new_zeros((*queries.shape[:3], call.value.shape[3]))
        for part in tiler.visible_tiles(band):
            keys, values = (tiler.rows(t, part.tile.keys) for t in (call.key, call.value))
            scores = tiler.modified(per_head_product(queries, keys.mT), part)
            new_max = torch.maximum(row_max, scores.amax(-1, keepdim=True))
            shift = shift_for(new_max)
            weights, keep = (scores - shift).exp_(), (row_max - shift).exp_()
            row_sum = row_sum * keep + weights.sum(-1, keepdim=True)
            weighted = weighted * keep + per_head_product(weights, values)
            row_max = new_max
        results.out[:, :, band] = (weighted / row_sum).masked_fill(row_sum == 0, 0.0)
        results.row_max[:, :, band] = row_max[..., 0]
        results.row_sum[:, :, band] = row_sum[..., 0]
    torch.add(results.row_max, results.row_sum.log(), out=results.lse)
    return results


def backward(
    call: AttentionCall, grad_out: Tensor, row_terms: Tensor, differentiated: tuple[int, ...]
) -> meta.Gradients:
    tiler = _Tiler(call)
    kv_heads = call.key.shape[1]
    grad_query = meta.empty_like_heads(call.query)
    grad_key, grad_value = (t.new_zeros(t.shape, dtype=tiler.dtype) for t in (call.key, call.value))
    gradient = differentiate(tiler.score_mod, differentiated) if tiler.score_mod else None
    tensors = {slot: call.captures.tensors[slot] for slot in differentiated}
    # Millions of terms may land on one element. Only the CPU is sure to have float64.
    total_dtype = torch.float64 if call.query.is_cpu else tiler.dtype
    totals = {
        slot: row_terms.new_zeros(max(tensor.numel(), 1), dtype=total_dtype)
        for slot, tensor in tensors.items()
    }
    origin = row_terms.new_zeros((1, 1, 1, 1), dtype=torch.int64)

    for band in tiler.bands():
        queries = (tiler.rows(call.query, band) * call.scale).contiguous()
        grad_rows = tiler.rows(grad_out, band).contiguous()
        shift, inverse_sum, delta = row_terms[:, :, band].split(1, dim=-1)
        grad_queries = torch.zeros_like(queries)
        for part in tiler.visible_tiles(band):
            columns = part.tile.keys
            keys, values = tiler.rows(call.key, columns), tiler.rows(call.value, columns)
            scores = per_head_product(queries, keys.mT)
            weights = (tiler.modified(scores, part) - shift).exp_().mul_(inverse_sum)
            grad = per_head_product(grad_rows, values.mT).sub_(delta).mul_(weights)
            if gradient:
                inputs = {**part.indices, "score": scores, "grad": grad}
                grad, shares = through_score_mod(
                    tiler.renderer, gradient, inputs, weights != 0, origin, total_dtype
                )
                for slot, offsets, share in shares:
                    totals[slot].index_add_(0, offsets, share)
            grad_queries += per_head_product(grad, keys)
            grad_key[:, :, columns] += grouped(grad, kv_heads).mT @ grouped(queries, kv_heads)
            grad_value[:, :, columns] += grouped(weights, kv_heads).mT @ grouped(
                grad_rows, kv_heads
            )
        grad_query[:, :, band] = grad_queries * call.scale

    return (
        grad_query,
        meta.empty_like_heads(call.key).copy_(grad_key),
        meta.empty_like_heads(call.value).copy_(grad_value),
        [totals[s][: t.numel()].view(t.shape).to(t) for s, t in tensors.items()],
    )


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
