"""The attention variants that are measured."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.check.reference import attend, mod_indices
from torch_npu_ext.mods.tracer import Mod

WINDOW = 256
SOFT_CAP = 30.0


class Variant(NamedTuple):
    """Its mods also work on index tensors that broadcast."""

    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    is_additive: bool = True  # SDPA can express only such variants.
    # What a direct call of the vendor's op takes in place of the mods.
    band: tuple[int, int] | None = None  # The keys seen before and after the query's own.
    prefix: int | None = None
    documents: Tensor | None = None
    slopes: Tensor | None = None


def _causal(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return q_idx >= kv_idx


def _window(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return (q_idx >= kv_idx) & (q_idx - kv_idx < WINDOW)


def _documents(count: int, heads: int, length: int, device: str) -> Variant:
    # Each is longer than the one before, so that they do not end on the edges of blocks.
    document = ((torch.arange(length) / length).sqrt() * count).long().to(device)
    return Variant(
        mask_mod=lambda b, h, i, j: (document[i] == document[j]) & (i >= j),
        band=(length, 0),
        documents=document,
    )


def _prefix(heads: int, length: int, device: str) -> Variant:
    prefix = length // 4
    return Variant(mask_mod=lambda b, h, i, j: (j < prefix) | (i >= j), prefix=prefix)


def _alibi(heads: int, length: int, device: str) -> Variant:
    slopes = torch.exp2(-8.0 * torch.arange(1, heads + 1) / heads).to(device)
    return Variant(lambda score, b, h, i, j: score - slopes[h] * (i - j).abs(), slopes=slopes)


def _causal_alibi(heads: int, length: int, device: str) -> Variant:
    return _alibi(heads, length, device)._replace(mask_mod=_causal, band=(length, 0))


def _neighbourhood(heads: int, length: int, device: str) -> Variant:
    """Each pixel of a square image sees the 7 by 7 around it."""
    side = math.isqrt(length)

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return ((i // side - j // side).abs() <= 3) & ((i % side - j % side).abs() <= 3)

    return Variant(mask_mod=mask_mod)


def _soft_cap(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return SOFT_CAP * torch.tanh(score / SOFT_CAP)


# Each takes the head count, the length, and the device for the tensors that its mods capture.
VARIANTS: dict[str, Callable[[int, int, str], Variant]] = {
    "full": lambda *_: Variant(),
    "causal": lambda _, length, __: Variant(mask_mod=_causal, band=(length, 0)),
    "window": lambda *_: Variant(mask_mod=_window, band=(WINDOW - 1, 0)),
    "documents": functools.partial(_documents, 8),
    "documents16": functools.partial(_documents, 16),
    "prefix": _prefix,
    "alibi": _alibi,
    "causal_alibi": _causal_alibi,
    "neighbourhood": _neighbourhood,
    "softcap": lambda *_: Variant(score_mod=_soft_cap, is_additive=False),
}
# Published means are over these seven, so a new variant does not join them.
CPU_VARIANTS = ("full", "causal", "window", "documents", "prefix", "alibi", "softcap")


def from_position(variant: Variant, first: int) -> Variant:
    """The variant for queries that begin at position `first` of the sequence."""

    def shifted(mod: Mod | None, wrapper: Mod) -> Mod | None:
        return wrapper if mod and first else mod

    score: Any = variant.score_mod
    mask: Any = variant.mask_mod
    return variant._replace(
        score_mod=shifted(score, lambda s, b, h, i, j: score(s, b, h, i + first, j)),
        mask_mod=shifted(mask, lambda b, h, i, j: mask(b, h, i + first, j)),
    )


def mask_strips(mask_mod: Mod, queries: int, length: int, height: int) -> Iterator[Tensor]:
    """The dense mask, `height` rows at a time. No variant's mask depends on batch or head."""
    for rows in torch.arange(queries).split(height):
        yield mask_mod(*mod_indices(1, 1, rows, length))


def sdpa_arguments(variant: Variant, query: Tensor, key: Tensor) -> dict[str, Any]:
    """The fastest way to ask SDPA for an additive variant."""
    _, heads, queries, _ = query.shape
    indices = mod_indices(1, heads, torch.arange(queries), key.shape[2])
    if variant.score_mod:
        bias = variant.score_mod(0.0, *indices).to(query.dtype)
        if variant.mask_mod:
            bias = bias.masked_fill(~variant.mask_mod(*indices), -math.inf)
        return {"attn_mask": bias}
    if variant.mask_mod is _causal:
        return {"is_causal": True}
    if variant.mask_mod:
        # SDPA would turn a bool mask into this on every call.
        hidden = ~variant.mask_mod(*indices)
        return {"attn_mask": query.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)}
    return {}


def expected_results(
    variant: Variant, inputs: list[Tensor], grad_out: Tensor | None, queries: Tensor
) -> list[Tensor]:
    """In float64: the output for these queries, then the three gradients if `grad_out` is given."""
    leaves = [t.detach().double().requires_grad_(grad_out is not None) for t in inputs]
    scale, parts = 1 / math.sqrt(inputs[0].shape[3]), []
    for rows in queries.split(256):  # A few at a time, so that the scores fit in memory.
        out = attend(leaves, scale, variant.score_mod, variant.mask_mod, rows).out
        if grad_out is not None:
            out.backward(grad_out[:, :, rows].double())
        parts.append(out.detach())
    return [torch.cat(parts, 2), *(leaf.grad for leaf in leaves if leaf.grad is not None)]
