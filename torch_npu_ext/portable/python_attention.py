"""Attention for mods that no graph can hold, as differentiable ATen ops.

It works on strips of TILE_QUERIES queries, each checkpointed, so memory grows with the length
and not with its square. Compile and export trace the strips as ordinary ops.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import checkpoint

from torch_npu_ext import _torch_private
from torch_npu_ext.meta import flex_attention as meta
from torch_npu_ext.meta.block_lists import FULL, PARTIAL, BlockLists, check_list_values
from torch_npu_ext.portable.python_mods import MappedMod
from torch_npu_ext.portable.tiles import (
    TILE_QUERIES,
    BlockMap,
    Tile,
    grouped,
    shift_for,
    ungrouped,
)


class PythonCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    lists: BlockLists | None
    scale: float


class _Strip(NamedTuple):
    queries: slice
    keys: Tensor | None  # the positions of those that the lists do not hide; None for all


def attend(call: PythonCall) -> tuple[Tensor, Tensor, Tensor]:
    """The output, lse and row maxima."""
    blocks = _block_map(call)
    results = []
    for strip in _strips(call, blocks):
        score_mod = MappedMod("score_mod", call.score_mod) if call.score_mod else None
        mask_mod = MappedMod("mask_mod", call.mask_mod) if call.mask_mod else None
        run = functools.partial(_attend_strip, call.scale, blocks, strip, score_mod, mask_mod)
        results.append(_checkpointed(run, call.query, call.key, call.value))
    out, lse, row_max = (torch.cat(parts, dim=2) for parts in zip(*results, strict=True))
    return out, lse, row_max


def count_pairs(call: PythonCall) -> int:
    per_head = sum(
        (queries.stop - queries.start) * (call.key.shape[2] if keys is None else len(keys))
        for queries, keys in _strips(call, _block_map(call))
    )
    return int(per_head * call.query.shape[0] * call.query.shape[1])


def _block_map(call: PythonCall) -> BlockMap | None:
    if call.lists is None:
        return None
    if _can_read(call.lists.tensors[0]):
        check_list_values(call.lists)
    return BlockMap.of(call.lists)


def _can_read(tensor: Tensor) -> bool:
    return _torch_private.has_values(tensor) and not _torch_private.inside_transform()


def _strips(call: PythonCall, blocks: BlockMap | None) -> Iterator[_Strip]:
    length = call.query.shape[2]
    # A dynamic length is tied to this count, and stays dynamic within the last strip.
    count = int((length + TILE_QUERIES - 1) // TILE_QUERIES)
    for number in range(count):
        start = number * TILE_QUERIES
        queries = slice(start, length if number == count - 1 else start + TILE_QUERIES)
        if blocks is None or not _can_read(blocks.states):
            yield _Strip(queries, None)
            continue
        runs = blocks.listed_keys(queries) or [slice(0, 1)]
        keys = torch.cat([torch.arange(run.start, run.stop) for run in runs])
        yield _Strip(queries, keys.to(call.key.device))


def _checkpointed(run: Callable[..., Any], *inputs: Tensor) -> Any:
    # torch.func forbids the hooks that checkpointing is built on.
    if not torch.is_grad_enabled() or _torch_private.inside_transform():
        return run(*inputs)
    options: dict[str, Any] = {}
    if _torch_private.is_recording_graph():
        options["context_fn"] = _torch_private.marking_for_recomputation
    return checkpoint.checkpoint(
        run, *inputs, use_reentrant=False, preserve_rng_state=False, **options
    )


def _attend_strip(
    scale: float,
    blocks: BlockMap | None,
    strip: _Strip,
    score_mod: MappedMod | None,
    mask_mod: MappedMod | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    (batches, heads), kv_heads = query.shape[:2], key.shape[1]
    dtype = meta.compute_dtype(query.dtype)
    indices = Tile(strip.queries, slice(0, key.shape[2])).indices(batches, heads, query.device)
    if strip.keys is not None:
        indices["kv_idx"] = strip.keys.view(1, 1, 1, -1)
        key, value = key.index_select(2, strip.keys), value.index_select(2, strip.keys)
    visible = _visible(blocks, mask_mod, indices)

    queries = query[:, :, strip.queries].to(dtype) * scale
    scores = ungrouped(grouped(queries, kv_heads) @ key.to(dtype).mT, heads)
    if score_mod:
        # The first `where` stops a NaN derivative at a hidden position from reaching q and k.
        scores = scores if visible is None else torch.where(visible, scores, 0.0)
        scores, fault = score_mod(indices, scores)
        score_mod.raise_on(fault if visible is None else fault & visible, indices)
        scores = scores.to(dtype)
    if visible is not None:
        scores = torch.where(visible, scores, -torch.inf)

    row_max = scores.detach().amax(-1, keepdim=True)
    weights = (scores - shift_for(row_max)).exp()
    row_sum = weights.sum(-1, keepdim=True)
    row_sum = row_sum.masked_fill(row_sum == 0, 1.0)
    out = ungrouped(grouped(weights, kv_heads) @ value.to(dtype), heads) / row_sum
    return out.to(query.dtype), (row_max + row_sum.log())[..., 0], row_max[..., 0]


def _visible(
    blocks: BlockMap | None, mask_mod: MappedMod | None, indices: dict[str, Tensor]
) -> Tensor | None:
    states = blocks.by_pair(indices["q_idx"], indices["kv_idx"]) if blocks else None
    visible = None if states is None else states == PARTIAL
    if mask_mod:
        allowed, fault = mask_mod(indices)
        mask_mod.raise_on(fault if visible is None else fault & visible, indices)
        visible = allowed if visible is None else visible & allowed
    return visible if states is None or visible is None else visible | (states == FULL)
