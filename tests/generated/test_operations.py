"""Each closed-set operation, as the generated kernels compute it, against torch's own function.

A mod compares a whole tile of results with the right ones, and scores the wrong ones above 0.
"""

import itertools
import math

import pytest
import torch
from harness import TRITON, check, make_qkv
from operations_oracle import ON_FLOATS, ON_INTEGERS, UNARY
from torch.nn.attention.flex_attention import AuxRequest

from torch_npu_ext.mods.operations import ELEMENT_TYPES

SIDE = 64
LIMITS = torch.finfo(torch.float32)


def wrong_operands(function, x, y, expected, allowed):
    x, y, expected, allowed = (each.reshape(SIDE, SIDE) for each in (x, y, expected, allowed))

    def score_mod(score, b, h, i, j):
        ours, right = function(x[i, j], y[i, j]).to(expected.dtype), expected[i, j]
        is_right = (ours == right) | ((ours - right).abs() <= allowed[i, j])
        return torch.where(is_right | ((ours != ours) & (right != right)), 0.0, j + 1.0)

    zeros = torch.zeros(1, 1, SIDE, 1)
    _, aux = TRITON.attention()(zeros, zeros, zeros, score_mod, return_aux=AuxRequest(False, True))
    places = [(i, int(j) - 1) for i, j in enumerate(aux.max_scores.flatten()) if j]
    return [(x[place].item(), y[place].item()) for place in places]


def awkward_then_random(values, random):
    pairs = torch.tensor(list(itertools.product(values, repeat=2)))
    return torch.cat([pairs, random[len(pairs) :]]).unbind(1)


def floats():
    sizes = [0.0, 1e-30, 3e-8, 6e-5, 0.1, 0.5, 1.0, 1.5, 2.5, 9.3, 20.0, 80.0, 100.0, 7e4, math.inf]
    random = torch.randn(SIDE * SIDE, 2) * 10 ** torch.randint(-2, 2, (SIDE * SIDE, 2)).float()
    return awkward_then_random([*sizes, *(-size for size in sizes), math.nan], random)


@pytest.mark.parametrize("name", ON_FLOATS)
def test_float_values(name):
    function, (x, y) = ON_FLOATS[name], floats()
    is_smooth = (name in UNARY and not name.startswith("round")) or name in ("pow", "atan2")
    if name in ("fmod", "remainder"):  # In float32, torch's vectorised fmod is inexact.
        y = y.where(((x / y).abs() < 2**24) | (y == 0), x / 12345678)
        expected = function(x.double(), y.double())
    else:
        expected = function(x.double(), y.double()) if is_smooth else function(x, y)
    expected = expected.float()
    allowed = 4 * LIMITS.eps * expected.abs().nan_to_num(0, 0) + LIMITS.tiny
    if name == "pow":  # It is exp2(y * log2(x)), and that product is rounded.
        allowed *= (expected.abs().log2().abs().nan_to_num(0, 0) / 4).clamp_min(1)
    assert wrong_operands(function, x, y, expected, allowed) == []


def test_a_remainder_with_too_large_a_quotient_is_nan_and_not_a_wrong_number():
    def result(x):
        one = torch.ones(1, 1, 1, 1)
        return TRITON.attention()(one, one * 0, one, lambda s, *_: (s + x) % 3, return_lse=True)

    assert result(1e7)[1].item() == 1
    assert result(1e8)[1].isnan().all()


def test_that_comparison_finds_a_wrong_value():
    x, y = floats()
    expected = x + y
    expected[-1] *= 1 + 8 * LIMITS.eps
    allowed = 4 * LIMITS.eps * expected.abs().nan_to_num(0, 0)
    assert wrong_operands(torch.add, x, y, expected, allowed) == [(x[-1].item(), y[-1].item())]


@pytest.mark.parametrize("name", ON_INTEGERS)
def test_integer_values_up_to_the_limit(name):
    largest = {"mul": 2**11, "shift_left": 2**15}.get(name, 2**22 - 1)
    largest = 2**23 - 1 if name in ("floor_div", "trunc_div", "remainder", "fmod") else largest
    sizes = [1, 2, 3, 7, 31, 32, 64, 1000, largest]
    random = torch.randint(-largest, largest, (SIDE * SIDE, 2)) >> torch.randint(
        20, (SIDE * SIDE, 2)
    )
    x, y = awkward_then_random([0, *sizes, *(-size for size in sizes)], random)
    y = y.masked_fill(y == 0, 5)
    expected = ON_INTEGERS[name](x, y).long()
    assert wrong_operands(ON_INTEGERS[name], x, y, expected, torch.zeros_like(x)) == []


@pytest.mark.parametrize("names", [list(ON_FLOATS)[start::6] for start in range(6)], ids="-".join)
def test_derivatives(names):
    def score_mod(score, b, h, i, j):
        x = 0.5 + 0.3 * torch.sin(score)
        for name in names:
            if "round_" not in name and name != "floor_div":  # The oracle has no such derivative.
                operand = x + 1 if name == "acosh" else x
                score = score + ON_FLOATS[name](operand, 1.3 + x * x)
        return score

    check(TRITON.attention(), make_qkv(12, heads=1), score_mod)


@pytest.mark.parametrize("dtype", [name for name in ELEMENT_TYPES if name != "float64"])
def test_a_table_of_any_dtype_is_read_by_every_kind_of_index(dtype):
    table = torch.randint(-100, 100, (70, 70)) * torch.randint(2, (70, 70))
    table, order = table.to(getattr(torch, dtype)), torch.randperm(70)

    def score_mod(score, b, h, i, j):
        places = [(h, b), (i, h), (h, j), (i, j), (j, i), (h, order[j]), (order[i], j), (h, i - j)]
        return score + sum(table[place].float() for place in places) / 200

    check(TRITON.attention(), make_qkv(20, 70, grad=False), score_mod)
