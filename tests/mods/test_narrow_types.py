"""Tables of 8 and 16 bits meet numbers and indices as they do where torch builds a BlockMask."""

import operator

import pytest
import torch
from harness import CPP, GE, NPU, PORTABLE, check, in_modes, make_qkv
from oracle import over_all_pairs
from torch.nn.attention import flex_attention as torch_flex

import torch_npu_ext as ext

BYTES = torch.tensor([0, 1, 44, 127, 128, 200, 254, 255], dtype=torch.uint8)
FRACTIONS = torch.tensor([0.1, 0.3, 0.7, -0.1, 257.0, 2049.0, 1e-3, 3.3])
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
ARITHMETIC = [operator.add, operator.sub, operator.mul, lambda x, n: n - x, lambda x, n: n * x]
CHOICES = [lambda x, n: torch.where(x > 1, x, n), lambda x, n: x.clamp(min=n)]


def assert_same_mask(mask_mod, queries, keys):
    expected = over_all_pairs(mask_mod, (1, 1, queries, keys))
    mask = ext.create_block_mask(mask_mod, 1, 1, queries, keys, "cpu", BLOCK_SIZE=1)
    assert torch.equal(mask.to_dense().bool(), expected)


def assert_same_values(function, table, number):
    """The mask shows where our values equal those that torch computed beforehand."""
    expected = torch.vmap(lambda x: function(x, number))(table).double()

    def mask_mod(b, h, i, j):
        return function(table[j], number).double() == expected[j]

    mask = ext.create_block_mask(mask_mod, 1, 1, 1, len(table), "cpu", BLOCK_SIZE=1)
    assert mask.to_dense().all(), (function, number)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
def test_a_number_wraps_into_the_integers_that_it_meets(dtype):
    table = BYTES.to(dtype)
    for number in (-1, 200, 300, -129, 65580, 2**32 + 44):
        for function in (*COMPARISONS, *ARITHMETIC, operator.floordiv, operator.mod, operator.and_):
            assert_same_values(function, table, number)
    for function in CHOICES:
        assert_same_values(function, table, -1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_mask_rounds_16_bit_floats_at_every_step(dtype):
    table = FRACTIONS.to(dtype)
    for number in (0.1, 0.3, 257, 2049):
        for function in (*COMPARISONS, *ARITHMETIC, *CHOICES, operator.truediv):
            assert_same_values(function, table, number)
    assert_same_mask(lambda b, h, i, j: table[j] == i, 2100, 8)
    assert_same_mask(lambda b, h, i, j: table[i] * 3 + table[j] > 0.4, 8, 8)


@pytest.mark.parametrize(
    ("table", "numbers"),
    [(BYTES, [-1, 300]), (BYTES.int(), [2**32 + 44]), (FRACTIONS.bfloat16(), [0.1, 257])],
    ids=["uint8", "int32", "bfloat16"],
)
def test_a_captured_scalar_tensor_is_compared_like_a_number(table, numbers):
    for scalar in map(torch.tensor, numbers):
        for function in (*COMPARISONS, *ARITHMETIC):
            assert_same_values(function, table, scalar)
    row = torch.tensor(numbers)
    assert_same_mask(lambda b, h, i, j: table[j] == row[i], len(row), 8)
    assert_same_mask(lambda b, h, i, j: table[j] == row[0], len(row), 8)


@in_modes(CPP, PORTABLE, NPU, GE)
def test_attention_agrees_with_torchs_block_mask(mode):
    ids, levels = BYTES.repeat(2), FRACTIONS.bfloat16().repeat_interleave(2)

    def mask_mod(b, h, i, j):
        return (ids[j] != -1) & (levels[j] > 0.1)

    qkv = make_qkv(16, dtype=torch.float16)
    blocks = torch_flex.create_block_mask(mask_mod, 1, 1, 16, 16, "cpu", BLOCK_SIZE=4)
    check(mode.attention(), qkv, None, mask_mod)
    check(mode.attention(), qkv, None, mask_mod, block_mask=blocks)


@in_modes(CPP, PORTABLE, NPU)
def test_a_score_mod_compares_in_16_bits_too(mode):
    levels = FRACTIONS.bfloat16()
    check(mode.attention(), make_qkv(), lambda s, b, h, i, j: s + 5 * (levels[j] > 0.1))
