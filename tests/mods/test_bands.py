"""The proof that a mask is a band, against the mask's value at every pair."""

import operator

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_npu_ext.mods.bands import prove_band
from torch_npu_ext.mods.lowering import lower
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.mods.tracer import trace

# An expression is a function of (i, j).
numbers = st.integers(-9, 9)
positions = st.sampled_from(
    [lambda i, j: j - i, lambda i, j: i - j, lambda i, j: j, lambda i, j: i]
)


def applied(functions, *operands):
    def build(function, *parts):
        return lambda i, j: function(*(part(i, j) if callable(part) else part for part in parts))

    return st.builds(build, st.sampled_from(functions), *operands)


integers = st.recursive(
    positions,
    lambda inner: (
        applied([operator.add, operator.sub, operator.mul, torch.clamp_min], inner, numbers)
        | applied([operator.neg, torch.abs, lambda x: x.int()], inner)
        | applied([operator.add, torch.minimum, torch.maximum], inner, inner)
    ),
    max_leaves=3,
)
comparisons = [getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")]
masks = st.recursive(
    applied(comparisons, integers, numbers),
    lambda inner: (
        applied([operator.and_, operator.or_, operator.xor], inner, inner)
        | applied([operator.invert], inner)
        | applied([torch.where], inner, inner, inner)
    ),
    max_leaves=4,
)


def test_a_proved_band_is_the_mask_at_every_pair():
    proved = set()

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(masks, st.integers(1, 12), st.integers(1, 12))
    def check(mask, queries, keys):
        i, j = torch.arange(queries)[:, None], torch.arange(keys)
        mods, captures = trace(None, lambda b, h, i, j: mask(i, j), torch.float32, i.device)
        band = prove_band(lower(parse(mods)).mask, captures.ints, queries, keys, {})
        if band is not None:
            low, high, prefix = (
                d if b is None else b for b, d in zip(band, (-99, 99, 0), strict=True)
            )
            expected = ((j - i >= low) & (j - i <= high)) | (j < prefix)
            assert torch.equal(mask(i, j).expand_as(expected), expected)
            proved.add(tuple(bound is not None for bound in band))

    check()
    assert len(proved) >= 6  # of the 8 combinations of bounds
