"""Runs the Ascend routes on tensors, through ATen and torch_npu's ops."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.mods.torch_renderer import FUNCTIONS, readable
from torch_npu_ext.npu import vendor_dropout
from torch_npu_ext.npu.chips import TrainingOps, training_ops
from torch_npu_ext.npu.targets.interface import SLOPES, Launch, PagedLaunch, build_compressed_mask

_compressed_masks: dict[tuple[torch.device, Any, bool], Tensor] = {}


def is_capturing() -> bool:
    """Whether an aclgraph is recording the current stream."""
    return bool(torch.get_device_module("npu").is_current_stream_capturing())


def stream_of(device: torch.device) -> int:
    """Kept tensors are kept for each stream, so that no launch can overtake those that build them.

    Reading the stream's handle, or hashing the stream, would wait for torch_npu's queue to empty.
    """
    return int(torch.get_device_module("npu").current_stream(device).stream_id)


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
        key = (self._device, stream_of(self._device), with_prefix)
        if key in _compressed_masks:
            return _compressed_masks[key]
        if not is_capturing():
            return _compressed_masks.setdefault(key, build_compressed_mask(self, with_prefix))
        # A capture begins by waiting for the device, so any stream's mask is ready. One that is
        # made during the capture is only filled by a replay, and so cannot be kept.
        for (device, _, has_prefix), ready in _compressed_masks.items():
            if (device, has_prefix) == (self._device, with_prefix):
                return ready
        mask: Tensor = build_compressed_mask(self, with_prefix)
        return mask

    def _ops(self, launch: Launch) -> TrainingOps:
        ops, masking = torch.ops.npu, launch.masking
        if masking.slopes is not None:
            return TrainingOps(ops.npu_fusion_attention_v2, ops.npu_fusion_attention_grad_v2)
        # Every chip has these. They take lengths as lists, and dropout's seed as an int.
        if masking.layout is not None or launch.dropout:
            return TrainingOps(ops.npu_fusion_attention, ops.npu_fusion_attention_grad)
        return training_ops(self._device)

    def attention(self, launch: Launch) -> tuple[Tensor, Tensor, Tensor]:
        run = functools.partial(
            self._ops(launch).forward, *_operands(launch), scale=launch.scale, **_settings(launch)
        )
        out, row_max, row_sum, *_ = (
            vendor_dropout.run_seeded(run, launch.dropout, self._device)
            if launch.dropout
            else run()
        )
        if (layout := launch.masking.layout) is None:
            return out, row_max, row_sum
        return layout.queries_out(out), layout.statistic_out(row_max), layout.statistic_out(row_sum)

    def attention_backward(
        self, launch: Launch, grad_out: Tensor, out: Tensor, row_max: Tensor, row_sum: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if (layout := launch.masking.layout) is not None:
            grad_out, out = map(layout.queries_in, (grad_out, out))
            row_max, row_sum = map(layout.statistic_in, (row_max, row_sum))
        operands, settings = _operands(launch), _settings(launch)
        if launch.dropout:
            settings |= vendor_dropout.of_backward(launch.dropout, *operands[:2], settings)
        query, key, value, *_ = self._ops(launch).backward(
            *operands,
            dy=grad_out,
            softmax_max=row_max.contiguous(),
            softmax_sum=row_sum.contiguous(),
            attention_in=out,
            scale_value=launch.scale,
            **settings,
        )
        if layout is None:
            return query, key, value
        key, value = map(layout.key_gradients_out, (key, value))
        return layout.queries_out(query), key, value

    def decode(self, launch: Launch) -> tuple[Tensor, Tensor]:
        hidden = launch.masking.hidden
        out, lse = torch.ops.npu.npu_fused_infer_attention_score(
            *(operand.contiguous() for operand in launch.qkv),
            atten_mask=None if hidden is None else hidden.contiguous(),
            num_heads=launch.query.shape[1],
            num_key_value_heads=launch.key.shape[1],
            scale=launch.scale,
            input_layout="BNSD",
            inner_precise=launch.inner_precise_of_inference,
            softmax_lse_flag=True,
        )
        return out, lse

    def paged(self, launch: PagedLaunch) -> tuple[Tensor, Tensor]:
        hidden, (query, key, value) = launch.masking.hidden, launch.operands()
        out, lse = torch.ops.npu.npu_fused_infer_attention_score(
            *(query.contiguous(), key, value),
            atten_mask=None if hidden is None else hidden.contiguous(),
            actual_seq_lengths=launch.query_ends,
            actual_seq_lengths_kv=launch.key_lengths,
            block_table=launch.table.contiguous(),
            **launch.settings(),
        )
        return out.view(launch.query.shape), lse.view(launch.query.shape[:2])


def _operands(launch: Launch) -> tuple[Tensor, Tensor, Tensor]:
    if (layout := launch.masking.layout) is None:
        return launch.qkv
    return layout.queries_in(launch.query), layout.keys_in(launch.key), layout.keys_in(launch.value)


def _settings(launch: Launch) -> dict[str, Any]:
    masking = launch.masking
    hidden, bias, prefixes = masking.hidden, masking.bias, masking.prefixes
    if prefixes is not None and len(prefixes) == 1:
        prefixes = list(prefixes) * launch.query.shape[0]
    tokens = "tockens" if masking.slopes is None else "tokens"  # Only `_v2` spells it right.
    return {
        "head_num": launch.query.shape[1],
        "input_layout": "BNSD",
        "pse": None if bias is None else bias.contiguous(),
        "atten_mask": None if hidden is None else hidden.contiguous(),
        "sparse_mode": masking.sparse_mode,
        f"pre_{tokens}": masking.pre_tokens,
        f"next_{tokens}": masking.next_tokens,
        "prefix": prefixes,
        "keep_prob": launch.keep_prob,
        "inner_precise": launch.inner_precise,
        **({} if masking.slopes is None else {"pse": masking.slopes, "pse_type": SLOPES}),
        **({} if masking.layout is None else masking.layout.settings()),
    }
