"""The simulated RMS norms, rotary embedding and SwiGLU, in eager and under GE."""

import language_oracle as oracle
import pytest
import torch
from harness import GE, assert_close, assert_same_gradients, moved, run_python
from language_oracle import call, leaves

from torch_npu_ext import sim

pytestmark = pytest.mark.simulator

ops = torch.ops.npu
HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
every_dtype = pytest.mark.parametrize("dtype", [HALF, BFLOAT, FLOAT], ids=str)


@pytest.mark.parametrize(
    ("dtype", "gamma_dtype", "shape", "gamma_shape"),
    [
        (HALF, HALF, (2, 3, 7), (7,)),
        (BFLOAT, FLOAT, (2, 3, 7), (3, 7)),
        (FLOAT, FLOAT, (7,), (7,)),
        (FLOAT, FLOAT, (0, 7), (7,)),
    ],
)
def test_rms_norm_and_its_gradients_match_float64(dtype, gamma_dtype, shape, gamma_shape):
    (x,), (gamma,) = leaves(shape, dtype=dtype), leaves(gamma_shape, dtype=gamma_dtype)
    y, rstd = call(ops.npu_rms_norm, x, gamma, 0.25)
    expected = oracle.rms_norm(x, gamma, 0.25)
    assert_close(y, expected)
    assert_close(rstd * x.double(), oracle.rms_norm(x, torch.ones(gamma_shape), 0.25), FLOAT)
    assert_same_gradients([y], [expected], [x, gamma], dtype)


@every_dtype
def test_add_rms_norm_returns_the_sum_beside_its_norm(dtype):
    x1, x2, gamma = (torch.randn(shape).to(dtype) for shape in ((2, 3, 7), (2, 3, 7), (7,)))
    y, rstd, total = call(ops.npu_add_rms_norm, x1, x2, gamma, 0.25)
    exact = x1.double() + x2.double()
    assert_close(total, exact)
    assert_close(y, oracle.rms_norm(exact, gamma, 0.25))
    assert_close(rstd * exact, oracle.rms_norm(exact, torch.ones(7), 0.25), dtype)


def test_the_norm_of_large_float16_values_does_not_overflow():
    x, gamma = torch.full((2, 8), 60000, dtype=HALF), torch.ones(8, dtype=HALF)
    assert_close(call(ops.npu_rms_norm, x, gamma)[0], torch.ones(2, 8))


@pytest.mark.parametrize(("dtype", "dim"), [(HALF, -1), (BFLOAT, 1), (FLOAT, 0)])
def test_swiglu_and_its_gradient_match_float64(dtype, dim):
    (x,) = leaves((2, 6, 10), dtype=dtype)
    y, expected = call(ops.npu_swiglu, x, dim), oracle.swiglu(x, dim)
    assert_close(y, expected)
    assert_same_gradients([y], [expected], [x])


@pytest.mark.parametrize(
    ("mode", "dtype", "shape", "table_shape"),
    [
        ("half", HALF, (2, 3, 5, 6), (1, 1, 5, 6)),
        ("half", BFLOAT, (2, 3, 5, 6), (2, 3, 1, 6)),
        ("half", FLOAT, (2, 3, 5, 6), (2, 3, 5, 6)),
        ("half", FLOAT, (1000, 1, 2, 6), (1000, 1, 1, 6)),
        ("interleave", FLOAT, (2, 3, 5, 6), (1, 3, 1, 6)),
        ("interleave", HALF, (5, 3, 6), (5, 1, 6)),
    ],
)
def test_rotary_and_its_gradients_match_float64(mode, dtype, shape, table_shape):
    inputs = leaves(shape, table_shape, table_shape, dtype=dtype)
    y, expected = call(ops.npu_rotary_mul, *inputs, mode), oracle.rotary(*inputs, mode)
    assert_close(y, expected)
    assert_same_gradients([y], [expected], inputs, dtype)


def test_rotary_rounds_its_tables_to_the_dtype_of_the_input():
    x, cos = torch.randn(1, 1, 4, 64).bfloat16(), torch.rand(1, 1, 4, 64)
    y = call(ops.npu_rotary_mul, x, cos, torch.zeros_like(cos))
    assert torch.equal(y, x * cos.bfloat16())
    assert not torch.equal(y, (x * cos).bfloat16())


