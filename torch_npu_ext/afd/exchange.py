"""The four data ops as users call them.

A is the number of sessions, M of micro-batches, BS of tokens in one, K of routed experts for each
token, S of its slots (K and the shared experts), and H the hidden size. `timeout_s` is CPU only.
"""

from collections.abc import Sequence

from torch import Tensor

from torch_npu_ext.ops.afd import exchange as ops


def attention_to_ffn(
    x: Tensor,
    session_id: Tensor,
    micro_batch_id: Tensor,
    layer_id: Tensor,
    expert_ids: Tensor,
    expert_rank_table: Tensor,
    group: str,
    world_size: int,
    ffn_token_info_table_shape: Sequence[int],
    ffn_token_data_shape: Sequence[int],
    attn_token_info_table_shape: Sequence[int],
    moe_expert_num: int,
    *,
    scales: Tensor | None = None,
    active_mask: Tensor | None = None,
    quant_mode: int = 0,
    sync_flag: int = 0,
    ffn_start_rank_id: int = 0,
    timeout_s: float | None = None,
) -> None:
    """Writes each token of `x` [1, BS, H] to the windows of the ranks that hold its experts.

    `expert_ids` is int32 [1, BS, K]. A row of `expert_rank_table` is a replica count, and then a
    rank and a local id for each replica. The shape lists are [A, M, 2 + BS * S],
    [A, M, BS, S, row stride] and [M, BS, S]. It waits for the receivers' holders, and until they
    have taken this micro-batch's previous message.
    """
    ops.attention_to_ffn(
        x,
        session_id,
        micro_batch_id,
        layer_id,
        expert_ids,
        expert_rank_table,
        group,
        world_size,
        ffn_token_info_table_shape,
        ffn_token_data_shape,
        attn_token_info_table_shape,
        moe_expert_num,
        scales=scales,
        active_mask=active_mask,
        quant_mode=quant_mode,
        sync_flag=sync_flag,
        ffn_start_rank_id=ffn_start_rank_id,
        timeout_s=timeout_s,
    )


def ffn_worker_batching(
    schedule_context: Tensor,
    expert_num: int,
    max_out_shape: Sequence[int],
    *,
    token_dtype: int = 0,
    need_schedule: int = 0,
    layer_num: int = 0,
    timeout_s: float | None = None,
) -> tuple[Tensor, ...]:
    """Gathers the rows that the scheduler took, sorted by local expert id.

    `max_out_shape` is [A, BS, S, H]. Returns y [A * BS * S, H], group_list [expert_num, 2], each
    row's session, micro-batch, token, slot and int8 scale, and the number of rows. With
    `need_schedule=1` it waits for all sessions itself, and advances the context.
    """
    return ops.ffn_worker_batching(
        schedule_context,
        expert_num,
        max_out_shape,
        token_dtype=token_dtype,
        need_schedule=need_schedule,
        layer_num=layer_num,
        timeout_s=timeout_s,
    )


def ffn_to_attention(
    x: Tensor,
    session_ids: Tensor,
    micro_batch_ids: Tensor,
    token_ids: Tensor,
    expert_offsets: Tensor,
    actual_token_num: Tensor,
    group: str,
    world_size: int,
    token_info_table_shape: Sequence[int],
    token_data_shape: Sequence[int],
    *,
    attn_rank_table: Tensor | None = None,
    timeout_s: float | None = None,
) -> None:
    """Writes the first `actual_token_num` rows of `x` back to the slots that batching named.

    The shape lists are [M, BS, S] and [M, BS, S, row stride]. `attn_rank_table` gives each
    session's rank, which is otherwise its own number. It waits only for the receivers' holders.
    """
    ops.ffn_to_attention(
        x,
        session_ids,
        micro_batch_ids,
        token_ids,
        expert_offsets,
        actual_token_num,
        group,
        world_size,
        token_info_table_shape,
        token_data_shape,
        attn_rank_table=attn_rank_table,
        timeout_s=timeout_s,
    )


def attention_worker_combine(
    schedule_context: Tensor,
    expert_scales: Tensor,
    layer_id: Tensor,
    hidden_size: int,
    *,
    token_dtype: int = 0,
    need_schedule: int = 0,
    timeout_s: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Sums each token's K results by `expert_scales` [BS, K], and adds its last slot unweighted.

    Returns y [BS, H] and `layer_id + 1`. With `need_schedule=1` it waits for the next micro-batch
    itself, and advances the context.
    """
    return ops.attention_worker_combine(
        schedule_context,
        expert_scales,
        layer_id,
        hidden_size,
        token_dtype=token_dtype,
        need_schedule=need_schedule,
        timeout_s=timeout_s,
    )
