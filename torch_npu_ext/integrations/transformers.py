"""attn_implementation="npu_ext" for Hugging Face transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from torch_npu_ext.attention.flex import flex_attention
from torch_npu_ext.attention.marks import set_mark
from torch_npu_ext.compat.autograd import inside_transform, version_of
from torch_npu_ext.compat.tracing import is_recording_graph
from torch_npu_ext.compat.transformers import (
    allow_continuous_batching,
    import_transformers,
    let_generate_take,
)
from torch_npu_ext.integrations import continuous_batching, sharded_attention
from torch_npu_ext.integrations.model_converters import supply_model_converters
from torch_npu_ext.integrations.packed_documents import same_document_mask
from torch_npu_ext.integrations.transformers_models import mask_form
from torch_npu_ext.meta.attention.block_lists import MAX_LENGTH
from torch_npu_ext.meta.attention.hints import ALL_PARTIAL
from torch_npu_ext.mods.tracer import Mod
from torch_npu_ext.npu import memo

# transformers gives meaning to names that contain "flex_attention", "flash", "sdpa" or "/".
NAME = "npu_ext"
_ONE_BLOCK = MAX_LENGTH - 1  # At MAX_LENGTH the lengths would go unchecked.


def register_transformers() -> None:
    """Lets models load with `attn_implementation="npu_ext"`. Calling it again is harmless."""
    transformers = import_transformers("register_transformers")
    torch.compiler.assume_constant_result(mask_form)
    supply_model_converters()
    transformers.AttentionInterface.register(NAME, attention)
    # Without this a model builds no mask at all, and silently loses causality and padding.
    transformers.AttentionMaskInterface.register(NAME, mask)
    allow_continuous_batching(NAME, attention)


def mask(config: Any, **arguments: Any) -> BlockMask | Tensor | None:
    """The mask as a function where the model can carry that, and else as transformers' tensor."""
    # The Dynamo of older releases cannot import from the lazy top level of transformers.
    from transformers.masking_utils import eager_mask, sdpa_mask

    form = mask_form(type(config).__module__)
    if form == "unsupported":
        raise ValueError(
            f'attn_implementation="{NAME}": {config.model_type} models compute attention '
            'themselves, and would never call it. Load this one with attn_implementation="eager".'
        )
    if form == "function":
        return None if _one_query_sees_all(**arguments) else _function_mask(**arguments)
    arguments["allow_is_causal_skip"] = False
    dense = sdpa_mask if form == "bool" else eager_mask
    return dense(config=config, **arguments)


