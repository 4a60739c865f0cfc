"""The forms in which torch's SDPA and its compiled flex_attention can be given a variant."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.attention.block_mask import create_block_mask
from torch_npu_ext.bench.attention.dense import DenseCall, dense_calls, folded_query
from torch_npu_ext.bench.attention.forms import Form
from torch_npu_ext.bench.attention.variants import Variant


def torch_form(
    name: str, forward: Callable[[], Tensor], inputs: Sequence[Tensor], grad_out: Tensor | None
) -> Form:
    """`grad_out` has the shape of what `forward` returns, which may be folded."""
    shape = inputs[0].shape
    if grad_out is None:
        return Form(name, forward, lambda out: [out.reshape(shape)])

    def train() -> list[Tensor]:
        out = forward()
        return [out, *torch.autograd.grad(out, inputs, grad_out)]

    return Form(name, train, lambda results: [results[0].reshape(shape), *results[1:]])


def sdpa_forms(variant: Variant, inputs: Sequence[Tensor], grad_out: Tensor | None) -> list[Form]:
    def form(call: DenseCall) -> Form:
        # Each argument costs time to parse, which a short call notices.
        flags = {"is_causal": call.is_causal, "enable_gqa": call.is_grouped}
        options: dict[str, Any] = {name: True for name, is_set in flags.items() if is_set}
        if call.mask is not None:
            options["attn_mask"] = call.mask
        sdpa = torch.nn.functional.scaled_dot_product_attention
        forward = functools.partial(sdpa, call.query, call.key, call.value, **options)
        own_grad = None if grad_out is None else grad_out.view_as(call.query)
        return torch_form(call.name(), forward, inputs, own_grad)

    return [form(call) for call in dense_calls(variant, *inputs)]


def folded_flex_form(
    flex: Callable[..., Tensor], variant: Variant, inputs: Sequence[Tensor]
) -> Form:
    """Its mods find a row's head and position again. No variant's mask depends on the head."""
    query, key, value = inputs
    group, queries = query.shape[1] // key.shape[1], query.shape[2]
    score, mask = variant.score_mod, variant.mask_mod
    score_mod = score and (
        lambda s, b, h, i, j: score(s, b, h * group + i // queries, i % queries, j)
    )
    block_mask = mask and create_block_mask(
        lambda b, h, i, j: mask(b, h, i % queries, j),
        None,
        None,
        group * queries,
        key.shape[2],
        "cpu",
    )
    forward = functools.partial(flex, folded_query(query, key), key, value, score_mod, block_mask)
    return torch_form("folded", forward, inputs, None)