def test_the_backward_of_rotary_ignores_the_matrix_that_forward_used():
    inputs = leaves((2, 3, 5, 6), (1, 1, 5, 6), (1, 1, 5, 6))
    y = call(ops.npu_rotary_mul, *inputs, "half", oracle.turn_matrix(6, "interleave").float())
    assert_close(y, oracle.rotary(*inputs, "interleave"))
    assert_same_gradients([y], [oracle.rotary(*inputs, "half")], inputs)


def test_the_backward_ops_give_what_their_meta_kernels_promise():
    x, gamma, table = (torch.randn(shape).half() for shape in ((1, 2, 3, 4), (4,), (1, 1, 3, 4)))
    _, dgamma = call(ops.npu_rms_norm_backward, x, x, gamma, torch.ones(1, 2, 3, 1))
    _, dcos, _ = call(ops.npu_rotary_mul_backward, x, x, table.float(), table.float())
    dx = call(ops.npu_swiglu_backward, x[..., :2], x)
    assert (dgamma.dtype, dcos.dtype, dx.dtype) == (FLOAT, HALF, HALF)


def test_results_are_contiguous_whatever_the_input(npu):
    x, table = torch.randn(2, 5, 3, 4, device=npu).transpose(1, 2), torch.ones(1, 1, 5, 4).to(npu)
    gamma = table[0, 0, 0]
    results = [*ops.npu_rms_norm(x, gamma), *ops.npu_add_rms_norm(x, x, gamma)]
    results += [ops.npu_swiglu(x), ops.npu_rotary_mul(x, table, table)]
    assert all(result.is_contiguous() for result in results)


def ones(*shape, dtype=FLOAT):
    return torch.ones(shape, dtype=dtype)


X, TABLE = ones(2, 3, 5, 4), ones(1, 1, 5, 4)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("rms_norm", (X.int(), ones(4)), "dtype of input"),
        ("rms_norm", (X, ones(4, dtype=HALF)), "dtype of gamma"),
        ("rms_norm", (X, ones(1)), "shape of gamma"),
        ("rms_norm", (ones(2, 0), ones(0)), "size of gamma"),
        ("rms_norm", (ones(*[1] * 9), ones(1)), "rank of input"),
        ("rms_norm_backward", (X.half(), X, ones(4), ones(2, 3, 5, 1)), "dtype of dy"),
        ("rms_norm_backward", (X, X, ones(4), ones(1)), "shape of rstd"),
        ("add_rms_norm", (X, TABLE, ones(4)), "shape of x2"),
        ("add_rms_norm", (X, X.half(), ones(4)), "dtype of x2"),
        ("add_rms_norm", (X.half(), X.half(), ones(4)), "dtype of gamma"),
        ("swiglu", (X, 1), "size 1 of input is 3, but it must be even"),
        ("swiglu", (X, 4), "dim is 4"),
        ("swiglu_backward", (X, X), "shape of grad_output"),
        ("rotary_mul", (X, TABLE, TABLE, "quarter"), "rotary_mode is quarter"),
        ("rotary_mul", (ones(5, 4),) * 3, "rank of input"),
        ("rotary_mul", (ones(1, 1, 1, 3),) * 3, "must be even"),
        ("rotary_mul", (ones(1, 1, 1, 896),) * 3, "head size is 896"),
        ("rotary_mul", (X, ones(5, 4), ones(5, 4)), "shape of r1"),
        ("rotary_mul", (X, ones(1, 3, 5, 4), ones(1, 3, 5, 4)), "shape of r1"),
        ("rotary_mul", (X, TABLE, X), "shape of r2"),
        ("rotary_mul", (X, X, X, "interleave"), "shape of r1"),
        ("rotary_mul", (ones(1000, 2, 5, 4), TABLE, TABLE), "each must be below 1000"),
        ("rotary_mul", (ones(25, 40, 5, 4), TABLE, TABLE, "interleave"), "their product"),
        ("rotary_mul", (X, TABLE, TABLE, "half", ones(4, 2)), "shape of rotate"),
        ("rotary_mul_backward", (TABLE, X, TABLE, TABLE), "shape of grad"),
    ],
)
def test_what_the_device_does_not_take_is_refused(npu, name, arguments, message):
    with pytest.raises(RuntimeError, match=f"npu_{name}: .*{message}"):
        getattr(ops, f"npu_{name}")(*moved(arguments, npu))


