"""The arguments of batching and combine, with the checks that need no byte of a context."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.meta.afd.exchange import (
    FLOAT32,
    INT32,
    check_choice,
    check_range,
    check_sizes,
    check_tensor,
)
from torch_npu_ext.meta.afd.schedule_context import LOWEST_EMPTY_ID
from torch_npu_ext.meta.afd.schedulers import check_arguments, refuse

TOKEN_DTYPES = (torch.float16, torch.bfloat16, torch.int8)  # token_dtype is an index into this.
INT8_TOKENS = 2
SCALE_BYTES = 4  # Each int8 row is followed by its float32 scale.
Output = tuple[tuple[int, ...], torch.dtype]  # Its shape has one or two dimensions.


class Batching(NamedTuple):
    schedule_context: Tensor
    expert_num: int
    max_out_shape: Sequence[int]
    token_dtype: int = 0
    need_schedule: int = 0
    layer_num: int = 0
    timeout_s: float | None = None

    @property
    def op(self) -> str:
        return "ffn_worker_batching"

    def check(self) -> None:
        op = self.op
        check_arguments(op, self.schedule_context, timeout_s=self.timeout_s)
        check_range(op, "expert_num", self.expert_num, 1, LOWEST_EMPTY_ID)
        meaning = ("sessions", "tokens", "slots", "hidden size")
        check_sizes(op, "max_out_shape", self.max_out_shape, meaning)
        check_choice(op, "token_dtype", self.token_dtype, (0, 1, INT8_TOKENS))
        check_choice(op, "need_schedule", self.need_schedule, (0, 1))
        check_range(op, "layer_num", self.layer_num, 0, self.expert_num)

    def outputs(self) -> list[Output]:
        sessions, tokens, slots, hidden = self.max_out_shape
        rows = sessions * tokens * slots
        return [
            ((rows, hidden), TOKEN_DTYPES[self.token_dtype]),
            ((self.expert_num, 2), torch.int64),
            *[((rows,), torch.int32)] * 4,
            ((rows,), torch.float32),
            ((1,), torch.int64),
        ]

    def empty_outputs(self) -> tuple[Tensor, ...]:
        return _empty(self.schedule_context, self.outputs())


class Combine(NamedTuple):
    schedule_context: Tensor
    expert_scales: Tensor
    layer_id: Tensor
    hidden_size: int
    token_dtype: int = 0
    need_schedule: int = 0
    timeout_s: float | None = None

    @property
    def op(self) -> str:
        return "attention_worker_combine"

    def check(self) -> None:
        op, device = self.op, self.schedule_context.device
        check_arguments(op, self.schedule_context, timeout_s=self.timeout_s)
        check_tensor(op, "expert_scales", self.expert_scales, FLOAT32, ("tokens", "top-k"), device)
        if self.expert_scales.numel() == 0:
            shape = list(self.expert_scales.shape)
            refuse(op, "the shape of expert_scales", shape, "it must not be empty")
        check_tensor(op, "layer_id", self.layer_id, INT32, (1,), device)
        if self.hidden_size < 1:
            refuse(op, "hidden_size", self.hidden_size, "it must be at least 1")
        check_choice(op, "token_dtype", self.token_dtype, (0, 1))
        check_choice(op, "need_schedule", self.need_schedule, (0, 1))

    def outputs(self) -> list[Output]:
        shape = (self.expert_scales.shape[0], self.hidden_size)
        return [(shape, TOKEN_DTYPES[self.token_dtype]), ((1,), torch.int32)]

    def empty_outputs(self) -> tuple[Tensor, ...]:
        return _empty(self.layer_id, self.outputs())


def _empty(like: Tensor, outputs: list[Output]) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(shape, dtype=dtype) for shape, dtype in outputs)
