"""The proof that a mask is a band, against the mask's value at every pair."""

import operator
import random

import torch

from torch_npu_ext.mods.bands import prove_band
from torch_npu_ext.mods.lowering import lower
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.mods.tracer import trace

POSITIONS = [lambda i, j: j - i, lambda i, j: i - j, lambda i, j: j, lambda i, j: i]
COMPARISONS = [getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")]
# For each kind of expression, the functions that give it and the kinds of their operands.
GRAMMAR = {
    "integer": [
        ([operator.add, operator.sub, operator.mul, torch.clamp_min], "integer", "number"),
        ([operator.neg, torch.abs, lambda x: x.int()], "integer"),
        ([operator.add, torch.minimum, torch.maximum], "integer", "integer"),
    ],
    "mask": [
        ([operator.and_, operator.or_, operator.xor], "mask", "mask"),
        ([operator.invert], "mask"),
        ([torch.where], "mask", "mask", "mask"),
    ],
}


def expression(draw, kind, depth):
    """A function of (i, j)."""
    if kind == "number":
        number = draw.randint(-9, 9)
        return lambda i, j: number
    if depth and draw.random() < 0.6:
        functions, *kinds = draw.choice(GRAMMAR[kind])
        parts = [expression(draw, operand, depth - 1) for operand in kinds]
    elif kind == "integer":
        return draw.choice(POSITIONS)
    else:
        functions, parts = COMPARISONS, [expression(draw, k, 2) for k in ("integer", "number")]
    function = draw.choice(functions)
    return lambda i, j: function(*(part(i, j) for part in parts))


def test_a_proved_band_is_the_mask_at_every_pair():
    draw, kinds_of_band = random.Random(0), set()
    for _ in range(3000):
        mask, queries, keys = expression(draw, "mask", 2), draw.randint(1, 12), draw.randint(1, 12)
        i, j = torch.arange(queries)[:, None], torch.arange(keys)
        mods, captures = trace(None, lambda b, h, i, j, f=mask: f(i, j), torch.float32, i.device)
        band = prove_band(lower(parse(mods)).mask, captures.ints, queries, keys)
        if band is not None:
            low, high, prefix = (
                d if b is None else b for b, d in zip(band, (-99, 99, 0), strict=True)
            )
            expected = ((j - i >= low) & (j - i <= high)) | (j < prefix)
            assert torch.equal(mask(i, j).expand_as(expected), expected)
            kinds_of_band.add(tuple(bound is None for bound in band))
    assert len(kinds_of_band) == 7  # a prefix adds nothing to a band with no bounds
