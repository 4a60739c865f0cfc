"""The mask that the offsets of a packed transformers batch stand for.

A model keeps documents apart by itself only when it has no cache and no padding mask.
"""

import torch
from torch import Tensor

from torch_npu_ext.mods.tracer import Mod


def same_document_mask(
    query: Tensor, key: Tensor, query_offsets: Tensor | None, key_offsets: Tensor | None
) -> Mod | None:
    """As for flash attention, the offsets count through the flattened batch."""
    if query_offsets is None:
        return None
    of_query = _document_ids("cu_seq_lens_q", query_offsets, query)
    key_offsets = query_offsets if key_offsets is None else key_offsets
    of_key = _document_ids("cu_seq_lens_k", key_offsets, key)
    return lambda b, h, q_idx, kv_idx: of_query[b, q_idx] == of_key[b, kv_idx]


def _document_ids(name: str, offsets: Tensor, tokens: Tensor) -> Tensor:
    """`[B, S]`. Tokens after the last offset, such as padding, form one more document."""
    batches, _, length, _ = tokens.shape
    total = batches * length
    if not isinstance(offsets, Tensor) or offsets.dim() != 1 or offsets.is_floating_point():
        raise TypeError(f"flex_attention: {name} is {offsets!r}. Pass a 1-D tensor of integers.")
    # Neither a graph nor a device may wait for the host, so only the CPU checks the values.
    if offsets.is_cpu and not torch.compiler.is_compiling():
        _check_values(name, offsets.tolist(), total)
    places = offsets.to(tokens.device, torch.int64).clamp(0, total)
    starts = torch.zeros(total + 1, dtype=torch.int32, device=tokens.device)
    starts = starts.scatter_add(0, places, torch.ones_like(places, dtype=torch.int32))
    return starts[:total].cumsum(0, dtype=torch.int32).view(batches, length)


def _check_values(name: str, offsets: list[int], total: int) -> None:
    if offsets[:1] != [0] or offsets != sorted(offsets) or offsets[-1] > total:
        raise ValueError(
            f"flex_attention: {name} is {offsets}, but this call has {total} tokens. Pass offsets "
            "that rise from 0 to at most that, and leave them out when generating."
        )
