"""Attention for mods that no graph can hold, as differentiable ATen ops.

It works on strips of TILE_QUERIES queries, each checkpointed, so memory grows with the length
and not with its square. Compile and export trace the strips as ordinary ops.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.compat.autograd import inside_transform, saved_tensor_hooks_while_tracing
from torch_npu_ext.compat.checkpoint import checkpoint
from torch_npu_ext.compat.tracing import has_values, is_recording_graph
from torch_npu_ext.meta.attention import flex_attention as meta
from torch_npu_ext.meta.attention.block_lists import FULL, PARTIAL, BlockLists, check_list_values
from torch_npu_ext.meta.attention.dropout import Dropout
from torch_npu_ext.portable.dropout import dropping
from torch_npu_ext.portable.python.mapped_mod import MappedMod
from torch_npu_ext.portable.tiles import (
    TILE_QUERIES,
    BlockMap,
    Tile,
    per_head_product,
    pieces,
    shift_for,
)


class PythonCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    lists: BlockLists | None
    scale: float
    dropout: Dropout | None = None


_MIXED_KEYS_AT_ONCE = 256


class _Keys(NamedTuple):
    """The keys that a strip attends to. Those that all its rows see come first."""

    indices: dict[str, Tensor]
    visible: Tensor | None
    seen_by_all: int | None  # None if the keys are all there, in their own order


class _Order:
    """Makes each strip of a traced backward wait for the one before.

    Left independent, the strips that backward recomputes would be merged with forward's and saved,
    or fused with each other by Inductor. Either way all of them would be held at once.
    """

    def __init__(self) -> None:
        self._zero: Tensor | None = None

    def after_previous(self, tensor: Tensor) -> Tensor:
        return tensor if self._zero is None else tensor + self._zero

    def awaiting_gradient(self, tensor: Tensor) -> Tensor:
        """An alias. The strip before its users waits until its gradient is complete."""
        if not tensor.requires_grad or not is_recording_graph():
            return tensor
        alias = tensor.view_as(tensor)
        alias.register_hook(self._note)
        return alias

    def _note(self, grad: Tensor) -> None:
        total = grad.detach().sum()
        self._zero = self.after_previous(total < total)


class _Strips:
    def __init__(self, call: PythonCall) -> None:
        self._call = call
        self.order = _Order()
        self._score_mod = MappedMod("score_mod", call.score_mod) if call.score_mod else None
        self._mask_mod = MappedMod("mask_mod", call.mask_mod) if call.mask_mod else None
        if call.lists and _can_read(call.lists.tensors[0]):
            check_list_values(call.lists)
        self._blocks = BlockMap.of(call.lists) if call.lists else None

    def __iter__(self) -> Iterator[slice]:
        length = self._call.query.shape[2]
        # A dynamic length is tied to this count, and stays dynamic within the last strip.
        count = int((length + TILE_QUERIES - 1) // TILE_QUERIES)
        for number in range(count):
            start = number * TILE_QUERIES
            yield slice(start, length if number == count - 1 else start + TILE_QUERIES)

    def keys_of(self, queries: slice) -> _Keys:
        query, keys = self._call.query, self._call.key.shape[2]
        indices = Tile(queries, slice(0, keys)).indices(
            query.shape[0], query.shape[1], query.device
        )
        indices = {name: self.order.after_previous(index) for name, index in indices.items()}
        if self._blocks and _can_read(self._blocks.states):
            runs = self._blocks.listed_keys(queries) or [slice(0, 1)]
            indices["kv_idx"] = torch.cat([indices["kv_idx"][..., run] for run in runs], -1)
        visible = self._visible(indices)
        if visible is None or not _can_read(visible):
            return _Keys(indices, visible, seen_by_all=None)
        by_all, by_some = visible.all((0, 1, 2)), visible.any((0, 1, 2))
        order = torch.cat([by_all.nonzero(), (by_some & ~by_all).nonzero()])[:, 0]
        indices["kv_idx"] = indices["kv_idx"][..., order]
        return _Keys(indices, visible[..., order], int(by_all.sum()))

    def _visible(self, indices: dict[str, Tensor]) -> Tensor | None:
        if self._blocks is None:
            return self._mask_mod.over_tile(indices) if self._mask_mod else None
        states = self._blocks.by_pair(indices["q_idx"], indices["kv_idx"])
        partial = states == PARTIAL
        if self._mask_mod:
            partial = partial & self._mask_mod.over_tile(indices, counts=partial)
        return partial | (states == FULL)

    def _modified(self, scores: Tensor, keys: _Keys) -> Tensor:
        if self._score_mod is None or scores.shape[3] == 0:
            return scores
        if keys.visible is None:
            return self._score_mod.over_tile(keys.indices, scores)
        if keys.seen_by_all is None:
            return self._score_mod.over_visible(keys.indices, scores, keys.visible)

        def indices(part: slice) -> dict[str, Tensor]:
            return {**keys.indices, "kv_idx": keys.indices["kv_idx"][..., part]}

        clean = slice(0, keys.seen_by_all)
        parts = (
            [self._score_mod.over_tile(indices(clean), scores[..., clean])] if clean.stop else []
        )
        for part in pieces(slice(clean.stop, scores.shape[3]), _MIXED_KEYS_AT_ONCE):
            run = functools.partial(self._score_mod.over_visible, indices(part))
            parts.append(_checkpointed(run, scores[..., part], keys.visible[..., part]))
        return torch.cat(parts, -1)

    def attend(
        self, queries: slice, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        dtype = meta.compute_dtype(query.dtype)
        keys = self.keys_of(queries)
        if keys.seen_by_all is not None:
            key, value = (t.index_select(2, keys.indices["kv_idx"].flatten()) for t in (key, value))
        rows = self.order.after_previous(query[:, :, queries].to(dtype) * self._call.scale)
        scores = per_head_product(rows, key.to(dtype).mT)
        scores = self._modified(scores, keys).to(dtype)
        scores = self.order.awaiting_gradient(scores)
        if keys.visible is not None:
            scores = torch.where(keys.visible, scores, -torch.inf)

        if key.shape[2] == 0:
            row_max = rows.new_full((*rows.shape[:3], 1), -torch.inf)
        else:
            row_max = scores.detach().amax(-1, keepdim=True)
        weights = (scores - shift_for(row_max)).exp()
        row_sum = weights.sum(-1, keepdim=True)
        row_sum = row_sum.masked_fill(row_sum == 0, 1.0)
        weights = dropping(self._call.dropout, keys.indices)(weights)
        out = per_head_product(weights, value.to(dtype)) / row_sum
        return out.to(query.dtype), (row_max + row_sum.log())[..., 0], row_max[..., 0]


def attend(call: PythonCall) -> tuple[Tensor, Tensor, Tensor]:
    """The output, lse and row maxima."""
    strips = _Strips(call)
    inputs, results = [call.query, call.key, call.value], []
    for queries in strips:
        # Each strip reads the aliases of the one before, so gradients are summed as they come.
        inputs = [strips.order.awaiting_gradient(tensor) for tensor in inputs]
        results.append(_checkpointed(functools.partial(strips.attend, queries), *inputs))
    out, lse, row_max = (torch.cat(parts, dim=2) for parts in zip(*results, strict=True))
    return out, lse, row_max


def count_pairs(call: PythonCall) -> int:
    strips = _Strips(call)
    per_head = sum(
        (queries.stop - queries.start) * strips.keys_of(queries).indices["kv_idx"].numel()
        for queries in strips
    )
    return int(per_head * call.query.shape[0] * call.query.shape[1])


def _can_read(tensor: Tensor) -> bool:
    return has_values(tensor) and not inside_transform()


def _checkpointed(run: Callable[..., Any], *inputs: Tensor) -> Any:
    # torch.func forbids the hooks that checkpointing is built on.
    if not torch.is_grad_enabled() or inside_transform():
        return run(*inputs)
    run = saved_tensor_hooks_while_tracing()(run)
    return checkpoint(run, *inputs, preserve_rng_state=False)
