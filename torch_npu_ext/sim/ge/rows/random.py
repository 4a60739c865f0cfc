"""Stateless random ops and dropout.

As on the device, the numbers depend on the seed and offset alone. They are not the device's.
"""

import math

import torch
from torch import Tensor

from torch_npu_ext.sim.ge.dtypes import torch_dtype
from torch_npu_ext.sim.ge.rows.operands import (
    integer,
    integers,
    require,
    require_simulated,
    scalar,
    widened,
)
from torch_npu_ext.sim.ge.table import row
from torch_npu_ext.sim.randomness import draw_mask, mask_bytes, seed_from, unpack_mask

_PHILOX = 1


def _seed(*state: Tensor | None) -> int:
    return seed_from(*(part.flatten().tolist() for part in state if part is not None))


def _generator(*state: Tensor | None) -> torch.Generator:
    return torch.Generator().manual_seed(_seed(*state))


@row("StatelessRandomUniformV2")
def uniform(shape: Tensor, key: Tensor, counter: Tensor, alg: Tensor, *, dtype: int) -> Tensor:
    require_simulated("alg", integer(alg), _PHILOX)
    return torch.rand(integers(shape), generator=_generator(key, counter), dtype=torch_dtype(dtype))


@row("StatelessRandomNormalV2")
def normal(shape: Tensor, key: Tensor, counter: Tensor, alg: Tensor, *, dtype: int) -> Tensor:
    require_simulated("alg", integer(alg), _PHILOX)
    generator = _generator(key, counter)
    return torch.randn(integers(shape), generator=generator, dtype=torch_dtype(dtype))


@row("StatelessBernoulli")
def bernoulli(shape: Tensor, prob: Tensor, seed: Tensor, offset: Tensor, *, dtype: int) -> Tensor:
    draws = torch.rand(integers(shape), generator=_generator(seed, offset), dtype=torch.float32)
    return (draws < prob.expand_as(draws)).to(torch_dtype(dtype))


@row("StatelessRandperm")
def permutation(n: Tensor, seed: Tensor, offset: Tensor, *, layout: int, dtype: int) -> Tensor:
    require_simulated("layout", layout, 0, 1)  # torchair says 1 for an ordinary dense tensor
    return torch.randperm(integer(n), generator=_generator(seed, offset), dtype=torch_dtype(dtype))


@row("StatelessDropOutGenMask")
def dropout_mask(
    shape: Tensor, prob: Tensor, seed: Tensor, seed1: Tensor, offset: Tensor | None
) -> Tensor:
    """One bit for each element, set with probability `prob` to keep it."""
    bits, keep_prob = math.prod(integers(shape)), float(scalar(prob))
    require(0 <= keep_prob <= 1, f"prob must be from 0 to 1, not {keep_prob}.")
    words = scalar(seed), scalar(seed1)
    if offset is not None:  # The vendor's own callers all give the two halves of 128 bits.
        require(offset.shape == (2,), f"offset must have the shape [2], not {list(offset.shape)}.")
    return draw_mask(bits, keep_prob, _seed(*words, offset, torch.tensor(bits)))


@row("DropOutDoMask")
def apply_dropout_mask(x: Tensor, mask: Tensor, keep_prob: Tensor) -> Tensor:
    size = mask_bytes(x.numel())
    require(mask.numel() == size, f"mask must have {size} bytes, not {mask.numel()}.")
    kept = unpack_mask(mask, x.numel()).view(x.shape)
    return torch.where(kept, widened(x) / scalar(keep_prob), 0).to(x.dtype)
