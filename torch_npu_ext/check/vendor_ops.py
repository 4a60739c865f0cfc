"""Calls the vendor's attention ops with nothing of ours in between, beside the reference."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.check import reference
from torch_npu_ext.check.reference import Comparison
from torch_npu_ext.mods.tracer import Mod
from torch_npu_ext.npu.chips import TrainingOps, training_ops
from torch_npu_ext.npu.targets.interface import STATISTIC_COLUMNS
from torch_npu_ext.npu.vendor_attention import LSE_COLUMNS


@dataclass(frozen=True)
class Probe:
    """One launch. Its sizes are ones that no tile divides."""

    dtype: torch.dtype = torch.float16
    batch: int = 2
    heads: int = 4
    kv_heads: int = 4
    queries: int = 75
    keys: int = 139
    depth: int = 32
    value_depth: int = 32
    scale: float = 0.3
    # What the oracle sees. The op gets it as a mask, unless `options` has a sparse_mode.
    visible: Mod | None = None
    mask_planes: tuple[int, int] = (1, 1)
    bias: Callable[["Probe"], Tensor] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    to_device: Callable[[Tensor], Tensor] = lambda tensor: tensor.to("npu")

    @property
    def extents(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.queries, self.keys


def attention_ops() -> TrainingOps:
    return training_ops(torch.device("npu", torch.get_device_module("npu").current_device()))


class _Launch:
    """Rows that see nothing are left out of each comparison, since the routes overwrite them."""

    def __init__(self, probe: Probe, zeros_in_value: int = 0) -> None:
        self.probe = probe
        rows, keys = probe.extents[:3], (probe.batch, probe.kv_heads, probe.keys)
        depths = (probe.depth, probe.depth, probe.value_depth, probe.value_depth)
        shapes = [(*s, depth) for s, depth in zip((rows, keys, keys, rows), depths, strict=True)]
        *operands, self.grad_out = reference.random_tensors(probe.dtype, *shapes)
        operands[2][..., :zeros_in_value] = 0
        self.operands = list(map(probe.to_device, operands))
        self.leaves = reference.exact_leaves(operands)
        self.bias = probe.bias(probe) if probe.bias else None
        self.expected = reference.attend(self.leaves, probe.scale, self._biased, probe.visible)
        self.is_empty = self.expected.row_max.isneginf()[..., None]

    def _biased(self, scores: Tensor, *_: Tensor) -> Tensor:
        return scores if self.bias is None else scores + self.probe.scale * self.bias.double()

    def mask(self) -> Tensor | None:
        probe = self.probe
        if mode := probe.options.get("sparse_mode"):
            hidden = torch.ones(3072 if mode == 6 else 2048, 2048, dtype=torch.bool).triu(1)
            hidden[2048:, 1024:] = True
            return hidden.to("npu")
        if probe.visible is None:
            return None
        visible: Tensor = probe.visible(
            *reference.indices((*probe.mask_planes, *probe.extents[2:]))
        )
        return (~visible).to("npu")

    def _settings(self) -> dict[str, Any]:
        bias = None if self.bias is None else self.bias.to("npu")
        return {"pse": bias, "atten_mask": self.mask(), **self.probe.options}

    def forward(self) -> list[Tensor]:
        """The output, softmax_max and softmax_sum."""
        results = attention_ops().forward(
            *self.operands, self.probe.heads, "BNSD", scale=self.probe.scale, **self._settings()
        )
        return [result.cpu() for result in results[:3]]

    def backward(self, out: Tensor, row_max: Tensor, row_sum: Tensor) -> Sequence[Tensor]:
        results = attention_ops().backward(
            *self.operands,
            self.probe.to_device(self.grad_out.masked_fill(self.is_empty, 0)),
            *(self.probe.heads, "BNSD"),
            softmax_max=row_max.masked_fill(self.is_empty, 0).to("npu"),
            softmax_sum=row_sum.masked_fill(self.is_empty, 1).to("npu"),
            attention_in=self.probe.to_device(out.masked_fill(self.is_empty, 0)),
            scale_value=self.probe.scale,
            **self._settings(),
        )
        return [result.cpu() for result in results[:3]]

    def rows(self, name: str, actual: Tensor, expected: Tensor) -> Comparison:
        actual, expected = (t.masked_fill(self.is_empty, 0) for t in (actual, expected))
        return Comparison(name, actual, expected, self.probe.dtype)

    def gradients(self, actual: Sequence[Tensor], out: Tensor | None = None) -> list[Comparison]:
        out = self.expected.out if out is None else out
        expected = torch.autograd.grad(out, self.leaves, self.grad_out.double())
        named = zip(("dq", "dk", "dv"), actual, expected, strict=True)
        return [Comparison(*row, self.probe.dtype) for row in named]


def _columns(statistic: Tensor) -> Tensor:
    return statistic.detach().float()[..., None].repeat(1, 1, 1, STATISTIC_COLUMNS)


def forward(probe: Probe) -> list[Comparison]:
    launch = _Launch(probe)
    return [launch.rows("out", launch.forward()[0], launch.expected.out)]


def both_ways(probe: Probe) -> list[Comparison]:
    launch = _Launch(probe)
    results = launch.forward()
    out = launch.rows("out", results[0], launch.expected.out)
    return [out, *launch.gradients(launch.backward(*results))]


def statistics(probe: Probe) -> list[Comparison]:
    launch = _Launch(probe)
    _, row_max, row_sum = launch.forward()
    return [
        launch.rows("softmax_max", row_max, _columns(launch.expected.row_max)),
        launch.rows("softmax_sum", row_sum, _columns(launch.expected.row_sum)),
    ]


def backward_from_lse(probe: Probe) -> list[Comparison]:
    """The inference op gives no maximum, so lse stands in for it, with a sum of 1."""
    launch = _Launch(probe)
    out, lse = launch.expected.out.detach().to(probe.dtype), _columns(launch.expected.lse)
    return launch.gradients(launch.backward(out, lse, torch.ones_like(lse)))


def gradient_of_lse(probe: Probe) -> list[Comparison]:
    """A column with 0 in the values and -1 in attention_in turns its dy into a gradient of lse."""
    launch = _Launch(probe, zeros_in_value=LSE_COLUMNS)
    out, row_max, row_sum = launch.forward()
    out[..., :LSE_COLUMNS] = -1
    is_lse = torch.arange(probe.value_depth) < LSE_COLUMNS
    meant = launch.expected.lse[..., None].where(is_lse, launch.expected.out)
    # The routes drop dv for those columns.
    return launch.gradients(launch.backward(out, row_max, row_sum), meant)[:2]


def inference(probe: Probe) -> list[Comparison]:
    launch = _Launch(probe)
    out, lse = torch.ops.npu.npu_fused_infer_attention_score(
        *launch.operands,
        atten_mask=launch.mask(),
        num_heads=probe.heads,
        num_key_value_heads=probe.kv_heads,
        scale=probe.scale,
        input_layout="BNSD",
        softmax_lse_flag=True,
    )
    return [
        launch.rows("out", out.cpu(), launch.expected.out),
        launch.rows("lse", lse.cpu(), launch.expected.lse[..., None]),
    ]


def infinities() -> list[Comparison]:
    """A chip in saturation mode would give the lowest finite number."""
    sums = torch.tensor([0.0, 1.0]).to("npu")
    filled = sums.masked_fill(sums == 0, -math.inf)
    expected = torch.tensor([-math.inf, 1.0], dtype=torch.float64)
    return [Comparison("-inf + log(0)", filled + sums.log(), expected, torch.float32)]


def stream_ids() -> list[Comparison]:
    npu = torch.get_device_module("npu")
    side = npu.Stream()
    with npu.stream(side):
        inside = npu.current_stream().stream_id
    holds = torch.tensor([inside == side.stream_id, inside != npu.current_stream().stream_id])
    return [Comparison("stream_id", holds, torch.ones(2, dtype=torch.float64), torch.float32)]


def int32_arithmetic() -> list[Comparison]:
    """Each result is compared exactly, since a detour through float32 would lose only low bits."""
    large, small = torch.tensor([2**30 + 1, -(2**29) - 3, 46337]), torch.tensor([7, 5, 2])
    operands: dict[Callable[..., Tensor], tuple[Tensor, Tensor]] = {
        torch.fmod: (large, small),
        torch.pow: (torch.tensor([19, -71, 46337]), small),
        torch.bitwise_left_shift: (large >> 7, small),
        torch.bitwise_right_shift: (large, small),
    }
    comparisons = []
    for function, pair in operands.items():
        actual = function(*(operand.int().to("npu") for operand in pair)).cpu()
        is_equal, always = actual == function(*pair), torch.ones(3, dtype=torch.float64)
        comparisons.append(Comparison(function.__name__, is_equal, always, torch.float32))
    return comparisons
