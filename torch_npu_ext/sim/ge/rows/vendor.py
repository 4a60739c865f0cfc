"""The vendor's attention and attention/FFN ops as GE ops, over the same code as in eager."""

import torch
from torch import Tensor

from torch_npu_ext.sim.ge.table import row
from torch_npu_ext.sim.vendor.batching import batch_tokens
from torch_npu_ext.sim.vendor.cache_write import scatter_into_pages
from torch_npu_ext.sim.vendor.checks import Checks
from torch_npu_ext.sim.vendor.combine import combine_tokens
from torch_npu_ext.sim.vendor.fusion_attention import SPELLINGS, FusionAttention
from torch_npu_ext.sim.vendor.garbage import undefined
from torch_npu_ext.sim.vendor.infer_attention import InferAttention
from torch_npu_ext.sim.vendor.schedulers import schedule_attention, schedule_ffn


@row("FlashAttentionScore")
def flash_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    real_shift: Tensor | None,
    drop_mask: Tensor | None,
    atten_mask: Tensor | None,
    prefix: Tensor | None,
    q_start_idx: Tensor | None,
    kv_start_idx: Tensor | None,
    *,
    scale_value: float,
    keep_prob: float,
    pre_tockens: int,
    next_tockens: int,
    head_num: int,
    input_layout: str,
    inner_precise: int,
    sparse_mode: int,
    pse_type: int,
) -> tuple[Tensor, ...]:
    check = Checks("FlashAttentionScore", {**SPELLINGS, "pse": "real_shift"})
    _require_zero_starts(check, q_start_idx=q_start_idx, kv_start_idx=kv_start_idx)
    launch = FusionAttention(
        check,
        query,
        key,
        value,
        head_num=head_num,
        input_layout=input_layout,
        pse=real_shift,
        atten_mask=atten_mask,
        scale=scale_value,
        pre_tockens=pre_tockens,
        next_tockens=next_tockens,
        inner_precise=inner_precise,
        prefix=_as_list(prefix),
        sparse_mode=sparse_mode,
        sink=None,
        pse_type=pse_type,
        keep_prob=keep_prob,
        drop_mask=drop_mask,
    )
    attention_out, softmax_max, softmax_sum, softmax_out = launch.forward()
    if launch.needs_padding():
        # A GE node has no wrapper, and its tiling lets these sizes pass.
        attention_out = undefined(attention_out.shape, attention_out.dtype)
    return softmax_max, softmax_sum, softmax_out, attention_out


@row("FlashAttentionScoreGrad")
def flash_attention_score_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    pse_shift: Tensor | None,
    drop_mask: Tensor | None,
    atten_mask: Tensor | None,
    softmax_max: Tensor | None,
    softmax_sum: Tensor | None,
    softmax_in: Tensor | None,
    attention_in: Tensor | None,
    prefix: Tensor | None,
    q_start_idx: Tensor | None,
    kv_start_idx: Tensor | None,
    *,
    scale_value: float,
    keep_prob: float,
    pre_tockens: int,
    next_tockens: int,
    head_num: int,
    input_layout: str,
    inner_precise: int,
    sparse_mode: int,
    pse_type: int,
) -> tuple[Tensor, ...]:
    check = Checks("FlashAttentionScoreGrad", {**SPELLINGS, "pse": "pse_shift"})
    _require_zero_starts(check, q_start_idx=q_start_idx, kv_start_idx=kv_start_idx)
    dq, dk, dv, dpse, _ = FusionAttention(
        check,
        query,
        key,
        value,
        head_num=head_num,
        input_layout=input_layout,
        pse=pse_shift,
        atten_mask=atten_mask,
        scale=scale_value,
        pre_tockens=pre_tockens,
        next_tockens=next_tockens,
        inner_precise=inner_precise,
        prefix=_as_list(prefix),
        sparse_mode=sparse_mode,
        sink=None,
        pse_type=pse_type,
        keep_prob=keep_prob,
        drop_mask=drop_mask,
    ).backward(dy, softmax_max, softmax_sum, softmax_in, attention_in)
    return dq, dk, dv, dpse


