"""Products of bfloat16 pairs: on this processor if it has them, and on an emulated Arm."""

import math

import pytest
import torch
from emulation import Emulated
from harness import CPP, PORTABLE, assert_close, causal, check, make_qkv, require_compilers, run
from oracle import reference
from torch.nn.functional import scaled_dot_product_attention as sdpa

from torch_npu_ext.cpu.call_layout import KernelSpec
from torch_npu_ext.cpu.source import render_source
from torch_npu_ext.jit.toolchain import Toolchain, host_instruction_set
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.mods.tracer import trace

BF16 = torch.bfloat16
ARM = "aarch64-linux-gnu-g++"


@pytest.fixture(scope="module")
def emulated_arm(tmp_path_factory):
    cross = Toolchain((ARM, "-static"), "", "neon_bf16")
    return Emulated(tmp_path_factory.mktemp("arm"), cross, ["qemu-aarch64", "-cpu", "max"])


@pytest.fixture(params=["host", pytest.param("arm", marks=pytest.mark.other_compilers)])
def attend(request, monkeypatch):
    """A host without the instructions must pass too. The emulator needs a call with gradients."""
    if request.param == "arm":
        require_compilers(ARM, "qemu-aarch64")
        request.getfixturevalue("emulated_arm").install(monkeypatch)
    return CPP.attention()


def between(first, end):
    return lambda b, h, i, j: (j >= first) & (j < end)


def with_gradients(attend, qkv, grad_out):
    out = attend(*qkv)
    return [out.detach(), *torch.autograd.grad(out, qkv, grad_out.to(out.dtype))]


@pytest.mark.parametrize(("length", "depth", "spread"), [(300, 64, 1), (200, 80, 3), (77, 33, 8)])
def test_the_error_is_within_twice_that_of_sdpa(attend, length, depth, spread):
    query, key, value = make_qkv(length, depth=depth, dtype=BF16)
    qkv, grad_out = [spread * query, key, value], torch.randn_like(value)
    wide = [t.double() for t in qkv]
    right = with_gradients(lambda *t: reference(*t, None, causal)[0], wide, grad_out)
    ours = with_gradients(lambda *t: attend(*t, mask_mod=causal), qkv, grad_out)
    theirs = with_gradients(lambda *t: sdpa(*t, is_causal=True), qkv, grad_out)
    for mine, peer, expected in zip(ours, theirs, right, strict=True):
        for order in (2, math.inf):
            assert (mine - expected).norm(order) <= 2 * (peer - expected).norm(order)


@pytest.mark.parametrize(
    ("lengths", "depth", "value_depth"),
    [((9, 1), 1, 1), ((13, 131), 7, 70), ((199, 257), 96, 5), ((2, 140), 33, 16)],
)
def test_odd_sizes_and_strides(attend, lengths, depth, value_depth):
    sizes = {"heads": 4, "kv_heads": 2, "depth": depth, "value_depth": value_depth}
    qkv = make_qkv(*lengths, **sizes, dtype=BF16)
    for inputs in (qkv, [t.mT.contiguous().mT for t in qkv]):
        check(attend, inputs, None, causal, enable_gqa=True, scale=0.3)


@pytest.mark.parametrize(("first", "end"), [(3, 200), (4, 201), (127, 129), (5, 6)])
def test_a_hidden_key_may_hold_nan_beside_a_visible_one(attend, first, end):
    query, key, value = clean = make_qkv(20, 260, depth=24, dtype=BF16)
    is_unused = ~between(first, end)(0, 0, 0, torch.arange(260))[:, None]
    dirty = [query, key.masked_fill(is_unused, math.nan), value.masked_fill(is_unused, math.nan)]
    grad_out = torch.randn_like(query)
    ours = with_gradients(lambda *t: attend(*t, mask_mod=between(first, end)), dirty, grad_out)
    right = with_gradients(lambda *t: reference(*t, None, between(first, end))[0], clean, grad_out)
    for mine, expected in zip(ours, right, strict=True):
        assert_close(mine, expected)


def test_backward_finds_the_weights_of_forward_even_at_huge_scores(attend):
    query, key, value = make_qkv(30, 256, depth=64, dtype=BF16)
    out = attend(1e4 * query, 1e4 * key, value, mask_mod=between(0, 256), scale=0.3)
    (grad_value,) = torch.autograd.grad(out.sum(), value)
    assert torch.equal(grad_value.sum(2, dtype=torch.float32), torch.full((1, 2, 64), 30.0))


def test_dropout_drops_the_same_weights_as_in_float32(attend):
    qkv, results = make_qkv(41, 150, depth=24, dtype=BF16), []
    grad_out = torch.randn_like(qkv[0])
    for route, inputs in ((attend, qkv), (PORTABLE.attention(), [t.float() for t in qkv])):
        torch.manual_seed(1)
        out = route(*inputs, dropout_p=0.3)
        results.append([out, *torch.autograd.grad(out, inputs, grad_out.to(out.dtype))])
    for mine, expected in zip(*results, strict=True):
        assert_close(mine, expected.double())


@pytest.mark.other_compilers
@pytest.mark.parametrize(
    ("compiler", "instruction_set", "instruction"),
    [
        ("g++", "avx512_bf16", "vdpbf16ps"),
        ("clang++", "avx512_bf16", "vdpbf16ps"),
        ("clang++ --target=aarch64-linux-gnu", "neon_bf16", "bfdot"),
    ],
)
def test_the_kernels_hold_the_instruction(compiler, instruction_set, instruction, tmp_path):
    is_arm = instruction_set == "neon_bf16"
    if not is_arm and host_instruction_set().startswith("neon"):
        pytest.skip("needs an x86-64 host")
    disassembler = "aarch64-linux-gnu-objdump" if is_arm else "objdump"
    require_compilers(compiler.split()[0], disassembler)
    program = parse(trace(None, None, torch.float32, torch.device("cpu"))[0])
    source, library = tmp_path / "kernel.cpp", tmp_path / "kernel.so"
    for kind in ("forward", "backward"):
        source.write_text(render_source(KernelSpec(kind, program, "bfloat16", True)))
        Toolchain(tuple(compiler.split()), "", instruction_set).build_library(source, library)
        assert instruction in run(disassembler, "-d", library).stdout
