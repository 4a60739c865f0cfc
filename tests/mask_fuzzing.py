"""Seeded random masks, of the kinds that people write and their near misses."""

import functools
import operator
import random

import torch


def _ids(draw, batches, length):
    """Runs of equal ids. Sometimes an id comes back."""
    cuts = torch.tensor(
        [[draw.random() < 4 / length for _ in range(length)] for _ in range(batches)]
    )
    ids = cuts.cumsum(1)
    return draw.choice([ids, ids, -ids, ids * 7919 % 1009, ids % 3]).to(
        draw.choice([torch.int32, torch.int64])
    )


def _documents(draw, batches, length):
    ids = _ids(draw, batches, length)
    return lambda b, h, i, j: ids[b, i] == ids[b, j]


def _offsets(draw, batches, length):
    ids = _ids(draw, 1, length)[0].unique_consecutive(return_inverse=True)[1]
    starts = torch.nn.functional.pad(ids.bincount().cumsum(0), (1, 0))
    return lambda b, h, i, j: (j >= starts[ids[i]]) & (j < starts[ids[i] + 1])


def _padding(draw, batches, length):
    edges = torch.tensor([sorted(draw.sample(range(-9, length + 9), 2)) for _ in range(batches)])
    real = (torch.arange(length) >= edges[:, :1] * draw.randrange(2)) & (
        torch.arange(length) < edges[:, 1:]
    )
    return draw.choice([lambda b, h, i, j: real[b, j], lambda b, h, i, j: real[b, i] & real[b, j]])


def _band(draw, batches, length):
    width, shift = draw.randrange(1, length), draw.choice([0, 0, 0, 1, -3])
    return draw.choice(
        [
            lambda b, h, i, j: i + shift >= j,
            lambda b, h, i, j: i + shift >= j,
            lambda b, h, i, j: (i >= j) & (i - j < width),
            lambda b, h, i, j: (i - j + shift).abs() <= width,
            lambda b, h, i, j: torch.minimum(i, j) + width > torch.maximum(i, j),
            lambda b, h, i, j: torch.where(i < width, j < width, j <= i),
            lambda b, h, i, j: i // width == j // width,
        ]
    )


def _irregular(draw, batches, length):
    step, at = draw.randrange(2, 9), draw.randrange(length)
    times = torch.tensor([draw.random() for _ in range(length)]).cumsum(0)
    return draw.choice(
        [
            lambda b, h, i, j: (i + j) % step != 0,
            lambda b, h, i, j: j != at,
            lambda b, h, i, j: i != at,
            lambda b, h, i, j: i - j != step,
            lambda b, h, i, j: i - j <= step * (h + 1),
            lambda b, h, i, j: times[j] <= times[i],
            lambda b, h, i, j: (i // 128 + j // 128 + b) % 2 == 0,
        ]
    )


def random_mask(seed, batches, length):
    """A mask mod for up to `length` queries and keys."""
    draw = random.Random(seed)
    kinds = [_documents, _documents, _offsets, _padding, _padding, _band, _band, _band, _irregular]
    parts = [kind(draw, batches, length) for kind in draw.sample(kinds, draw.randint(1, 3))]
    join = operator.or_ if draw.random() < 0.2 else operator.and_
    is_negated = draw.random() < 0.1

    def mask_mod(b, h, i, j):
        visible = functools.reduce(join, [part(b, h, i, j) for part in parts])
        return ~visible if is_negated else visible

    return mask_mod
