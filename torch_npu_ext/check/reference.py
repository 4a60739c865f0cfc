"""Dense float64 attention on the CPU, and the distance of a result from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.mods.tracer import Mod

# The largest error that is allowed, relative to the largest value of the reference.
TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2, "float16": 4e-3}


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
    dtype: torch.dtype  # That of the inputs, which sets the tolerance.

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


def mod_indices(batches: int, heads: int, positions: Tensor, keys: int) -> tuple[Tensor, ...]:
    """The same indices for the queries at `positions`, as small tensors that broadcast."""
    batch, head = torch.arange(batches).view(-1, 1, 1, 1), torch.arange(heads).view(1, -1, 1, 1)
    return batch, head, positions.view(-1, 1), torch.arange(keys)


def _grouped_product(per_head: Tensor, per_key_head: Tensor) -> Tensor:
    """Folds the heads that share a key head into its rows, so that long keys are not repeated."""
    rows = per_head.reshape(*per_key_head.shape[:2], -1, per_head.shape[3])
    return (rows @ per_key_head).view(*per_head.shape[:3], -1)


def attend(
    operands: Sequence[Tensor],
    scale: float,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    positions: Tensor | None = None,
) -> Expected:
    """The mods get whole tensors of scores and indices. `positions` picks some of the queries."""
    query, key, value = operands
    positions = torch.arange(query.shape[2]) if positions is None else positions
    pair = mod_indices(query.shape[0], query.shape[1], positions, key.shape[2])
    scores = _grouped_product(query[:, :, positions], key.mT) * scale
    if score_mod:
        scores = score_mod(scores, *pair)
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*pair), -math.inf)
    row_max = scores.detach().amax(-1)
    is_empty = row_max.isneginf()
    weights = (scores - row_max.masked_fill(is_empty, 0)[..., None]).exp()
    row_sum = weights.sum(-1)
    divisor = row_sum.masked_fill(is_empty, 1)
    out = _grouped_product(weights, value) / divisor[..., None]
    return Expected(out=out, lse=row_max + divisor.log(), row_max=row_max, row_sum=row_sum)
