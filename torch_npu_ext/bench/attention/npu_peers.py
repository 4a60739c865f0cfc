"""What an Ascend engineer would call in our place. Each gets its mask and layout ready-made."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.bench.attention.problem import SDPA, Problem
from torch_npu_ext.bench.attention.variants import sdpa_arguments
from torch_npu_ext.check.reference import mod_indices
from torch_npu_ext.npu.targets.eager import EagerTarget
from torch_npu_ext.npu.targets.interface import BAND, PREFIX, SLOPES, TOP_LEFT

VENDOR_OP = "vendor_op"


class Peer(NamedTuple):
    """`arranged` takes `[B, H, S, D]` to the layout of `attend`, and `restored` takes it back."""

    attend: Callable[..., Tensor]
    arranged: Callable[[Tensor], Tensor] = lambda tensor: tensor
    restored: Callable[[Tensor], Tensor] = lambda tensor: tensor


def _sdpa(problem: Problem) -> Peer:
    options = sdpa_arguments(problem.variant, *problem.inputs[:2])
    if (mask := options.get("attn_mask")) is not None:
        # torch_npu fuses SDPA only if its mask is a bool.
        options["attn_mask"] = (mask if problem.variant.score_mod else mask == 0).to("npu")
    return Peer(functools.partial(torch.nn.functional.scaled_dot_product_attention, **options))


def _vendor_op(problem: Problem) -> Peer:
    variant, (batch, heads, length, depth) = problem.variant, problem.setup.query_shape
    op, tokens = torch.ops.npu.npu_fusion_attention, "tockens"
    options: dict[str, Any] = {"head_num": heads, "scale": 1 / math.sqrt(depth)}
    if variant.slopes is not None:
        op, tokens = torch.ops.npu.npu_fusion_attention_v2, "tokens"
        options |= {"pse": variant.slopes.to("npu"), "pse_type": SLOPES}
    pattern = EagerTarget(torch.device("npu")).compressed_mask
    if variant.prefix is not None:
        options |= {"sparse_mode": PREFIX, "atten_mask": pattern(with_prefix=True)}
        options["prefix"] = [variant.prefix] * batch
    elif variant.band == (length, 0):
        options |= {"sparse_mode": TOP_LEFT, "atten_mask": pattern(with_prefix=False)}
    elif variant.band is not None:
        options |= {"sparse_mode": BAND, "atten_mask": pattern(with_prefix=False)}
        options |= {f"pre_{tokens}": variant.band[0], f"next_{tokens}": variant.band[1]}
    elif variant.mask_mod:
        visible = variant.mask_mod(*mod_indices(1, 1, torch.arange(length), length))
        options["atten_mask"] = (~visible).to("npu")
    if variant.documents is None:
        return Peer(lambda *qkv: op(*qkv, input_layout="BNSD", **options)[0])
    lengths = torch.unique_consecutive(variant.documents, return_counts=True)[1]
    options["actual_seq_qlen"] = options["actual_seq_kvlen"] = (
        lengths.repeat(batch).cumsum(0).tolist()
    )
    return Peer(
        attend=lambda *qkv: op(*qkv, input_layout="TND", **options)[0],
        arranged=lambda tensor: tensor.transpose(1, 2).flatten(0, 1).contiguous(),
        restored=lambda tensor: tensor.unflatten(0, (batch, length)).transpose(1, 2),
    )


# Neither has soft-capping, so both serve only the additive variants.
PEERS: dict[str, Callable[[Problem], Peer]] = {SDPA: _sdpa, VENDOR_OP: _vendor_op}
