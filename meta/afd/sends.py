"""The arguments of the two sends, with the checks that need no tensor's values."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.meta.afd.exchange import (
    FLOAT32,
    HALVES,
    INT32,
    check_choice,
    check_device,
    check_range,
    check_sizes,
    check_tensor,
)
from torch_npu_ext.meta.afd.npu_limits import check_limits
from torch_npu_ext.meta.afd.receives import SCALE_BYTES
from torch_npu_ext.meta.afd.schedule_context import RECORD_HEAD_WORDS, aligned
from torch_npu_ext.meta.afd.schedulers import check_timeout, refuse
from torch_npu_ext.meta.afd.windows import AttentionWindow, FfnWindow

INT8_MODE = 2  # The quant_mode that sends rows as int8.
SCALE_ALIGNMENT = 32  # The scale after an int8 row starts at a multiple of this.
NPU_INT8_SURPLUS = 128  # The device writes this many bytes after an int8 row.


class TokenSend(NamedTuple):
    x: Tensor
    session_id: Tensor
    micro_batch_id: Tensor
    layer_id: Tensor
    expert_ids: Tensor
    expert_rank_table: Tensor
    group: str
    world_size: int
    ffn_token_info_table_shape: Sequence[int]
    ffn_token_data_shape: Sequence[int]
    attn_token_info_table_shape: Sequence[int]
    moe_expert_num: int
    scales: Tensor | None = None
    active_mask: Tensor | None = None
    quant_mode: int = 0
    sync_flag: int = 0
    ffn_start_rank_id: int = 0
    timeout_s: float | None = None

    @property
    def op(self) -> str:
        return "attention_to_ffn"

    @property
    def row_bytes(self) -> int:
        hidden = self.x.shape[2]
        return aligned(hidden, SCALE_ALIGNMENT) + SCALE_BYTES if self.quant_mode else 2 * hidden

    @property
    def ffn_window(self) -> FfnWindow:
        sessions, micro_batches, batch, slots, stride = self.ffn_token_data_shape
        row_stride = stride * (1 if self.quant_mode else 2)
        return FfnWindow(
            sessions=sessions,
            micro_batches=micro_batches,
            slots=batch * slots,
            row_stride=row_stride,
        )

    @property
    def own_window(self) -> AttentionWindow:
        micro_batches, batch, slots = self.attn_token_info_table_shape
        return AttentionWindow(
            micro_batches=micro_batches, slots=batch * slots, row_stride=2 * self.x.shape[2]
        )

    def check(self) -> None:
        op = self.op
        check_choice(op, "quant_mode", self.quant_mode, (0, INT8_MODE))
        check_choice(op, "sync_flag", self.sync_flag, (0, 1))
        check_timeout(op, self.x, self.timeout_s)
        self._check_shape_lists()
        self._check_tensors()
        sessions, *_, stride = self.ffn_token_data_shape
        if self.ffn_window.row_stride < self.row_bytes:
            rule = f"a row of x takes {self.row_bytes} bytes"
            refuse(op, "the row stride of ffn_token_data_shape", f"{stride} elements", rule)
        if sessions >= self.world_size:
            refuse(op, "world_size", self.world_size, f"it must be above the {sessions} sessions")
        # Without sync_flag every FFN rank is signalled, so all of them must exist.
        highest = self.world_size - 1 if self.sync_flag else sessions
        check_range(op, "ffn_start_rank_id", self.ffn_start_rank_id, 0, highest)
        if not (self.x.is_cpu or self.x.is_meta):
            self._check_npu_limits()

    def _check_shape_lists(self) -> None:
        meaning = ("sessions", "micro-batches", "tokens", "slots", "row stride")
        check_sizes(self.op, "ffn_token_data_shape", self.ffn_token_data_shape, meaning)
        sessions, micro_batches, batch, slots, _ = self.ffn_token_data_shape
        record = [sessions, micro_batches, RECORD_HEAD_WORDS + batch * slots]
        _check_implied(self, "ffn_token_info_table_shape", record, "ffn_token_data_shape")
        flags = [micro_batches, batch, slots]
        _check_implied(self, "attn_token_info_table_shape", flags, "ffn_token_data_shape")

    def _check_tensors(self) -> None:
        op, device = self.op, check_device(self.op, "x", self.x)
        _, _, batch, slots, _ = self.ffn_token_data_shape
        check_tensor(op, "x", self.x, HALVES, (1, batch, "hidden size"), device)
        if (hidden := self.x.shape[2]) < 1:
            refuse(op, "the hidden size of x", hidden, "it must be at least 1")
        check_tensor(op, "session_id", self.session_id, INT32, (1,), device)
        check_tensor(op, "micro_batch_id", self.micro_batch_id, INT32, (1,), device)
        check_tensor(op, "layer_id", self.layer_id, INT32, (1,), device)
        check_tensor(op, "expert_ids", self.expert_ids, INT32, (1, batch, "top-k"), device)
        routed = self.expert_ids.shape[2]
        check_range(op, "the top-k of expert_ids", routed, 1, slots)
        if self.moe_expert_num < 1:
            refuse(op, "moe_expert_num", self.moe_expert_num, "it must be at least 1")
        # A row for each routed expert, and one for each slot beyond the top-k.
        rows, table = self.moe_expert_num + slots - routed, self.expert_rank_table
        check_tensor(op, "expert_rank_table", table, INT32, ("layers", rows, "width"), device)
        if table.shape[0] < 1 or table.shape[2] < 3:
            rule = "it needs a layer, and room for a count, a rank and a local id"
            refuse(op, "the shape of expert_rank_table", list(table.shape), rule)
        if self.scales is not None:
            if not self.quant_mode:
                refuse(op, "quant_mode", 0, f"scales are only for quant_mode={INT8_MODE}")
            layers = 1 if self.scales.shape[:1] == (1,) else table.shape[0]
            check_tensor(op, "scales", self.scales, FLOAT32, (layers, rows, hidden), device)
        if self.active_mask is not None:
            check_tensor(op, "active_mask", self.active_mask, (torch.bool,), (1, batch), device)

    def _check_npu_limits(self) -> None:
        (_, batch, hidden), routed = self.x.shape, self.expert_ids.shape[2]
        *_, slots, stride = self.ffn_token_data_shape
        values = {
            "hidden_size": hidden,
            "batch_size": batch,
            "top_k": routed,
            "experts": self.moe_expert_num,
            "shared experts": slots - routed,
            "the layer count of expert_rank_table": self.expert_rank_table.shape[0],
        }
        check_limits(self.op, values | _group_limits(self))
        if self.quant_mode and stride < hidden + NPU_INT8_SURPLUS:
            rule = f"the NPU writes {hidden + NPU_INT8_SURPLUS} bytes for each int8 row"
            refuse(self.op, "the row stride of ffn_token_data_shape", stride, rule)


class ResultSend(NamedTuple):
    x: Tensor
    session_ids: Tensor
    micro_batch_ids: Tensor
    token_ids: Tensor
    expert_offsets: Tensor
    actual_token_num: Tensor
    group: str
    world_size: int
    token_info_table_shape: Sequence[int]
    token_data_shape: Sequence[int]
    attn_rank_table: Tensor | None = None
    timeout_s: float | None = None

    @property
    def op(self) -> str:
        return "ffn_to_attention"

    @property
    def attention_window(self) -> AttentionWindow:
        micro_batches, batch, slots, stride = self.token_data_shape
        return AttentionWindow(
            micro_batches=micro_batches, slots=batch * slots, row_stride=2 * stride
        )

    def check(self) -> None:
        op, device = self.op, check_device(self.op, "x", self.x)
        check_timeout(op, self.x, self.timeout_s)
        meaning = ("micro-batches", "tokens", "slots", "row stride")
        check_sizes(op, "token_data_shape", self.token_data_shape, meaning)
        *flags, stride = self.token_data_shape
        _check_implied(self, "token_info_table_shape", flags, "token_data_shape")
        check_tensor(op, "x", self.x, HALVES, ("rows", "hidden size"), device)
        rows, hidden = self.x.shape
        if not 1 <= hidden <= stride:
            rule = f"it must be from 1 to the row stride of token_data_shape, {stride}"
            refuse(op, "the hidden size of x", hidden, rule)
        for name in ("session_ids", "micro_batch_ids", "token_ids", "expert_offsets"):
            check_tensor(op, name, getattr(self, name), INT32, (rows,), device)
        check_tensor(op, "actual_token_num", self.actual_token_num, (torch.int64,), (1,), device)
        if self.attn_rank_table is not None:
            check_tensor(op, "attn_rank_table", self.attn_rank_table, INT32, ("sessions",), device)
        if not (self.x.is_cpu or self.x.is_meta):
            values = {
                "hidden_size": hidden,
                "micro_batches": flags[0],
                "batch_size": flags[1],
                "the row stride of token_data_shape": stride,
            }
            check_limits(op, values | _group_limits(self))


def _check_implied(
    call: TokenSend | ResultSend, name: str, implied: list[int], source: str
) -> None:
    if (given := list(getattr(call, name))) != implied:
        refuse(call.op, name, given, f"{source} makes it {implied}")


def _group_limits(call: TokenSend | ResultSend) -> dict[str, int]:
    return {"ranks": call.world_size, "the length of the group's name": len(call.group)}
