"""Each closed-set operation on awkward values, and its derivative, against torch's own function.

With a single key, a row's max score is the mod's value. Each head computes another operation,
so that one kernel serves them all.
"""

import itertools
import math

import pytest
import torch
from harness import every_route_and_ge, may_take_portable
from operations_oracle import ON_FLOATS, ON_INTEGERS, ON_NUMBERS
from torch.nn.attention.flex_attention import AuxRequest

from torch_npu_ext.mods import derivatives, operations, ranges, torch_renderer
from torch_npu_ext.npu.targets import ge_operations
from torch_npu_ext.triton import mod_source


def test_every_operation_is_tested_and_has_a_row_in_every_table():
    assert {*ON_FLOATS, *ON_INTEGERS} == set(operations.POINTWISE)
    assert set(torch_renderer.FUNCTIONS) == {*operations.POINTWISE, "where"}
    assert set(ge_operations.OPERATIONS) == {*operations.POINTWISE, "where"}
    for dtype, table in (("float32", mod_source.ON_FLOATS), ("int64", mod_source.ON_INTEGERS)):
        served = {op for op, row in operations.POINTWISE.items() if dtype in row.dtypes}
        assert set(table) == {*served, "where"}
    valued = {
        op: row for op, row in operations.POINTWISE.items() if op not in operations.COMPARISONS
    }
    on_floats = {op for op, row in valued.items() if "float32" in row.dtypes}
    on_integers = {op for op, row in valued.items() if "int64" in row.dtypes}
    assert {*derivatives.RULES, *derivatives.FLAT} == on_floats | {"where", "cast"}
    assert set(ranges._RULES) == on_integers | {"where", "cast"}


def evaluate(mode, functions, dtype):
    """`functions` take a row and a column of their operands' tables. Returns max scores and lse."""

    def score_mod(score, b, h, i, j):
        for head, function in enumerate(functions):
            score = torch.where(h == head, function(i, j).to(score.dtype), score)
        return score

    def run(rows):
        query, key = (torch.zeros(1, len(functions), n, 1, dtype=dtype) for n in (rows, 1))
        _, aux = mode.attention()(query, key, key, score_mod, return_aux=AuxRequest(True, True))
        return aux.max_scores[0], aux.lse[0]

    return run


def on_tables(function, x, y):
    return lambda i, j: function(x[i, j], y[i, j])


def all_pairs(values, dtype):
    pairs = torch.tensor(list(itertools.product(values, repeat=2)), dtype=dtype)
    return pairs[:, :1], pairs[:, 1:]


@may_take_portable
@every_route_and_ge
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_float_values(mode, dtype):
    sizes = [0.0, 1e-30, 3e-8, 6e-5, 0.1, 0.5, 1.0, 1.5, 2.5, 9.3, 20.0, 80.0, 100.0, 7e4, math.inf]
    x, y = all_pairs([*sizes, *(-size for size in sizes), math.nan], dtype)
    functions = [on_tables(function, x, y) for function in ON_FLOATS.values()]
    values, _ = evaluate(mode, functions, dtype)(len(x))
    limits = torch.finfo(dtype)
    for (name, function), actual in zip(ON_FLOATS.items(), values, strict=True):
        # One at a time: torch's vectorised fmod gives NaN where the quotient overflows.
        expected = torch.cat([function(a, b) for a, b in zip(x, y, strict=True)]).to(dtype)
        comparable = ((x / y).isfinite() | ~x.isfinite() | (y == 0))[:, 0]
        torch.testing.assert_close(
            *(actual[comparable], expected[comparable]),
            rtol=4 * limits.eps,
            atol=limits.tiny,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


@may_take_portable
@every_route_and_ge
def test_float_derivatives(mode):
    shift = {"acosh": 1.0}
    tables = {}
    for name in ON_FLOATS:
        x, y = all_pairs([0.125, 0.3, 0.5, 0.9], torch.float64)
        signed = name in ("abs", "tanh", "sin", "remainder", "fmod", "atan2", "mul", "erf")
        x = (x - 0.5 if signed else x) + shift.get(name, 0.0)
        tables[name] = (x.clone().requires_grad_(), y.clone().requires_grad_())
    functions = [on_tables(ON_FLOATS[name], *tables[name]) for name in tables]
    evaluate(mode, functions, torch.float64)(16)[1].sum().backward()
    for name, operands in tables.items():
        result = ON_FLOATS[name](*operands)
        has_gradient = result.requires_grad and name != "floor_div"
        expected = (
            torch.autograd.grad(result.sum(), operands, allow_unused=True, materialize_grads=True)
            if has_gradient
            else [torch.zeros_like(operand) for operand in operands]
        )
        for operand, right in zip(operands, expected, strict=True):
            actual = torch.zeros_like(operand) if operand.grad is None else operand.grad
            torch.testing.assert_close(actual, right, rtol=1e-12, atol=1e-12, msg=name)


@pytest.mark.quick
@may_take_portable
@every_route_and_ge
@pytest.mark.parametrize(
    ("dtype", "largest"),
    [(torch.int64, 40_000), (torch.int64, 2**63 - 1), (torch.int32, 2**31 - 1)],
    ids=["fits-32-bits", "int64", "int32"],
)
def test_integer_values(mode, dtype, largest):
    sizes = [1, 2, 3, 7, 31, 32, 64, 1000, largest]
    x, y = all_pairs([0, *sizes, *(-size for size in sizes)], dtype)
    x, y = x[y != 0][:, None], y[y != 0][:, None]

    def agrees(function):
        expected = function(x, y)
        return lambda i, j: function(x[i, j], y[i, j]) == expected[i, j]

    values, _ = evaluate(mode, list(map(agrees, ON_INTEGERS.values())), torch.float32)(len(x))
    assert [name for name, row in zip(ON_INTEGERS, values, strict=True) if not row.all()] == []


@pytest.mark.quick
@may_take_portable
@every_route_and_ge
def test_dividing_the_most_negative_integer_by_minus_one_wraps(mode):
    x, y = torch.tensor([[-(2**63)]]), torch.tensor([[-1]])
    names = operations.DIVISIONS
    values, _ = evaluate(mode, [on_tables(ON_NUMBERS[n], x, y) for n in names], torch.float64)(1)
    assert values.flatten().tolist() == [-(2.0**63), -(2.0**63), 0, 0]


@may_take_portable
@every_route_and_ge
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_is_read_and_written_exactly(mode, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, 1, 1, -1)
    one = torch.ones(1, 1, 1, 1, dtype=dtype)
    out = mode.attention()(one, one, values)
    torch.testing.assert_close(out, values, rtol=0, atol=0, equal_nan=True)
