"""The `portable` route: flash attention in ATen ops. Backward computes each tile again."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.meta.attention import flex_attention as meta
from torch_npu_ext.meta.attention.block_lists import FULL, PARTIAL, check_list_values
from torch_npu_ext.meta.attention.flex_attention import AttentionCall, Wanted
from torch_npu_ext.meta.attention.routes import (
    EVERY_FEATURE,
    PORTABLE,
    Job,
    Plan,
    Route,
)
from torch_npu_ext.mods.derivatives import differentiate
from torch_npu_ext.mods.lowering import lower
from torch_npu_ext.mods.torch_renderer import TorchRenderer
from torch_npu_ext.portable.dropout import dropping
from torch_npu_ext.portable.mod_values import evaluate_checked, through_score_mod
from torch_npu_ext.portable.tiles import (
    TILE_QUERIES,
    BlockMap,
    Tile,
    per_head_product,
    per_key_product,
    pieces,
    row_terms,
    shift_for,
    tiles_of_strip,
)


class _VisibleTile(NamedTuple):
    tile: Tile
    indices: dict[str, Tensor]
    visible: Tensor | None  # None if every pair is visible.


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

    def strips(self) -> Iterator[slice]:
        return pieces(slice(0, self.call.query.shape[2]), TILE_QUERIES)

    def visible_tiles(self, queries: slice) -> Iterator[_VisibleTile]:
        batches, heads, _, keys = self.call.extents
        for tile in tiles_of_strip(queries, keys, self._blocks):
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


def count_pairs(job: Job, _: Plan) -> int:
    call = job.call
    tiler = _Tiler(call)
    per_head = sum(
        part.tile.pairs() for strip in tiler.strips() for part in tiler.visible_tiles(strip)
    )
    return per_head * call.extents[0] * call.extents[1]


def forward(job: Job, _: Plan) -> meta.Results:
    call = job.call
    tiler = _Tiler(call)
    results = meta.empty_results(call.query, call.value)
    for strip in tiler.strips():
        queries = (tiler.rows(call.query, strip) * call.scale).contiguous()
        row_max = queries.new_full((*queries.shape[:3], 1), -torch.inf)
        row_sum = torch.zeros_like(row_max)
        weighted = queries.new_zeros((*queries.shape[:3], call.value.shape[3]))
        for part in tiler.visible_tiles(strip):
            keys, values = (tiler.rows(t, part.tile.keys) for t in (call.key, call.value))
            scores = tiler.modified(per_head_product(queries, keys.mT), part)
            new_max = torch.maximum(row_max, scores.amax(-1, keepdim=True))
            shift = shift_for(new_max)
            weights, keep = (scores - shift).exp_(), (row_max - shift).exp_()
            row_sum = row_sum * keep + weights.sum(-1, keepdim=True)
            weights = dropping(call.dropout, part.indices)(weights)
            weighted = weighted * keep + per_head_product(weights, values)
            row_max = new_max
        results.out[:, :, strip] = (weighted / row_sum).masked_fill(row_sum == 0, 0.0)
        results.row_max[:, :, strip] = row_max[..., 0]
        results.row_sum[:, :, strip] = row_sum[..., 0]
    torch.add(results.row_max, results.row_sum.log(), out=results.lse)
    return results


def backward(job: Job, _: Plan, upstream: meta.Upstream, wanted: Wanted) -> meta.Gradients:
    call, terms, differentiated = job.call, torch.stack(row_terms(upstream), -1), wanted.tensors
    tiler = _Tiler(call)
    gradients = meta.empty_gradients(call, wanted._replace(tensors=()))
    grad_key, grad_value = (t.to(tiler.dtype).zero_() for t in (gradients.key, gradients.value))
    gradient = differentiate(tiler.score_mod, differentiated) if tiler.score_mod else None
    tensors = {slot: call.captures.tensors[slot] for slot in differentiated}
    # Millions of terms may land on one element. Only the CPU is sure to have float64.
    total_dtype = torch.float64 if call.query.is_cpu else tiler.dtype
    totals = {
        slot: terms.new_zeros(max(tensor.numel(), 1), dtype=total_dtype)
        for slot, tensor in tensors.items()
    }
    origin = terms.new_zeros((1, 1, 1, 1), dtype=torch.int64)

    for strip in tiler.strips():
        queries = (tiler.rows(call.query, strip) * call.scale).contiguous()
        grad_rows = tiler.rows(upstream.grad_out, strip).contiguous()
        shift, inverse_sum, delta = terms[:, :, strip].split(1, dim=-1)
        grad_queries = torch.zeros_like(queries)
        for part in tiler.visible_tiles(strip):
            columns = part.tile.keys
            keys, values = tiler.rows(call.key, columns), tiler.rows(call.value, columns)
            scores = per_head_product(queries, keys.mT)
            weights = (tiler.modified(scores, part) - shift).exp_().mul_(inverse_sum)
            drop = dropping(call.dropout, part.indices)
            grad = drop(per_head_product(grad_rows, values.mT)).sub_(delta).mul_(weights)
            if gradient:
                inputs = {**part.indices, "score": scores, "grad": grad}
                grad, shares = through_score_mod(
                    tiler.renderer, gradient, inputs, weights != 0, origin, total_dtype
                )
                for slot, offsets, share in shares:
                    totals[slot].index_add_(0, offsets, share)
            if wanted.query:
                grad_queries += per_head_product(grad, keys)
            if wanted.key:
                grad_key[:, :, columns] += per_key_product(grad, queries, keys)
            if wanted.value:
                grad_value[:, :, columns] += per_key_product(drop(weights), grad_rows, keys)
        if wanted.query:
            gradients.query[:, :, strip] = grad_queries * call.scale

    return gradients._replace(
        key=gradients.key.copy_(grad_key),
        value=gradients.value.copy_(grad_value),
        tensors=[totals[s][: t.numel()].view(t.shape).to(t) for s, t in tensors.items()],
    )


ROUTE = Route(
    name=PORTABLE,
    family=PORTABLE,
    accepts=EVERY_FEATURE,
    plan=lambda job: Plan("ordinary ops on tiles of the scores"),
    forward=forward,
    backward=backward,
    count_pairs=count_pairs,
)
