"""Random compositions of operations: the C++ and torch renderers, and the oracle, must agree."""

import operator

import pytest
import torch
from harness import CPP, GE, NPU, PORTABLE, TRITON, check, in_modes, make_qkv, may_take_portable
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from oracle import over_all_pairs

import torch_npu_ext as ext
from torch_npu_ext.meta.attention.block_lists import FULL, HIDDEN, PARTIAL

QUERIES, KEYS = 70, 300
generator = torch.Generator().manual_seed(0)
ids = torch.randint(6, (2, KEYS), generator=generator).sort().values
flags = torch.arange(KEYS) < 170
weights = torch.randn(2, KEYS, generator=generator, dtype=torch.float64).requires_grad_()

# An expression is a name, or (function, *operands). Functions keep their operands in range.
FUNCTIONS = {
    **{
        name: getattr(operator, name)
        for name in ["add", "sub", "mul", "neg", "abs", "and_", "or_", "xor", "invert"]
    },
    **{
        name: getattr(operator, name)
        for name in ["lt", "le", "eq", "ne", "gt", "ge", "floordiv", "mod", "rshift"]
    },
    **{
        name: getattr(torch, name)
        for name in ["minimum", "maximum", "where", "tanh", "sin", "sigmoid", "relu"]
    },
    "trunc_div": lambda x, n: torch.div(x, n, rounding_mode="trunc"),
    "clamp": lambda x, n: x.clamp(-n, n),
    "id": lambda b, x: ids[b, x.clamp(-KEYS, KEYS - 1)],
    "flag": lambda x: flags[x % KEYS],
    "weight": lambda h, x: weights[h, x % KEYS],
    "from_bool": lambda x: x.long(),
    "from_int": lambda x: x.clamp(-99, 99).double() / 32,
    "ratio": lambda x, y: x / (1 + y * y),
    "log": lambda x: torch.log(1 + x * x),
}


def call(names, *operands):
    return st.tuples(st.sampled_from(names.split()), *operands)


def integers(depth):
    leaves = st.sampled_from(["i", "j", "i", "j", "b", "h"])
    if depth == 0:
        return leaves
    inner, number = integers(depth - 1), st.sampled_from([1, 2, 16, 50, 130, -3, -64])
    return st.one_of(
        leaves,
        call("add sub minimum maximum mul and_ or_ xor", inner, inner),
        call("add sub mul floordiv mod trunc_div", inner, number),
        call("rshift clamp", inner, st.sampled_from([1, 5, 40])),
        call("neg abs", inner),
        call("id", st.just("b"), inner),
        call("where", st.deferred(lambda: booleans(depth - 1)), inner, inner),
        call("from_bool", st.deferred(lambda: booleans(depth - 1))),
    )


def booleans(depth):
    compared = call("lt le eq ne gt ge", integers(depth), integers(depth) | st.integers(-9, 200))
    if depth == 0:
        return compared
    inner = booleans(depth - 1)
    return st.one_of(
        call("and_ or_ xor eq", inner, inner),
        compared,
        call("invert", inner),
        call("flag", integers(depth - 1)),
    )


def floats(depth):
    leaves = (
        st.just("s") | call("weight", st.just("h"), integers(1)) | call("from_int", integers(1))
    )
    if depth == 0:
        return leaves
    inner = floats(depth - 1)
    return st.one_of(
        call("add sub mul ratio minimum maximum", inner, inner),
        call("tanh sin sigmoid relu neg abs log", inner),
        call("add mul clamp", inner, st.sampled_from([0.3, 1.7])),
        call("where", booleans(1), inner, inner),
    )


def interpret(expression, **names):
    if isinstance(expression, tuple):
        return FUNCTIONS[expression[0]](*(interpret(part, **names) for part in expression[1:]))
    return names.get(expression, expression)


def seeded(examples):
    # Each example builds kernels, so shrinking one would take minutes.
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def check_mods(modes, score, mask):
    torch.manual_seed(0)

    def score_mod(s, b, h, i, j):
        return s + interpret(score, s=s, b=b, h=h, i=i, j=j)

    def mask_mod(b, h, i, j):
        return interpret(mask, b=b, h=h, i=i, j=j)

    qkv = make_qkv(QUERIES, KEYS, batch=2, depth=4, dtype=torch.float64)
    for mode in modes:
        check(mode.attention(), qkv, score_mod, mask_mod, learned=[weights])


@pytest.mark.compiles
@seeded(15)
@given(floats(3), booleans(2))
def test_both_renderers_match_the_oracle(score, mask):
    check_mods([CPP, PORTABLE], score, mask)


@seeded(60)
@given(floats(3), booleans(2))
def test_the_torch_renderer_matches_the_oracle(score, mask):
    check_mods([PORTABLE], score, mask)


@may_take_portable
@in_modes(NPU, GE)
@seeded(12)
@given(score=floats(3), mask=booleans(2))
def test_the_ascend_renderers_match_the_oracle(mode, score, mask):
    torch.compiler.reset()
    check_mods([mode], score, mask)


@in_modes(TRITON)
@pytest.mark.large
def test_the_triton_renderer_matches_the_oracle(mode, monkeypatch):
    fixed = weights.detach().float()
    monkeypatch.setitem(FUNCTIONS, "weight", lambda h, x: fixed[h, x % KEYS])
    monkeypatch.setitem(FUNCTIONS, "from_int", lambda x: x.clamp(-99, 99).float() / 32)

    @seeded(25)
    @given(score=floats(3), mask=booleans(2))
    def compare(score, mask):
        def score_mod(s, b, h, i, j):
            return s + interpret(score, s=s, b=b, h=h, i=i, j=j)

        def mask_mod(b, h, i, j):
            return interpret(mask, b=b, h=h, i=i, j=j)

        qkv = make_qkv(40, 100, batch=2, depth=4)
        check(mode.attention(), qkv, score_mod, mask_mod)

    compare()


@pytest.mark.compiles
@seeded(15)
@given(st.lists(booleans(2), min_size=6, max_size=6), st.sampled_from([1, 5, 10]))
def test_interval_arithmetic_never_misjudges_a_block(masks, size):
    def mask_mod(b, h, i, j):
        visible = b < 0
        for number, mask in enumerate(masks):
            visible = torch.where(
                h // 2 == number, interpret(mask, b=b, h=h % 2, i=i, j=j), visible
            )
        return visible

    extents = (2, 12, 600, KEYS)  # enough pairs for the C++ kernel
    pairs = over_all_pairs(mask_mod, extents).unflatten(3, (-1, size)).unflatten(2, (-1, size))
    expected = torch.where(pairs.all((3, 5)), FULL, torch.where(pairs.any((3, 5)), PARTIAL, HIDDEN))
    mask = ext.create_block_mask(mask_mod, *extents, BLOCK_SIZE=size)
    for state, counts, indices in (
        (PARTIAL, mask.kv_num_blocks, mask.kv_indices),
        (FULL, mask.full_kv_num_blocks, mask.full_kv_indices),
    ):
        listed = torch.arange(indices.shape[-1]) < counts[..., None]
        assert torch.equal(expected.gather(-1, indices.long()) == state, listed)
