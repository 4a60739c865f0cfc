"""The state of the device's generators, and the masks of bits that dropout draws from it."""

import hashlib

import numpy
import torch
from torch import Tensor

from torch_npu_ext.sim import aclgraph

_MASK_BLOCK_BITS = 128
_DRAWS_PER_CHUNK = 1 << 22


def take_state(step: int, generator: torch.Generator | None = None) -> tuple[int, int]:
    """The seed, as int64, and the offset of an `npu` generator, which then moves on by `step`."""
    npu = torch.get_device_module("npu")
    npu.init()
    source = generator or npu.default_generators[npu.current_device()]
    if source.device.type != "npu":
        raise RuntimeError(
            f"Expected a 'npu' device type for generator but found '{source.device.type}'"
        )
    if aclgraph.recording():  # A captured op draws at each replay.
        return 0, 0
    offset = source.get_offset()
    source.set_offset(offset + step)
    return (source.initial_seed() + 2**63) % 2**64 - 2**63, offset


def seed_from(*words: object) -> int:
    """Unrelated seeds for different words, however close they are."""
    return int.from_bytes(hashlib.blake2b(repr(words).encode(), digest_size=8).digest(), "little")


def mask_bytes(bits: int) -> int:
    return -(-bits // _MASK_BLOCK_BITS) * _MASK_BLOCK_BITS // 8


def draw_mask(bits: int, keep_prob: float, seed: int) -> Tensor:
    """Each bit is set with that probability. The lowest of a byte comes first."""
    source = numpy.random.default_rng(seed)
    mask = torch.empty(mask_bytes(bits), dtype=torch.uint8)
    for part in mask.split(_DRAWS_PER_CHUNK // 8):
        kept = source.random(part.numel() * 8) < keep_prob
        part.copy_(torch.from_numpy(numpy.packbits(kept, bitorder="little")))
    return mask


def unpack_mask(mask: Tensor, bits: int) -> Tensor:
    unpacked = numpy.unpackbits(mask.flatten().numpy(), count=bits, bitorder="little")
    return torch.from_numpy(unpacked).view(torch.bool)
