"""Dense float64 attention on the CPU, and the distance of a result from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.bench.attention import TOLERANCES
from torch_npu_ext.mods.tracer import Mod


class Expected(NamedTuple):
    """A row that sees nothing has output 0, lse and maximum -inf, and sum 0."""

    out: Tensor
    lse: Tensor
    row_max: Tensor
    row_sum: Tensor


class Comparison(NamedTuple):
    name: str
    actual: Tensor
    expected: Tensor
    dtype: torch.dtype  # of the inputs, which sets the tolerance

    def tolerance(self) -> float:
        return TOLERANCES[str(self.dtype).removeprefix("torch.")]

    def error(self) -> float:
        """Relative to the largest finite value. It is infinite for a NaN or another shape."""
        actual, expected = self.actual.detach().cpu().double(), self.expected.detach()
        if actual.shape != expected.shape:
            return math.inf
        distance = (actual - expected).abs().masked_fill(actual == expected, 0)
        size = expected.nan_to_num(posinf=0, neginf=0).abs().max().clamp(min=1e-3)
        return float((distance.max() / size).nan_to_num(math.inf, math.inf))


def random_tensors(dtype: torch.dtype, *shapes: Sequence[int]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def exact_leaves(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def indices(extents: Sequence[int]) -> tuple[Tensor, ...]:
    """Batch, head, query and key, each as a tensor of that shape."""
    return torch.meshgrid(*map(torch.arange, extents), indexing="ij")


def attend(
    operands: Sequence[Tensor], scale: float, score_mod: Mod | None, mask_mod: Mod | None
) -> Expected:
    """The mods get whole tensors of scores and indices."""
    query = operands[0]
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in operands[1:])
    scores = query @ key.mT * scale
    if score_mod:
        scores = score_mod(scores, *indices(scores.shape))
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*indices(scores.shape)), -math.inf)
    row_max = scores.detach().amax(-1)
    is_empty = row_max.isneginf()
    weights = (scores - row_max.masked_fill(is_empty, 0)[..., None]).exp()
    row_sum = weights.sum(-1)
    divisor = row_sum.masked_fill(is_empty, 1)
    return Expected(weights @ value / divisor[..., None], row_max + divisor.log(), row_max, row_sum)
