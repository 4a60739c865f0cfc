"""The proof that a mod's integers stay where float32 is exact."""

import functools

import pytest
import torch
from harness import TRITON, check, make_qkv
from hypothesis import given, settings
from hypothesis import strategies as st
from triton_builds import launches_of

from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.mods.tracer import trace
from torch_npu_ext.ops.attention.routes import RouteRefused
from torch_npu_ext.triton import integers

hashes = torch.tensor([2**24 + 1, 2**24] * 4)
table = torch.randn(8)


@pytest.mark.parametrize(
    ("score_mod", "operation"),
    [
        (lambda s, b, h, i, j: s + (hashes[i] == hashes[j]), "lookup"),
        (lambda s, b, h, i, j: s + (i * 2**22 + j) % 3, "mul"),
        (lambda s, b, h, i, j: s + (j < 2**24), "int"),
        (lambda s, b, h, i, j: s + s.long() ** 20, "cast"),
        (lambda s, b, h, i, j: s + (1 / (i - j)).long(), "cast"),
        (lambda s, b, h, i, j: s + torch.log(s).clamp(max=1e9).long(), "cast"),
    ],
)
def test_what_is_not_proved_is_refused_by_its_operation(score_mod, operation):
    with pytest.raises(RouteRefused, match=rf"score_mod, from `{operation}`, is not proved"):
        TRITON.attention()(*make_qkv(), score_mod)


def test_a_float_that_is_clamped_may_become_an_index():
    check(TRITON.attention(), make_qkv(), lambda s, b, h, i, j: s + table[s.clamp(0, 7).long()])


def test_a_lookup_that_is_proved_in_range_costs_no_check():
    def clamped(s, b, h, i, j):
        distance = (i - j).abs()
        return s + table[torch.where(distance < 8, distance, 7)] + table[i % 8] + i // (j + 1)

    qkv = make_qkv(20, grad=False)
    for mod, can_fault in ((clamped, False), (lambda s, b, h, i, j: s + table[i - j], True)):
        (launch,) = launches_of(functools.partial(TRITON.attention(), *qkv, mod))
        assert ("score_mod_faults" in launch.arguments) == can_fault


def test_an_edit_of_a_table_is_proved_anew(npu):
    ids, qkv = torch.zeros(8, dtype=torch.int64, device=npu), make_qkv(grad=False)
    attend = TRITON.attention()
    attend(*qkv, mask_mod=lambda b, h, i, j: ids[i] + ids[j] == 0)
    ids[3] = 2**30
    with pytest.raises(RouteRefused, match="mask_mod, from `lookup`"):
        attend(*qkv, mask_mod=lambda b, h, i, j: ids[i] + ids[j] == 0)


@pytest.mark.simulator
def test_an_edit_that_torch_does_not_count_cannot_make_a_kernel_read_outside_a_table(npu):
    start, biases = torch.zeros(1, dtype=torch.int64, device=npu), table.to(npu)

    def score_mod(s, b, h, i, j):
        return s + biases[j + start[b]] + biases[start[b]]

    for value in (0, -3, 99):
        start.data.fill_(value)
        assert TRITON.attention()(*make_qkv(grad=False), score_mod).isfinite().all()


def expressions():
    unary = ["neg", "abs", "sqrt", "log", "log1p", "tanh", "sin", "floor", "ceil", "round", "trunc"]
    binary = ["add", "sub", "mul", "div", "minimum", "maximum", "fmod", "remainder"]
    binary += ["floor_divide", "clamp_min", "clamp_max"]
    leaves = st.sampled_from(["i", "j", "i", "j", 0.0, 0.5, -3.0, 40.0, 1e30])
    return st.recursive(
        leaves,
        lambda inner: (
            st.tuples(st.sampled_from(unary), inner)
            | st.tuples(st.sampled_from(binary), inner, inner)
        ),
        max_leaves=6,
    )


def value_of(expression, i, j):
    if isinstance(expression, tuple):
        return getattr(torch, expression[0])(*(value_of(part, i, j) for part in expression[1:]))
    named = {"i": i.float(), "j": j.float()}
    return named[expression] if expression in named else (i * 0).float() + expression


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(expressions())
def test_the_bounds_of_a_float_hold_all_its_finite_values(expression):
    mods, captures = trace(
        lambda s, b, h, i, j: value_of(expression, i, j), None, torch.float32, torch.device("cpu")
    )
    indices = ((0, 0), (0, 0), (-9, 30), (0, 30))
    leaves = integers.Leaves(indices, tuple(captures.ints), tuple(captures.floats), (), ())
    bounds = integers._bounds(parse(mods).score, leaves)[-1]
    values = value_of(expression, torch.arange(-9, 31)[:, None], torch.arange(31)).double()
    assert values.isfinite().all() or not bounds.is_always_finite
    finite = values[values.isfinite()]
    assert ((bounds.low <= finite) & (finite <= bounds.high)).all()