def block(x, gamma, cos, sin):
    return ops.npu_swiglu(ops.npu_rotary_mul(ops.npu_rms_norm(x, gamma, 0.25)[0], cos, sin), 1)


def block_inputs():
    return leaves((2, 4, 3, 64), (64,), (1, 1, 3, 64), (1, 1, 3, 64), dtype=BFLOAT)


def expected_block(x, gamma, cos, sin):
    return oracle.swiglu(oracle.rotary(oracle.rms_norm(x, gamma, 0.25), cos, sin), 1)


@pytest.mark.quick
@pytest.mark.compiles
def test_norm_rotary_and_swiglu_train_under_ge():
    inputs = block_inputs()
    with sim.counters() as counted:
        y, expected = GE.compile(block)(*inputs), expected_block(*inputs)
        assert_close(y, expected)
        assert_same_gradients([y], [expected], inputs)
    for name in ("RmsNorm", "RotaryMul", "SwiGlu"):
        assert (counted.launches[f"ge::{name}"], counted.launches[f"ge::{name}Grad"]) == (1, 1)


@pytest.mark.compiles
def test_the_forms_without_a_backward_run_under_ge():
    def forms(x, residual, gamma, table, matrix):
        y, _, total = ops.npu_add_rms_norm(x, residual, gamma, 0.25)
        return y, total, ops.npu_rotary_mul(x, table, table, "interleave", matrix)

    x, residual, gamma, table = map(torch.randn, ((2, 3, 5, 4), (2, 3, 5, 4), (4,), (1, 1, 5, 4)))
    matrix = oracle.turn_matrix(4, "interleave").float()
    y, total, turned = GE.compile(forms)(x, residual, gamma, table, matrix)
    assert_close(total, x + residual)
    assert_close(y, oracle.rms_norm(x + residual, gamma, 0.25))
    assert_close(turned, oracle.rotary(x, table, table, "interleave"))


@pytest.mark.compiles
def test_torchair_turns_interleaved_rotary_into_the_half_mode():
    inputs = [torch.randn(1, 1, 3, 64) for _ in range(3)]
    y = GE.compile(lambda *inputs: ops.npu_rotary_mul(*inputs, "interleave"))(*inputs)
    assert_close(y, oracle.rotary(*inputs, "half"))


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("head_size", "table_dtype", "message"), [(32, FLOAT, "64 must divide"), (64, HALF, "of r1")]
)
def test_ge_refuses_rotary_inputs_that_eager_takes(head_size, table_dtype, message):
    x, table = ones(1, 1, 3, head_size), ones(1, 1, 3, head_size, dtype=table_dtype)
    with pytest.raises(RuntimeError, match=message):
        GE.compile(lambda x, table: ops.npu_rotary_mul(x, table, table))(x, table)


@pytest.mark.long
@pytest.mark.processes
def test_interleaved_rotary_trains_under_ge_on_a_950():
    """torchair chooses other GE ops for that chip."""
    code = """
        from torch_npu_ext import sim
        sim.enable()
        import torch
        from harness import GE, assert_close, assert_same_gradients
        from language_oracle import leaves, rotary

        inputs = leaves((2, 3, 5, 6), (1, 1, 5, 6), (1, 1, 5, 6))
        turn = GE.compile(lambda *inputs: torch.ops.npu.npu_rotary_mul(*inputs, "interleave"))
        with sim.counters() as counted:
            y, expected = turn(*inputs), rotary(*inputs, "interleave")
            assert_close(y, expected)
            assert_same_gradients([y], [expected], inputs)
        print(*counted.launches)
    """
    launched = run_python(code, TORCH_NPU_EXT_SIM_CHIP="950").stdout.split()
    assert {"ge::RotaryPositionEmbedding", "ge::RotaryPositionEmbeddingGrad"} <= set(launched)
