"""Everything that mods from attention-gym and transformers use, traced in eager and by Dynamo."""

import math

import numpy
import pytest
import torch
from harness import (
    AOT_DYNAMIC,
    CPP,
    NPU,
    PORTABLE,
    assert_close,
    assert_same_gradients,
    check,
    in_modes,
    make_qkv,
    may_take_portable,
)
from oracle import reference
from torch.nn import functional as F
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

import torch_npu_ext as ext

LENGTH = 20
generator = torch.Generator().manual_seed(0)
floats = torch.randn(2, 2, LENGTH, LENGTH, generator=generator).requires_grad_()
table = torch.randn(2, LENGTH, generator=generator).requires_grad_()
ints = torch.randint(LENGTH, (2, LENGTH, LENGTH), generator=generator)
bools = torch.rand(2, LENGTH, generator=generator) < 0.7
places = torch.stack([torch.arange(LENGTH) // 5, torch.arange(LENGTH) % 5], 1)
offset, single = torch.tensor(3), torch.tensor([0.5])
small = torch.randint(256, (LENGTH,), generator=generator).to(torch.uint8)
stamps = 10**18 + torch.arange(LENGTH) * 1000
seconds = 1.7e9 + torch.arange(LENGTH, dtype=torch.float64) / 8


def integer_arithmetic(s, b, h, i, j):
    d = i - j
    floored = d // 3 + d % 4 + d // -3 + d % -4 + 7 // (j + 1) + 7 % (j + 1)
    truncated = torch.div(d, 3, rounding_mode="trunc") + torch.fmod(d, 3)
    sizes = abs(d) - d.abs() * 2 + torch.abs(-d) * h
    clamped = d.clamp(-2, 3) + torch.clamp(d, min=0) + d.clamp(max=1) + d.clamp(min=j, max=i)
    return s + (floored + truncated + sizes + clamped + (d >> 1) + 2**h + d**2 % 5) / 8


def morton_order(b, h, i, j):
    def spread(x):
        x = (x | (x << 8)) & 0x00FF00FF
        x = (x | (x << 4)) & 0x0F0F0F0F
        x = (x | (x << 2)) & 0x33333333
        return (x | (x << 1)) & 0x55555555

    return ((spread(i) | (spread(j) << 1)) >> 2) ^ 5 > 9


def float_arithmetic(s, b, h, i, j):
    slope = torch.exp2(-((h + 1) * 8.0 / 2))
    mixed = i / (j + 1) / 9 - 0.5 * j / LENGTH + 1 / (2.0 + i) + torch.log(1 + (i - j).abs())
    return 5 * torch.tanh(s / 5) + slope * (j - i) + mixed + F.gelu(s) - F.relu(s) + 2 ** (-s.abs())


def logic(b, h, i, j):
    compared = ((i < j) == (h >= 1)) | ((i <= 3) & ~(j > 7)) | ((i == j) != (b != 0))
    return torch.where(j == 4, False, (compared & True) | False) | (True & (i == 9))


def choices(s, b, h, i, j):
    s = torch.where(i > j, s, 0.0) + torch.where(h == 0, 1.0, -s) + torch.where(b == 0, 1, 2)
    s = s.where(j != 2, -s).masked_fill(j == 3, 0.25) + torch.max(s, table[0, j])
    return torch.where((i + j) % 5 == 0, -math.inf, s)


def constants(b, h, i, j):
    near = and_masks(noop_mask, lambda b, h, i, j: (i + offset >= j).to(j.device))
    return or_masks(near, lambda b, h, i, j: j == LENGTH - 1)(b, h, i, j)


def lookups(s, b, h, i, j):
    direct = floats[b, h, i, j] + floats[b][0][i][j] + floats[1, h, 2, j] + floats[b, h][j, i]
    computed = table[h, ints[b, i, j]] + table[h, j - i] + table[-1, -1 - j] + table[0][i]
    row = floats[b, h, i]
    return s * single[0] + direct + computed + row[0] + row[row.shape[0] - 1] * bools[b, j]


def conversions(s, b, h, i, j):
    bucket = (torch.log((i - j).abs().float() + 1.5) * 3).long().clamp(max=5)
    wrapped = (small[i] - small[j]).to(s.dtype) / 256 + (i * 20).to(torch.int8) / 100
    rounded = (j / 7).bfloat16().float() + (j / 7).half().float()
    return s + table[h, bucket] + wrapped + rounded + torch.full_like(s, 2) * torch.ones_like(j)


def wide_values(b, h, i, j):
    hashed = (i * 2654435761 + j * 40503) % 7 != 0
    return hashed & (stamps[i] - stamps[j] < 9000) & (seconds[j] - seconds[i] < 0.3)


def python_control_flow(s, b, h, i, j):
    for power in range(3):
        if power != 1:
            s = s + float_arithmetic(s, b, 1 - h, j, i) / 10**power / 4
    return s


def cut_gradients(s, b, h, i, j):
    with torch.no_grad():
        frozen = s * table[h, j]
    return s * s.detach() + frozen


def python_types(s, b, h, i, j):
    counted = (i > j).to(int) + (i > j + 1).to(int) + ((i - j) / 2).to(int) + j.type(torch.float32)
    return s + counted.to(float) / 8 * b.new_ones((), dtype=bool) + (i - j).to(bool)


def unpacked_rows(s, b, h, i, j):
    (y, x), (other_y, other_x) = places[i], places[j]
    return s - ((y - other_y).abs() + (x - other_x).abs()) / 4


def ignores_the_score(s, b, h, i, j):
    return table[h, j]


SCORE_MODS = [
    *(integer_arithmetic, float_arithmetic, choices, lookups, conversions, python_control_flow),
    *(cut_gradients, python_types, unpacked_rows, ignores_the_score),
]
MASK_MODS = [morton_order, logic, constants, wide_values]
traced_both_ways = in_modes(CPP, PORTABLE, AOT_DYNAMIC, NPU)


@may_take_portable
@traced_both_ways
@pytest.mark.parametrize("score_mod", SCORE_MODS)
def test_score_mods(mode, score_mod):
    check(mode.attention(), make_qkv(LENGTH, batch=2), score_mod, learned=[floats, table])


@traced_both_ways
@pytest.mark.parametrize("mask_mod", MASK_MODS)
def test_mask_mods(mode, mask_mod):
    check(mode.attention(), make_qkv(LENGTH, batch=2, grad=False), None, mask_mod)


ACTIVATIONS = [
    *(F.relu, F.relu6, F.elu, F.celu, F.selu, F.gelu, F.silu, F.mish, F.softplus, F.softsign),
    *(F.logsigmoid, F.hardtanh, F.hardsigmoid, F.hardswish, F.hardshrink, F.softshrink),
    *(F.tanhshrink, F.leaky_relu, F.sigmoid, F.tanh, torch.special.expit, torch.square, torch.frac),
    *(torch.nn.GELU("tanh"), torch.nn.LeakyReLU(0.2), torch.nn.Softplus(2, 5), torch.nn.ELU(0.5)),
    *(torch.nn.SiLU(), torch.nn.Hardtanh(-2, 3), torch.nn.Threshold(0.1, 2.0), torch.sign),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda f: getattr(f, "__name__", str(f)))
def test_activations_are_in_the_closed_set(activation):
    qkv = make_qkv(LENGTH, dtype=torch.float64)
    # torch's own derivative of hardsigmoid holds 1/6 as a float32.
    tolerated = torch.float32 if activation is F.hardsigmoid else torch.float64
    assert ext.explain(*qkv, lambda s, b, h, i, j: activation(s)).route == "cpp"
    out = PORTABLE.attention()(*qkv, lambda s, b, h, i, j: activation(s), scale=1.5)
    expected = reference(*qkv, lambda s, b, h, i, j: activation(s), scale=1.5)[0]
    assert_close(out, expected)
    assert_same_gradients([out], [expected], qkv, tolerated)


@may_take_portable
@traced_both_ways
def test_in_place_operators_change_aliases_and_spare_clones(mode):
    def score_mod(s, b, h, i, j):
        distance = alias = i - j
        alias += 1
        s += table[h, j]
        return F.relu(s.clone(), inplace=True) + s * distance / 8

    def pure(s, b, h, i, j):
        return F.relu(s + table[h, j]) + (s + table[h, j]) * (i - j + 1) / 8

    qkv = make_qkv(LENGTH)
    out, expected = mode.attention()(*qkv, score_mod), reference(*qkv, pure)[0]
    assert_close(out, expected)
    assert_same_gradients([out], [expected], [*qkv, table])


def test_a_mod_near_the_limit_of_operations_builds():
    rows = (torch.randn(300, 2 * LENGTH) / 16).requires_grad_()

    def score_mod(s, b, h, i, j):
        for row in range(len(rows)):
            s = s + rows[row, i - j]
        return s

    check(CPP.attention(), make_qkv(LENGTH), score_mod, learned=[rows])


def test_numpy_numbers_serve_as_sizes_and_scale():
    mask = ext.create_block_mask(noop_mask, None, None, numpy.int64(8), numpy.int32(8))
    check(CPP.attention(), make_qkv(), block_mask=mask, scale=numpy.float32(0.5))
    shares = set()
    for size, scale in ((64, 0.5), (numpy.int64(64), numpy.float32(0.5))):
        mask = ext.create_block_mask(noop_mask, None, None, 128, 128, BLOCK_SIZE=size)
        mask.full_kv_num_blocks[0, 0, 1] = 0
        shares.add(ext.explain(*make_qkv(128), block_mask=mask, scale=scale).computed_share)
    assert len(shares) == 1


def test_numbers_of_equal_value_keep_their_type():
    qkv, attend = make_qkv(grad=False), PORTABLE.attention()
    for one in (1, 1.0, True, numpy.int64(1), numpy.float32(1)):
        # 2**24 + 1 is an integer that float32 cannot hold.
        def score_mod(s, b, h, i, j, one=one):
            return s * (((j + 2**24) * one) % 2)

        check(attend, qkv, score_mod)


def test_a_changed_closure_is_never_stale():
    qkv, attend = make_qkv(grad=False), CPP.attention()

    def mask_mod(b, h, i, j):
        return (i - j).abs() <= reach

    for reach in (1, 5, 2**40):  # noqa: B007
        check(attend, qkv, None, mask_mod)
