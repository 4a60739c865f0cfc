"""A variant as one call of an op that takes no mods: SDPA, or its like in another library."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.bench.attention.variants import Variant, sdpa_arguments


class DenseCall(NamedTuple):
    """The tensors are `[B, H, S, D]`. The mask is added to the scores, and may broadcast."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    is_causal: bool = False
    is_folded: bool = False

    @property
    def is_grouped(self) -> bool:
        return self.query.shape[1] != self.key.shape[1]

    def name(self) -> str:
        return "folded" if self.is_folded else "plain"

    def ungrouped(self) -> "DenseCall":
        """For an op that has no grouped heads: each query head gets a copy of its keys."""
        group = self.query.shape[1] // self.key.shape[1]
        key, value = (tensor.repeat_interleave(group, 1) for tensor in (self.key, self.value))
        return self._replace(key=key, value=value)


def dense_calls(variant: Variant, query: Tensor, key: Tensor, value: Tensor) -> list[DenseCall]:
    """The call as it stands, and for grouped heads the folded one if there is such."""
    options = sdpa_arguments(variant, query, key)
    if (mask := options.get("attn_mask")) is None:
        call = DenseCall(query, key, value, is_causal=options.get("is_causal", False))
    else:
        call = _masked(query, key, value, mask[(None,) * (4 - mask.dim())])
    return [call, _folded(call)] if call.is_grouped and not call.is_causal else [call]


def _masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> DenseCall:
    """Cuts off the keys at either end that no query sees, then drops a mask that does nothing."""
    seen = mask.isfinite().flatten(0, 2).any(0).nonzero()
    first, end = int(seen[0]), int(seen[-1]) + 1
    if end - first < key.shape[2]:  # In training, even a slice of everything costs a copy.
        key, value, mask = key[:, :, first:end], value[:, :, first:end], mask[..., first:end]
    return DenseCall(query, key, value, mask.contiguous() if mask.any() else None)


def folded_query(query: Tensor, key: Tensor) -> Tensor:
    """Each group's heads become the queries of one head, so that its keys are read only once."""
    return query.view(*key.shape[:2], -1, query.shape[3])


def _folded(call: DenseCall) -> DenseCall:
    query, mask = folded_query(call.query, call.key), call.mask
    if mask is not None and mask.shape[1] == 1:
        mask = torch.cat([mask] * (call.query.shape[1] // call.key.shape[1]), 2)
    elif mask is not None:
        mask = mask.reshape(1, *query.shape[1:3], -1)
    return call._replace(query=query, mask=mask, is_folded=True)
