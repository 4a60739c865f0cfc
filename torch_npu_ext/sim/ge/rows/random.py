"""Stateless random ops and dropout.

As on the device, the numbers depend on the seed and offset alone. They are not the device's.
"""

import hashlib
import math

import numpy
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

_PHILOX = 1
_MASK_BLOCK_BITS = 128


def _generator(*state: Tensor | None) -> torch.Generator:
    words = [part.flatten().tolist() for part in state if part is not None]
    digest = hashlib.blake2b(repr(words).encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))


def _mask_bits(elements: int) -> int:
    return math.ceil(elements / _MASK_BLOCK_BITS) * _MASK_BLOCK_BITS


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
    bits = _mask_bits(math.prod(integers(shape)))
    draws = torch.rand(bits, generator=_generator(seed, seed1, offset), dtype=torch.float32)
    return torch.from_numpy(numpy.packbits((draws < scalar(prob)).numpy(), bitorder="little"))


@row("DropOutDoMask")
def apply_dropout_mask(x: Tensor, mask: Tensor, keep_prob: Tensor) -> Tensor:
    size = _mask_bits(x.numel()) // 8
    require(mask.numel() == size, f"mask must have {size} bytes, not {mask.numel()}.")
    bits = numpy.unpackbits(mask.flatten().numpy(), count=x.numel(), bitorder="little")
    kept = torch.from_numpy(bits).bool().view(x.shape)
    return torch.where(kept, widened(x) / scalar(keep_prob), 0).to(x.dtype)