def _one_query_sees_all(
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> bool:
    """As it mostly does in decoding, where making and applying a mask would show."""
    from transformers.masking_utils import causal_mask_function
    from transformers.utils import is_tracing

    # A graph must serve other lengths and paddings too, and a device must not wait for the host.
    if is_tracing(attention_mask) or torch.device(device).type != "cpu":
        return False
    if is_recording_graph() or inside_transform():
        return False
    if not allow_is_causal_skip or mask_function is not causal_mask_function:
        return False
    if type(q_offset) is not int or type(kv_offset) is not int or type(q_length) is not int:
        return False
    end = kv_offset + kv_length
    if q_length != 1 or q_offset < end - 1:
        return False
    return attention_mask is None or (
        attention_mask.shape[-1] >= end and bool(attention_mask[:, kv_offset:end].all())
    )


def _function_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> BlockMask:
    """A BlockMask of one partial block. Kernels skip hidden tiles from the function alone."""
    is_shard = not torch.compiler.is_compiling() and sharded_attention.is_marked(attention_mask)
    # A static cache advances its offsets in place, before the layers use this mask.
    first_query = q_offset.clone() if isinstance(q_offset, Tensor) else q_offset
    first_key = kv_offset.clone() if isinstance(kv_offset, Tensor) else kv_offset
    if attention_mask is not None:
        # Keys beyond the padding mask are the unfilled end of a cache.
        positions = torch.arange(kv_length, device=device) + first_key
        known = attention_mask.shape[-1]
        attention_mask = attention_mask[:, positions.clamp(max=known - 1)] & (positions < known)
    is_token = attention_mask
    if torch.device(device).type == "npu" and not torch.compiler.is_compiling():
        # The layers then share what the first of them works out, under inference_mode too.
        first_query, first_key, is_token = map(_with_version, (first_query, first_key, is_token))

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        visible: Tensor = mask_function(b, h, q_idx + first_query, kv_idx + first_key)
        return visible if is_token is None else visible & is_token[b, kv_idx]

    counts = torch.ones((batch_size, 1, 1), dtype=torch.int32, device=device)
    block_mask = BlockMask.from_kv_blocks(
        counts,
        counts.new_zeros((batch_size, 1, 1, 1)),
        BLOCK_SIZE=_ONE_BLOCK,
        mask_mod=mask_mod,
        seq_lengths=(q_length, kv_length),
        compute_q_blocks=False,
    )
    if counts.device.type == "npu":
        set_mark(block_mask, ALL_PARTIAL)
    block_mask._npu_ext_function = mask_function  # type: ignore[attr-defined]
    block_mask._npu_ext_is_shard = is_shard  # type: ignore[attr-defined]
    let_generate_take(block_mask)
    return block_mask


def _with_version(value: Any) -> Any:
    return memo.with_version(value) if isinstance(value, Tensor) else value


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: BlockMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, S, H, D]`.

    `s_aux` holds a sink for each head, and `sinks` one for each query: `[B, H, S, 1]`.
    """
    _refuse_unsupported(kwargs)
    if s_aux is not None:
        sinks = s_aux.view(1, -1, 1, 1)
    if continuous_batching.is_batch_step(kwargs):
        if position_bias is not None or dropout:
            raise ValueError(
                f'attn_implementation="{NAME}": generate_batch takes no position_bias, and no '
                "attention dropout, which model.eval() turns off."
            )
        options = (scaling, softcap, sinks, kwargs)
        return continuous_batching.attend(module, query, key, value, *options), None
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    biases = [] if position_bias is None else [_by_pair("position_bias", position_bias, query, key)]
    block_mask = attention_mask if isinstance(attention_mask, BlockMask) else None
    mask_mod = None
    if isinstance(attention_mask, Tensor):
        pairs = _by_pair("attention_mask", attention_mask, query, key)
        if attention_mask.is_floating_point():
            biases.append(pairs)
        else:
            mask_mod = _nonzero(pairs)
    elif attention_mask is None and query.shape[2] > 1 and is_causal:
        # The rule of transformers' sdpa, for models that leave causality to the attention.
        mask_mod = _causal
    if (sequences := kwargs.get(sharded_attention.KEYWORD)) is not None:
        mask_mod = sequences.within(_mask_of_positions(attention_mask, position_bias))
        block_mask = same_document = None
    elif block_mask is not None and sharded_attention.is_marked(block_mask):
        raise ValueError(
            f'attn_implementation="{NAME}": the batch is from shard_batch, but the layer around '
            f"{type(module).__name__} does not hand its keywords on, so it would see one rank only."
        )
    elif block_mask is not None and _is_ours(block_mask):
        if (both := _within_documents(block_mask, module, query, key, kwargs)) is not None:
            mask_mod, block_mask = both, None
        same_document = None
    else:
        same_document = same_document_mask(module, query, key, kwargs)
        if same_document is not None and block_mask is None:
            mask_mod, same_document = _both(mask_mod, same_document), None

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        for bias in biases:
            score = score + bias(b, h, q_idx, kv_idx)
        if same_document is not None:
            # The full blocks of a caller's own BlockMask would skip a mask function.
            score = torch.where(same_document(b, h, q_idx, kv_idx), score, -torch.inf)
        return score

    attend = flex_attention if sequences is None else sequences.attend
    out = attend(
        query,
        key,
        value,
        score_mod=score_mod if biases or softcap is not None or same_document else None,
        block_mask=block_mask,
        scale=scaling,
        enable_gqa=True,
        return_lse=sinks is not None,
        kernel_options=kwargs.get("kernel_options"),
        mask_mod=mask_mod,
        dropout_p=dropout,
    )
    if sinks is not None:
        out, lse = out
        # A sink is one more key, with no value: it takes its share of each row's weight.
        out = (out * torch.sigmoid(lse.unsqueeze(-1) - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _refuse_unsupported(kwargs: dict[str, Any]) -> None:
    if kwargs.get("block_indices") is not None:
        raise ValueError(
            f'attn_implementation="{NAME}": this model selects keys through block_indices, which '
            'is not supported. Load it with attn_implementation="sdpa".'
        )
    if kwargs.get("output_attentions"):
        raise ValueError(
            f'attn_implementation="{NAME}": output_attentions=True needs the weights, which are '
            'never stored. Load the model with attn_implementation="eager".'
        )


def _mask_of_positions(attention_mask: Any, position_bias: Tensor | None) -> Mod:
    """The layer's own rule, such as causal or a window, which holds for the whole sequence too."""
    if attention_mask is None and position_bias is None:  # A rank has a single token.
        return _causal
    if position_bias is not None or not hasattr(attention_mask, "_npu_ext_function"):
        raise ValueError(
            f'attn_implementation="{NAME}": this layer has a mask or a bias for the tokens of one '
            "rank only, so its batch cannot come from shard_batch."
        )
    function: Mod = attention_mask._npu_ext_function
    return function


def _is_ours(block_mask: BlockMask) -> bool:
    """Whether it is from `_function_mask`, whose lists add nothing to the function."""
    return tuple(block_mask.BLOCK_SIZE) == (_ONE_BLOCK, _ONE_BLOCK)


def _within_documents(
    block_mask: BlockMask, module: torch.nn.Module, query: Tensor, key: Tensor, kwargs: Any
) -> Mod | None:
    """Our mask's function, narrowed to the packed documents if there are any.

    Such a mask is made for one forward. So it keeps the result, and all layers get the same ids.
    """
    offsets = (kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k"))
    if offsets[0] is None:
        return None
    is_eager = not torch.compiler.is_compiling()
    if is_eager:
        versions = [version_of(each) for each in offsets if isinstance(each, Tensor)]
        state = (*map(id, offsets), *versions, query.shape[0], query.shape[2], key.shape[2])
        if (kept := getattr(block_mask, "_npu_ext_documents", None)) and kept[0] == state:
            return kept[1]
    if (same_document := same_document_mask(module, query, key, kwargs)) is None:
        return None
    both = _both(block_mask.mask_mod, same_document)
    if is_eager:
        # Holding the offsets keeps other tensors from taking their identities.
        block_mask._npu_ext_documents = (state, both, offsets)  # type: ignore[attr-defined]
    return both


def _both(first: Mod | None, second: Mod) -> Mod:
    if first is None:
        return second
    return lambda b, h, q_idx, kv_idx: first(b, h, q_idx, kv_idx) & second(b, h, q_idx, kv_idx)


def _causal(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return q_idx >= kv_idx


def _nonzero(lookup: Mod) -> Mod:
    return lambda b, h, q_idx, kv_idx: lookup(b, h, q_idx, kv_idx).bool()


def _by_pair(name: str, tensor: Tensor, query: Tensor, key: Tensor) -> Mod:
    """A lookup that broadcasts. Expanding the tensor would give it a gradient of the full shape."""
    shape = (*query.shape[:3], key.shape[2])
    if tensor.dim() == 4:
        tensor = tensor[..., : shape[3]]
    if tensor.dim() != 4 or any(
        n != 1 and n != m for n, m in zip(tensor.shape, shape, strict=True)
    ):
        raise ValueError(
            f'attn_implementation="{NAME}": {name} has shape {tuple(tensor.shape)}. '
            f"Pass four dimensions that broadcast to {shape}."
        )
    varies = [bool(size != 1) for size in tensor.shape]

    def lookup(*indices: Tensor) -> Tensor:
        return tensor[tuple(i if used else 0 for i, used in zip(indices, varies, strict=True))]

    return lookup