@row("FusedInferAttentionScore")
def fused_infer_attention_score(
    query: Tensor,
    key: list[Tensor],
    value: list[Tensor],
    pse_shift: Tensor | None,
    atten_mask: Tensor | None,
    actual_seq_lengths: Tensor | None,
    actual_seq_lengths_kv: Tensor | None,
    block_table: Tensor | None,
    *,
    num_heads: int,
    scale: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    num_key_value_heads: int,
    sparse_mode: int,
    inner_precise: int,
    block_size: int,
    softmax_lse_flag: bool,
) -> tuple[Tensor, Tensor]:
    check = Checks("FusedInferAttentionScore")
    for name, tensors in (("key", key), ("value", value)):
        if len(tensors) != 1:
            check.not_simulated(name, f"<list of {len(tensors)} tensors>")
    out, lse = InferAttention(
        check,
        query,
        key[0],
        value[0],
        pse_shift=pse_shift,
        atten_mask=atten_mask,
        actual_seq_lengths=_as_list(actual_seq_lengths),
        actual_seq_lengths_kv=_as_list(actual_seq_lengths_kv),
        num_heads=num_heads,
        num_key_value_heads=num_key_value_heads,
        scale=scale,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        input_layout=input_layout,
        sparse_mode=sparse_mode,
        inner_precise=inner_precise,
        block_table=block_table,
        block_size=block_size,
    ).forward()
    # The vendor's meta function promises an empty placeholder, unlike its eager kernel.
    return out, lse if softmax_lse_flag else torch.empty(0, dtype=torch.float32)


@row("ScatterPaKvCache")
def scatter_pa_kv_cache(
    key: Tensor,
    key_cache: Tensor,
    slot_mapping: Tensor,
    value: Tensor,
    value_cache: Tensor,
    *,
    cache_mode: str,
) -> tuple[Tensor, Tensor]:
    return scatter_into_pages(
        "ScatterPaKvCache", key, value, key_cache, value_cache, slot_mapping, cache_mode
    )


@row("AttentionWorkerScheduler")
def attention_worker_scheduler(schedule_context: Tensor) -> Tensor:
    return schedule_attention("AttentionWorkerScheduler", schedule_context)


@row("FfnWorkerScheduler")
def ffn_worker_scheduler(
    schedule_context: Tensor, *, sync_group_size: int, execute_mode: int
) -> Tensor:
    return schedule_ffn("FfnWorkerScheduler", schedule_context, sync_group_size, execute_mode)


@row("FfnWorkerBatching")
def ffn_worker_batching(
    schedule_context: Tensor,
    *,
    expert_num: int,
    max_out_shape: list[int],
    token_dtype: int,
    need_schedule: int,
    layer_num: int,
) -> tuple[Tensor, ...]:
    return batch_tokens(
        "FfnWorkerBatching",
        schedule_context=schedule_context,
        expert_num=expert_num,
        max_out_shape=max_out_shape,
        token_dtype=token_dtype,
        need_schedule=need_schedule,
        layer_num=layer_num,
    )


@row("AttentionWorkerCombine")
def attention_worker_combine(
    schedule_context: Tensor,
    expert_scales: Tensor,
    layer_id: Tensor,
    *,
    hidden_size: int,
    token_dtype: int,
    need_schedule: int,
) -> tuple[Tensor, Tensor]:
    return combine_tokens(
        "AttentionWorkerCombine",
        schedule_context=schedule_context,
        expert_scales=expert_scales,
        layer_id=layer_id,
        hidden_size=hidden_size,
        token_dtype=token_dtype,
        need_schedule=need_schedule,
    )


def _as_list(integers: Tensor | None) -> list[int] | None:
    return None if integers is None else integers.flatten().tolist()


def _require_zero_starts(check: Checks, **starts: Tensor | None) -> None:
    """The vendor's converters feed 0, which means that the sequence is not split among devices."""
    for name, start in starts.items():
        if start is not None and start.any():
            check.not_simulated(name, start.tolist())
