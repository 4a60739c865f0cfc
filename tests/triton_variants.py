"""The mods that the generated kernels must serve well, each as a score mod and a mask mod."""

import math

import torch
from harness import causal

LENGTH, HEADS, BUCKETS, WIDTH = 200, 2, 32, 20
generator = torch.Generator().manual_seed(0)
slopes, ids = torch.tensor([0.5, 0.25]), torch.arange(2 * LENGTH).view(2, -1) // 70
bias = torch.randn(BUCKETS, HEADS, generator=generator)


def soft_cap(s, b, h, i, j):
    return 3 * torch.tanh(s / 3)


def alibi(s, b, h, i, j):
    return s + slopes[h] * (j - i)


def documents(b, h, i, j):
    return (ids[b, i] == ids[b, j]) & (i >= j)


def neighbourhood(b, h, i, j):
    return ((i // WIDTH - j // WIDTH).abs() <= 3) & ((i % WIDTH - j % WIDTH).abs() <= 3)


def bucketed_bias(s, b, h, i, j):
    """T5's: near distances have a bucket each, and far ones share them on a logarithmic scale."""
    distance, exact = (j - i).abs(), BUCKETS // 4
    far = exact + (torch.log(distance / exact) / math.log(129 / exact) * exact).long()
    bucket = torch.where(distance < exact, distance, far.clamp(max=2 * exact - 1))
    return s + bias[bucket + (j > i) * 2 * exact, h]


VARIANTS = {
    "soft-cap": (soft_cap, causal),
    "ALiBi": (alibi, causal),
    "documents": (None, documents),
    "neighbourhood": (None, neighbourhood),
    "bucketed bias": (bucketed_bias, None),
}
