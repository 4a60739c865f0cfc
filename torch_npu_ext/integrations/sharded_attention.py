"""The attention of a transformers model whose batch shard_batch has split over ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.attention.flex import flex_attention
from torch_npu_ext.mods.tracer import Mod

KEYWORD = "npu_ext_sequences"


def marked_mask(rows: int, length: int, device: torch.device) -> Tensor:
    """With a mask, transformers does not look for documents in one rank's positions.

    The mark travels with the mask, and so reveals a layer that drops KEYWORD on the way.
    """
    mask = torch.ones(rows, length, dtype=torch.bool, device=device)
    mask._npu_ext_is_shard = True  # type: ignore[attr-defined]
    return mask


def is_marked(mask: Any) -> bool:
    return bool(getattr(mask, "_npu_ext_is_shard", False))


class Sequences:
    """The whole rows. Its tensors are `[rows, length]`, by true position.

    It is no tuple or dataclass, because DDP and FSDP take those apart and copy their tensors.
    """

    def __init__(
        self,
        mesh: Any,
        length: int,
        balanced: bool,
        documents: Tensor | None,
        is_token: Tensor | None,
    ) -> None:
        self.mesh, self.length, self.balanced = mesh, length, balanced
        self.documents, self.is_token = documents, is_token

    def within(self, of_positions: Callable[..., Tensor]) -> Mod:
        """Narrows a layer's mask, which knows only positions, to the documents and the tokens."""
        documents, is_token = self.documents, self.is_token

        def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            visible = of_positions(b, h, q_idx, kv_idx)
            if documents is not None:
                visible = visible & (documents[b, q_idx] == documents[b, kv_idx])
            return visible if is_token is None else visible & is_token[b, kv_idx]

        return mask_mod

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        """flex_attention, from this rank's tokens to this rank's results."""
        qkv = [self._as_shard(tensor) for tensor in (query, key, value)]
        results = flex_attention(qkv[0], qkv[1], qkv[2], **options, balanced=self.balanced)
        if isinstance(results, tuple):
            return [result.to_local() for result in results]
        return results.to_local()

    def _as_shard(self, local: Tensor) -> Any:
        from torch.distributed.tensor import DTensor, Shard

        rows, heads, _, depth = local.shape
        by_token = local.transpose(1, 2).contiguous().transpose(1, 2)
        shape: Any = (rows, heads, self.length, depth)
        strides = (self.length * heads * depth, depth, heads * depth, 1)
        return DTensor.from_local(by_token, self.mesh, [Shard(2)], shape=shape, stride=strides)
