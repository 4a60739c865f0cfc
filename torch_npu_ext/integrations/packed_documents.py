"""The mask that the offsets of a packed transformers batch stand for.

A model keeps documents apart by itself only when it has no cache and no padding mask.
"""

from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.compat.tracing import has_values
from torch_npu_ext.mods.tracer import Mod
from torch_npu_ext.npu.memo import with_version


def same_document_mask(
    module: torch.nn.Module, query: Tensor, key: Tensor, kwargs: dict[str, Any]
) -> Mod | None:
    """As for flash attention, the offsets count through the flattened batch."""
    query_offsets, key_offsets = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    batches, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    # With one document in each row there is nothing to keep apart.
    if query_offsets is None or len(query_offsets) == batches + 1:
        return None
    if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
        raise ValueError(
            "flex_attention: cu_seq_lens_q cannot describe both an encoder's tokens and a "
            "decoder's. Give each document a row of its own."
        )
    if keys != queries and (key_offsets is None or batches > 1):
        raise ValueError(
            f"flex_attention: cu_seq_lens_q packs {queries} queries that meet {keys} keys, as with "
            "a cache. Use a batch of one row, and pass cu_seq_lens_k for all its keys."
        )
    of_query = of_key = document_ids("cu_seq_lens_q", query_offsets, batches, queries, query.device)
    if key_offsets is not None:
        of_key = document_ids("cu_seq_lens_k", key_offsets, key.shape[0], keys, key.device)
    return lambda b, h, q_idx, kv_idx: of_query[b, q_idx] == of_key[b, kv_idx]


def document_ids(
    name: str, offsets: Tensor, batches: int, length: int, device: torch.device
) -> Tensor:
    """`[B, S]`. Tokens after the last offset, such as padding, form one more document."""
    total = batches * length
    if not isinstance(offsets, Tensor) or offsets.dim() != 1 or offsets.is_floating_point():
        raise TypeError(f"flex_attention: {name} is {offsets!r}. Pass a 1-D tensor of integers.")
    # Neither a graph nor a device may wait for the host, so only the CPU checks the values.
    if offsets.is_cpu and not torch.compiler.is_compiling() and has_values(offsets):
        _check_values(name, offsets.tolist(), batches, length)
    places = offsets.to(device, torch.int64).clamp(0, total)
    starts = torch.zeros(total + 1, dtype=torch.int32, device=device)
    starts = starts.scatter_add(0, places, torch.ones_like(places, dtype=torch.int32))
    ids = starts[:total].cumsum(0, dtype=torch.int32).view(batches, length)
    return ids if torch.compiler.is_compiling() else with_version(ids)


def _check_values(name: str, offsets: list[int], batches: int, length: int) -> None:
    total = batches * length
    # Offsets that leave out the padding of earlier rows would point at the wrong tokens.
    starts_each_row = {row * length for row in range(batches)} <= set(offsets)
    if not starts_each_row or offsets != sorted(offsets) or offsets[0] < 0 or offsets[-1] > total:
        raise ValueError(
            f"flex_attention: {name} is {offsets}, but this call has {batches} rows of {length} "
            "tokens. Pass rising offsets that count the padding too and include the start of each "
            "row. Leave them out when generating."
        )
