"""Calls the vendor's attention with packed sequences or slopes, beside the reference."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.check import reference
from torch_npu_ext.check.reference import Comparison, Expected
from torch_npu_ext.npu.targets.interface import (
    BAND,
    BOTTOM_RIGHT,
    SLOPES,
    STATISTIC_COLUMNS,
    TOP_LEFT,
    WHOLE_MASK,
)

_DTYPE, _HEADS, _KEY_HEADS, _DEPTH, _SCALE = torch.float16, 4, 2, 32, 0.3
_BEFORE, _AFTER = 9, 4


class Sequences(NamedTuple):
    """One launch. Unless `is_packed`, the sequences have one length and form a BNSD batch."""

    query_lengths: tuple[int, ...] = (75, 1, 139)
    key_lengths: tuple[int, ...] = (75, 1, 139)
    sparse_mode: int = WHOLE_MASK
    slopes: tuple[Any, ...] | None = None  # For each head, or for each sequence and head.
    is_packed: bool = True

    def visible(self, number: int, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        distance = kv_idx - q_idx
        if self.sparse_mode == WHOLE_MASK:
            return (distance % 3 != 1) | self.is_packed
        if self.sparse_mode != TOP_LEFT:
            distance = distance - self.key_lengths[number] + self.query_lengths[number]
        if self.sparse_mode == BAND:
            return (distance >= -_BEFORE) & (distance <= _AFTER)
        return distance <= 0

    def expected(self, number: int, operands: Sequence[Tensor]) -> Expected:
        slopes = torch.tensor(self.slopes or 0.0).expand(len(self.query_lengths), _HEADS)[number]
        return reference.attend(
            [tokens.transpose(0, 1)[None] for tokens in operands],
            _SCALE,
            lambda scores, b, h, i, j: scores - slopes[h] * (i - j).abs(),
            lambda b, h, i, j: self.visible(number, i, j),
        )

    def on_device(self, tokens: Tensor) -> Tensor:
        if not self.is_packed:
            tokens = tokens.unflatten(0, (len(self.query_lengths), -1)).transpose(1, 2)
        return tokens.contiguous().to("npu")

    def as_tokens(self, result: Tensor) -> Tensor:
        return result.cpu() if self.is_packed else result.cpu().transpose(1, 2).flatten(0, 1)

    def settings(self) -> dict[str, Any]:
        found: dict[str, Any] = {"head_num": _HEADS, "sparse_mode": self.sparse_mode}
        found["input_layout"] = "TND" if self.is_packed else "BNSD"
        if self.is_packed:
            found["actual_seq_qlen"] = list(itertools.accumulate(self.query_lengths))
            found["actual_seq_kvlen"] = list(itertools.accumulate(self.key_lengths))
        if self.sparse_mode != WHOLE_MASK:
            found["atten_mask"] = torch.ones(2048, 2048, dtype=torch.bool).triu(1).to("npu")
        elif not self.is_packed:
            positions = torch.arange(self.query_lengths[0])
            found["atten_mask"] = (~self.visible(0, positions[:, None], positions)).to("npu")
        tokens = "tokens" if self.slopes else "tockens"
        if self.sparse_mode == BAND:
            found |= {f"pre_{tokens}": _BEFORE, f"next_{tokens}": _AFTER}
        elif self.sparse_mode == BOTTOM_RIGHT:
            found[f"next_{tokens}"] = 0
        if self.slopes:
            found |= {"pse": torch.tensor(self.slopes).to("npu"), "pse_type": SLOPES}
        return found


def both_ways(probe: Sequences) -> list[Comparison]:
    """Also compares lse, read in the order in which the routes expect the statistics."""
    rows = (sum(probe.query_lengths), _HEADS, _DEPTH)
    keys = (sum(probe.key_lengths), _KEY_HEADS, _DEPTH)
    *operands, grad_out = reference.random_tensors(_DTYPE, rows, keys, keys, rows)
    leaves = reference.exact_leaves(operands)
    lengths = (probe.query_lengths, probe.key_lengths, probe.key_lengths)
    sequences = zip(*map(torch.split, leaves, map(list, lengths)), strict=True)
    parts = [probe.expected(n, each) for n, each in enumerate(sequences) if len(each[0])]
    right_out = torch.cat([part.out[0].transpose(0, 1) for part in parts])
    right_lse = torch.cat([part.lse.flatten() for part in parts])
    right = torch.autograd.grad(right_out, leaves, grad_out.double())

    suffix, settings = "_v2" if probe.slopes else "", probe.settings()
    operands = list(map(probe.on_device, operands))
    forward = getattr(torch.ops.npu, f"npu_fusion_attention{suffix}")
    out, row_max, row_sum, *_ = forward(*operands, scale=_SCALE, **settings)
    gradients = getattr(torch.ops.npu, f"npu_fusion_attention_grad{suffix}")(
        *operands,
        probe.on_device(grad_out),
        softmax_max=row_max,
        softmax_sum=row_sum,
        attention_in=out,
        scale_value=_SCALE,
        **settings,
    )
    dq, dk, dv = map(probe.as_tokens, gradients[:3])
    # The routes overwrite the gradients of keys that have no queries.
    has_queries = torch.tensor(probe.query_lengths) > 0
    is_seen = has_queries.repeat_interleave(torch.tensor(probe.key_lengths))
    lse = (row_max.cpu() + row_sum.cpu().log()).reshape(-1, STATISTIC_COLUMNS)[:, 0]
    return [
        Comparison("out", probe.as_tokens(out), right_out, _DTYPE),
        Comparison("lse", lse, right_lse, _DTYPE),
        Comparison("dq", dq, right[0], _DTYPE),
        Comparison("dk", dk[is_seen], right[1][is_seen], _DTYPE),
        Comparison("dv", dv[is_seen], right[2][is_seen], _DTYPE),
    ]
