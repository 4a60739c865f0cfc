"""Runs the Ascend routes on tensors, through ATen and torch_npu's ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.mods.torch_renderer import FUNCTIONS, readable
from torch_npu_ext.npu.chips import training_ops
from torch_npu_ext.npu.targets.interface import Launch, build_compressed_mask

_compressed_masks: dict[tuple[torch.device, Any, bool], Tensor] = {}


def is_capturing() -> bool:
    """Whether an aclgraph is recording the current stream."""
    return bool(torch.get_device_module("npu").is_current_stream_capturing())


class EagerTarget:
    """It copies nothing from the host to the device, which an aclgraph could not capture."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def scalar(self, number: Any, dtype: torch.dtype) -> Tensor:
        # torch.full refuses a number that the dtype would round to inf, or wrap.
        exact = torch.float64 if isinstance(number, float) else torch.int64
        return self.full(
            (), torch.tensor(number, dtype=exact, device="cpu").to(dtype).item(), dtype
        )

    def full(self, shape: Sequence[int], number: float, dtype: torch.dtype) -> Tensor:
        return torch.full(shape, number, dtype=dtype, device=self._device)

    def arange(self, start: int, length: int) -> Tensor:
        return torch.arange(start, start + length, device=self._device)

    def cat(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)

    def apply(self, operation: str, *args: Tensor) -> Tensor:
        return FUNCTIONS[operation](*args)

    def cast(self, array: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype is torch.float64 and array.dtype is not dtype:
            # On the NPU, `to(float64)` gives float32.
            return array.new_empty(array.shape, dtype=dtype).copy_(array)
        return array.to(dtype)

    def lookup(self, table: Tensor, indices: Sequence[Tensor]) -> Tensor:
        if not indices:
            return self.scalar(table.item(), table.dtype) if table.is_cpu else table
        # Python's indexing would read a 0-dim index on the host.
        found: Tensor = torch.ops.aten.index.Tensor(readable(table), indices)
        return found

    def segment_sum(self, values: Tensor, segments: Tensor, count: int) -> Tensor:
        return values.new_zeros(count).index_add_(0, segments, values)

    def add_to_rows(self, total: Tensor, start: int, part: Tensor) -> Tensor:
        total.narrow(2, start, part.shape[2]).add_(part)
        return total

    def compressed_mask(self, with_prefix: bool) -> Tensor:
        # One for each stream, so that no launch can overtake those that build it. Reading the
        # stream's handle, or hashing the stream, would wait for torch_npu's queue to empty.
        stream = torch.get_device_module("npu").current_stream(self._device).stream_id
        key = (self._device, stream, with_prefix)
        if key in _compressed_masks:
            return _compressed_masks[key]
        mask: Tensor = build_compressed_mask(self, with_prefix)
        # A mask made during a capture is only filled when that graph is replayed.
        if not is_capturing():
            _compressed_masks[key] = mask
        return mask

    def attention(self, launch: Launch) -> tuple[Tensor, Tensor, Tensor]:
        results = training_ops(self._device).forward(
            *launch.qkv, scale=launch.scale, **_settings(launch)
        )
        return results[0], results[1], results[2]

    def attention_backward(
        self, launch: Launch, grad_out: Tensor, out: Tensor, row_max: Tensor, row_sum: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        results = training_ops(self._device).backward(
            *launch.qkv,
            dy=grad_out,
            softmax_max=row_max.contiguous(),
            softmax_sum=row_sum.contiguous(),
            attention_in=out,
            scale_value=launch.scale,
            **_settings(launch),
        )
        return results[0], results[1], results[2]

    def decode(self, launch: Launch) -> tuple[Tensor, Tensor]:
        hidden = launch.masking.hidden
        out, lse = torch.ops.npu.npu_fused_infer_attention_score(
            *(operand.contiguous() for operand in launch.qkv),
            atten_mask=None if hidden is None else hidden.contiguous(),
            num_heads=launch.query.shape[1],
            num_key_value_heads=launch.key.shape[1],
            scale=launch.scale,
            input_layout="BNSD",
            softmax_lse_flag=True,
        )
        return out, lse


def _settings(launch: Launch) -> dict[str, Any]:
    masking = launch.masking
    hidden, bias, prefixes = masking.hidden, masking.bias, masking.prefixes
    if prefixes is not None and len(prefixes) == 1:
        prefixes = list(prefixes) * launch.query.shape[0]
    return {
        "head_num": launch.query.shape[1],
        "input_layout": "BNSD",
        "pse": None if bias is None else bias.contiguous(),
        "atten_mask": None if hidden is None else hidden.contiguous(),
        "sparse_mode": masking.sparse_mode,
        "pre_tockens": masking.pre_tokens,
        "next_tockens": masking.next_tokens,
        "prefix": prefixes,
        "inner_precise": launch.inner_precise,
    }
