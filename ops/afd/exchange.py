"""The four ops that move tokens between attention and FFN ranks.

Like the vendor's, their schemas show no mutation. They write to windows, and with `need_schedule`
to the context, so they are kept in order instead.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.afd_runtime.cpu import receives as afd_receives
from torch_npu_ext.afd_runtime.cpu import sends as afd_sends
from torch_npu_ext.afd_runtime.cpu.forms import Forms, Prepared
from torch_npu_ext.afd_runtime.npu import exchange as npu
from torch_npu_ext.compat.functionalization import lower_as_itself
from torch_npu_ext.compat.shortcuts import give_shortcut
from torch_npu_ext.compat.torchair import register_converter
from torch_npu_ext.meta.afd.receives import Batching, Combine
from torch_npu_ext.meta.afd.sends import ResultSend, TokenSend
from torch_npu_ext.ops.afd.effects import keep_in_order
from torch_npu_ext.ops.afd.in_place import check_is_graph_input
from torch_npu_ext.ops.library import (
    LIBRARY,
    autocast_input,
    define,
    register_autocast_rule,
)


def _define(schema: str, arguments: Any, prepare: Callable[[Any], Prepared]) -> Any:
    """`arguments` is a class from meta/, with the schema's names and defaults."""
    on_cpu = Forms(arguments, prepare).run

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if args[0].is_cpu:
            return on_cpu(args, kwargs)
        call = arguments(*args, **kwargs)
        call.check()
        return npu.run(call)

    def fake(*args: Any, **kwargs: Any) -> Any:
        call = arguments(*args, **kwargs)
        call.check()
        return call.empty_outputs() if isinstance(call, (Batching, Combine)) else None

    def convert(*args: Any, **kwargs: Any) -> Any:
        return npu.convert(arguments(*args, **kwargs))

    def check_traced(mode: Any, args: Any, kwargs: Any) -> None:
        if kwargs.get("need_schedule"):
            check_is_graph_input(schema.partition("(")[0], mode, args[0])

    op = define(schema, kernel, fake)
    keep_in_order(LIBRARY, op, check_traced)
    register_converter(op, convert)
    lower_as_itself(op)
    give_shortcut(op, on_cpu)
    return op


def _narrow_rows(x: Tensor, *others: Any) -> tuple[Any, ...]:
    # 16-bit rows stay as they are: the receiver takes their bits for the dtype that it was told.
    return (autocast_input(x) if x.dtype is torch.float32 else x), *others


def _widen_weights(context: Tensor, weights: Tensor, *others: Any) -> tuple[Any, ...]:
    is_narrow = weights.dtype in (torch.float16, torch.bfloat16)
    return context, weights.float() if is_narrow else weights, *others


attention_to_ffn = _define(
    "attention_to_ffn(Tensor x, Tensor session_id, Tensor micro_batch_id, Tensor layer_id, "
    "Tensor expert_ids, Tensor expert_rank_table, str group, int world_size, "
    "int[] ffn_token_info_table_shape, int[] ffn_token_data_shape, "
    "int[] attn_token_info_table_shape, int moe_expert_num, *, Tensor? scales=None, "
    "Tensor? active_mask=None, int quant_mode=0, int sync_flag=0, int ffn_start_rank_id=0, "
    "float? timeout_s=None) -> ()",
    TokenSend,
    afd_sends.PreparedTokenSend,
)
ffn_worker_batching = _define(
    "ffn_worker_batching(Tensor schedule_context, int expert_num, int[] max_out_shape, *, "
    "int token_dtype=0, int need_schedule=0, int layer_num=0, float? timeout_s=None) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    Batching,
    afd_receives.PreparedBatching,
)
ffn_to_attention = _define(
    "ffn_to_attention(Tensor x, Tensor session_ids, Tensor micro_batch_ids, Tensor token_ids, "
    "Tensor expert_offsets, Tensor actual_token_num, str group, int world_size, "
    "int[] token_info_table_shape, int[] token_data_shape, *, Tensor? attn_rank_table=None, "
    "float? timeout_s=None) -> ()",
    ResultSend,
    afd_sends.PreparedResultSend,
)
attention_worker_combine = _define(
    "attention_worker_combine(Tensor schedule_context, Tensor expert_scales, Tensor layer_id, "
    "int hidden_size, *, int token_dtype=0, int need_schedule=0, float? timeout_s=None) "
    "-> (Tensor, Tensor)",
    Combine,
    afd_receives.PreparedCombine,
)

register_autocast_rule(attention_to_ffn, _narrow_rows)
register_autocast_rule(ffn_to_attention, _narrow_rows)
register_autocast_rule(attention_worker_combine, _widen_weights)
