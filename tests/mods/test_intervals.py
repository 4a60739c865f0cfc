"""A proof that each query sees one run of keys must give exactly the keys that the mask shows."""

import pytest
import torch
from mask_fuzzing import random_mask
from oracle import over_all_pairs

from torch_npu_ext.mods.intervals import prove_intervals
from torch_npu_ext.mods.lowering import lower
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.mods.tracer import trace

BATCHES, LENGTH = 2, 40


def proved(mask_mod, queries=LENGTH, keys=LENGTH):
    """Whether there is a proof. One that is wrong fails the test."""
    text, captures = trace(None, mask_mod, torch.float32, torch.device("cpu"))
    intervals = prove_intervals(lower(parse(text)).mask, captures, BATCHES, queries, keys)
    if intervals is None:
        return False
    first, stop = (end[:, None, :, None] for end in intervals)
    shown = (torch.arange(keys) >= first) & (torch.arange(keys) < stop)
    assert (shown == over_all_pairs(mask_mod, (BATCHES, 2, queries, keys))).all()
    return True


@pytest.mark.parametrize(("queries", "keys"), [(LENGTH, LENGTH), (25, LENGTH), (LENGTH, 25)])
def test_random_masks_are_proved_rightly_or_not_at_all(queries, keys):
    outcomes = [proved(random_mask(seed, BATCHES, LENGTH), queries, keys) for seed in range(200)]
    assert 100 < sum(outcomes) < 200


ids = torch.arange(LENGTH) // 9
hashes = torch.tensor([2**62, -(2**62), 7, -1, 2**40])[ids]
returning, with_nan = ids % 2, ids.float().where(ids != 2, torch.nan)
near_the_limit = torch.full((LENGTH,), 2**31 - 20, dtype=torch.int32)


@pytest.mark.parametrize(
    ("mask_mod", "is_proved"),
    [
        (lambda b, h, i, j: hashes[i] == hashes[j], True),
        (lambda b, h, i, j: ~(ids[i] != ids[j]), True),
        (lambda b, h, i, j: ids[i] - ids[j] == 0, True),
        (lambda b, h, i, j: (returning[i] == returning[j]) & ((i - j).abs() < 9), True),
        (lambda b, h, i, j: returning[i] == returning[j], False),
        (lambda b, h, i, j: with_nan[i] == with_nan[j], False),
        (lambda b, h, i, j: near_the_limit[i] + j.int() > 0, False),
        (lambda b, h, i, j: (ids[i] == ids[j]) & (i >= j + h), False),
    ],
)
def test_what_can_be_proved(mask_mod, is_proved):
    assert proved(mask_mod) == is_proved
