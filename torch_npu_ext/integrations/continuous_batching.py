"""The attention of transformers' `generate_batch`, whose cache hands it packed keys."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_npu_ext.attention.varlen import varlen_attn
from torch_npu_ext.compat.transformers import gathered_keys
from torch_npu_ext.meta.attention.arguments import is_on_npu
from torch_npu_ext.npu.memo import with_version

# By a step's offsets of the queries, which are a new tensor in each step.
_copies = WeakIdKeyDictionary()


class _Request(NamedTuple):
    lse: bool


def is_batch_step(kwargs: dict[str, Any]) -> bool:
    return "write_index" in kwargs and "cu_seq_lens_q" in kwargs


def _shared_by_layers(of_queries: Tensor, of_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Copies with versions, so that the host reads a step's lengths once, not in each layer."""
    if torch.compiler.is_compiling() or not is_on_npu(of_queries):
        return of_queries, of_keys
    by_kind = _copies.setdefault(of_queries, {})
    if (kind := of_keys.data_ptr()) not in by_kind:
        # Holding the original keeps another tensor from taking its address.
        by_kind[kind] = with_version(of_queries.clone()), with_version(of_keys.clone()), of_keys
    return by_kind[kind][0], by_kind[kind][1]


def _keys_before(module: Any) -> int:
    """Goes by the config, as the cache does. Some models give their window only to the mask."""
    window, kinds = (getattr(module.config, n, None) for n in ("sliding_window", "layer_types"))
    kind = kinds[module.layer_idx] if kinds else "sliding_attention" if window else "full_attention"
    if kind == "chunked_attention":
        raise ValueError(
            'attn_implementation="npu_ext": generate_batch has no chunked attention. Use generate.'
        )
    return window - 1 if window and kind == "sliding_attention" else -1


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    kwargs: dict[str, Any],
) -> Tensor:
    """Takes `[1, H, T, D]` and returns `[1, T, H, D]`. `sinks` broadcasts to `[1, H, T, 1]`."""
    key, value = gathered_keys(module, key, value, kwargs)
    if not isinstance(kwargs["cu_seq_lens_k"], Tensor) or kwargs.get("block_table") is not None:
        raise ValueError(
            'attn_implementation="npu_ext": in generate_batch, this model\'s cache did not gather '
            'the keys of its layer. Load it with attn_implementation="sdpa".'
        )

    def capped(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        assert softcap is not None
        return softcap * torch.tanh(score / softcap)

    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    of_queries, of_keys = _shared_by_layers(kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"])
    out, lse = varlen_attn(
        *(query, key, value, of_queries, of_keys, kwargs["max_length_q"], kwargs["max_length_k"]),
        return_aux=_Request(lse=True),
        scale=scale,
        window_size=(_keys_before(module), 0),
        enable_gqa=True,
        score_mod=None if softcap is None else capped,
        kernel_options=kwargs.get("kernel_options"),
    )
    if sinks is not None:
        out = (out * torch.sigmoid(lse[..., None] - sinks[0]).transpose(0, 1)).to(out.dtype)
    return out[None]
