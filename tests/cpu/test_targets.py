"""One source for every compiler and instruction set."""

import functools
import platform

import pytest
import torch
import varlen_oracle as ragged
from emulation import Emulated
from harness import CPP, assert_close, causal, check, make_qkv, require_compilers, run
from oracle import reference
from torch.nn.attention import flex_attention as torch_flex

import torch_npu_ext as ext
from torch_npu_ext.cpu import launch
from torch_npu_ext.cpu.call_layout import KernelSpec
from torch_npu_ext.cpu.source import render_source
from torch_npu_ext.jit import toolchain
from torch_npu_ext.jit.toolchain import Toolchain, host_instruction_set
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.mods.tracer import trace

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")


def exercise(dtype):
    """Forward, backward, decoding and mask building, with most kinds of operation."""
    torch.set_num_threads(3)
    learned = {"dtype": torch.promote_types(dtype, torch.float32), "requires_grad": True}
    table, scale = torch.randn(4, 2000, **learned), torch.tensor(0.8, **learned)
    ids, flags = torch.arange(2100) // 190, torch.arange(2100) % 11 != 0

    def score_mod(s, b, h, i, j):
        capped = (
            3 * torch.tanh(s * scale / 3)
            + table[h, (i - j) % 2000]
            + table[0, j * j % 7].exp().log1p()
        )
        return capped + torch.exp2(-h.double()) * ((j - i) // 50)

    def mask_mod(b, h, i, j):
        return ((ids[i] == ids[j]) | (j > 500)) & flags[j] & ((i * 0.7 + 600 > j) | (j > 2050))

    for lengths, depth in (((150, 270), 40), ((1, 900), 64)):
        qkv = make_qkv(*lengths, heads=4, kv_heads=2, depth=depth, dtype=dtype)
        check(CPP.attention(), qkv, score_mod, mask_mod, learned=[table, scale], enable_gqa=True)
    with pytest.raises(IndexError, match="index 2100 in dimension 0"):
        CPP.attention()(*make_qkv(1, 2200, dtype=dtype), score_mod, mask_mod=mask_mod)
    arguments = (mask_mod, None, None, 2100, 2100, "cpu", 10)
    ours, theirs = ext.create_block_mask(*arguments), torch_flex.create_block_mask(*arguments)
    assert torch.equal(ours.kv_indices, theirs.kv_indices)
    assert torch.equal(ours.full_kv_indices, theirs.full_kv_indices)


def exercise_ragged(dtype):
    """Pages with seams, splits of several heads, and a last page that ends its cache."""
    torch.set_num_threads(3)
    attend, lengths = ragged.attention(CPP), [(1, 1100), (0, 9), (30, 140), (3, 128), (2, 0)]
    for page_size, depth in ((16, 64), (5, 20)):
        pages = sum(-(-keys // page_size) for _, keys in lengths)
        sizes = {"page_size": page_size, "depth": depth, "pages": pages, "dtype": dtype}
        ragged.check(attend, ragged.paged(lengths, **sizes), window_size=(1000, 0))
    ragged.check(attend, ragged.packed(lengths, dtype=dtype), window_size=(1000, 0))


@pytest.fixture
def build_with(monkeypatch):
    def use(compiler, instruction_set):
        command = tuple(compiler.split())
        require_compilers(command[0])
        chosen = Toolchain(command, run(*command, "--version").stdout, instruction_set)
        monkeypatch.setattr(launch, "host_toolchain", lambda: chosen)
        monkeypatch.setattr(
            launch, "kernel_function", functools.cache(launch.kernel_function.__wrapped__)
        )

    return use


@pytest.mark.other_compilers
@pytest.mark.parametrize(
    ("compiler", "instruction_set", "dtype"),
    [
        ("clang++", host_instruction_set(), torch.float32),
        ("clang++", host_instruction_set(), torch.float64),
        ("clang++", "baseline", torch.float16),
        ("g++ -ffast-math", "baseline", torch.float32),
        ("g++", "baseline", torch.float64),
    ],
    ids=str,
)
def test_compilers_and_the_baseline(build_with, compiler, instruction_set, dtype):
    build_with(compiler, instruction_set)
    exercise(dtype)
    exercise_ragged(dtype)


@pytest.mark.other_compilers
@pytest.mark.quick
@pytest.mark.skipif("avx512" not in host_instruction_set(), reason="needs a host wider than AVX2")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_avx2_widens_16_bit_inputs(build_with, dtype):
    build_with("g++", "avx2")
    for length in (2, 50):
        check(CPP.attention(), make_qkv(length, 150, depth=24, dtype=dtype, grad=False))


def test_without_openmp(monkeypatch):
    monkeypatch.setattr(launch, "openmp_entry", lambda: 0)
    exercise(torch.float32)


@pytest.mark.other_compilers
def test_the_tile_shapes_of_avx512_on_any_host(build_with, monkeypatch):
    monkeypatch.setitem(toolchain.INSTRUCTION_SETS, "wide", ("-DVECTOR_BYTES=64",))
    build_with("clang++", "wide")
    exercise(torch.float32)


@pytest.mark.other_compilers
@on_x86
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_avx512_builds_with_its_own_registers(compiler, monkeypatch, tmp_path):
    require_compilers(compiler, "objdump")
    specs, real = set(), launch.kernel_function
    monkeypatch.setattr(launch, "kernel_function", lambda spec: specs.add(spec) or real(spec))
    exercise(torch.float32)
    assert {spec.kind for spec in specs} == {"forward", "backward", "classify"}
    source, library = tmp_path / "kernel.cpp", tmp_path / "kernel.so"
    for spec in specs:
        source.write_text(render_source(spec))
        Toolchain((compiler,), "", "avx512").build_library(source, library)
        assert "%zmm" in run("objdump", "-d", library).stdout


@pytest.mark.parametrize(
    ("machine", "capability", "cpuinfo", "chosen"),
    [
        ("x86_64", "AVX512", "flags\t\t: fma avx512f", "avx512"),
        ("x86_64", "AVX512", "flags\t\t: fma avx512_bf16 avx512f", "avx512_bf16"),
        ("x86_64", "AVX512", "flags\t\t: avx512_bf16 amx_bf16", "avx512"),
        ("x86_64", "AVX2", "flags\t\t: fma avx512_bf16", "avx2"),
        ("x86_64", "DEFAULT", "", "baseline"),
        ("aarch64", "SVE256", "Features\t: fp asimd svebf16", "neon"),
        ("aarch64", "DEFAULT", "Features\t: fp asimd i8mm bf16", "neon_bf16"),
        ("arm64", "DEFAULT", None, "neon"),
        ("ppc64le", "VSX", "", "baseline"),
    ],
)
def test_the_instruction_set_follows_the_host(
    machine, capability, cpuinfo, chosen, monkeypatch, tmp_path
):
    if cpuinfo is not None:
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\n{cpuinfo}\n")
    monkeypatch.setattr(toolchain, "_CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(toolchain, "processor_features", toolchain.processor_features.__wrapped__)
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: capability)
    assert host_instruction_set() == chosen


@pytest.mark.other_compilers
@pytest.mark.parametrize(
    ("compiler", "instruction_set", "emulator", "dtype"),
    [
        ("aarch64-linux-gnu-g++", "neon", ["qemu-aarch64"], torch.float32),
        ("aarch64-linux-gnu-g++", "neon", ["qemu-aarch64", "-cpu", "cortex-a72"], torch.bfloat16),
        ("aarch64-linux-gnu-g++", "neon_bf16", ["qemu-aarch64", "-cpu", "max"], torch.bfloat16),
        pytest.param(
            "g++", "baseline", ["qemu-x86_64", "-cpu", "qemu64"], torch.float32, marks=on_x86
        ),
    ],
    ids=["aarch64-float32", "aarch64-bfloat16", "aarch64-pairs", "x86-without-avx"],
)
def test_other_processors_under_qemu(
    compiler, instruction_set, emulator, dtype, monkeypatch, tmp_path
):
    require_compilers(compiler, emulator[0])
    emulated = Emulated(tmp_path, Toolchain((compiler, "-static"), "", instruction_set), emulator)
    emulated.install(monkeypatch)
    exercise(dtype)
    exercise_ragged(dtype)
    assert {spec.kind for spec in emulated.programs} == {"forward", "backward", "classify"}


@pytest.mark.other_compilers
def test_neon_widens_float16(monkeypatch, tmp_path):
    require_compilers("aarch64-linux-gnu-g++", "qemu-aarch64")
    cross = Toolchain(("aarch64-linux-gnu-g++", "-static"), "", "neon")
    Emulated(tmp_path, cross, ["qemu-aarch64"]).install(monkeypatch)
    # Without gradients the call would be a prepared one, whose memory does not reach the emulator.
    qkv = make_qkv(20, 150, depth=24, dtype=torch.float16)
    assert_close(CPP.attention()(*qkv), reference(*qkv)[0])


@pytest.mark.other_compilers
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.long_with("bfloat16")
def test_no_access_strays_outside_its_tensor(dtype, monkeypatch, tmp_path):
    require_compilers("g++")
    emulated = Emulated(
        tmp_path, Toolchain(("g++", "-fsanitize=address"), "", host_instruction_set())
    )
    emulated.install(monkeypatch)
    exercise(dtype)
    exercise_ragged(dtype)
    for lengths, depth in (((5, 1), 1), ((97, 129), 33), ((2, 130), 8)):
        check(CPP.attention(), make_qkv(*lengths, depth=depth, dtype=dtype), None, causal)


@pytest.mark.parametrize(
    ("written", "changed", "member"),
    [
        ("i64 q_block, kv_block;", "i64 kv_block, q_block;", "attention.q_block in ForwardCall"),
        ("View<Real, 3> row_sum;", "View<Real, 4> row_sum;", "row_sum in ForwardCall"),
        ("i64 position[4];", "i64 spare, position[4];", "position in Report"),
    ],
)
def test_a_struct_that_differs_from_pythons_does_not_build(written, changed, member, tmp_path):
    mods, _ = trace(None, None, torch.float32, torch.device("cpu"))
    source = render_source(KernelSpec("forward", parse(mods), "float32", True))
    (tmp_path / "kernel.cpp").write_text(source.replace(written, changed))
    with pytest.raises(toolchain.BuildFailed, match=f"Python has another place for {member}"):
        toolchain.host_toolchain().build_library(tmp_path / "kernel.cpp", tmp_path / "kernel.so")
