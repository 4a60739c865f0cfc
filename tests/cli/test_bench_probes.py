"""The loops that measure the machine's limits do the work that they are credited with."""

import platform
import re

import pytest
import torch
from harness import require_compilers, run

from torch_npu_ext.bench.attention import limits, probes
from torch_npu_ext.bench.timing import Timing
from torch_npu_ext.jit.toolchain import Toolchain, host_toolchain


@pytest.mark.parametrize("has_openmp", [True, False])
def test_every_task_takes_every_step_and_reads_every_number(has_openmp, monkeypatch):
    if not has_openmp:
        monkeypatch.setattr(probes, "openmp_entry", lambda: 0)
    loops = probes.Probes(host_toolchain())
    # The lanes start at 1 on average, and each step multiplies them by 1 + FACTOR.
    lanes = loops.flop_per_task / 2 / probes.STEPS
    expected = lanes * (1 + probes.FACTOR) ** probes.STEPS
    assert loops.multiply_add(5).tolist() == pytest.approx([expected] * 5, rel=1e-3)
    memory = torch.randint(4, (3, probes.FLOATS_PER_READ)).float()
    assert torch.equal(loops.read(memory), memory.sum(1))


@pytest.mark.parametrize(("sum_s", "read_s"), [(1, 2), (2, 1)])
def test_each_rate_comes_from_its_own_probe_and_memorys_from_the_faster(sum_s, read_s):
    seconds = {"matmul": 4, "sum": sum_s, "read": read_s, "peak": 8}
    found = limits.limits_of({name: Timing.of([s]) for name, s in seconds.items()}, 1, 1)
    flop = probes.Probes(host_toolchain()).flop_per_task * 100 * torch.get_num_threads()
    rates = (found.matmul_gflop_per_s, found.read_gb_per_s, found.peak_gflop_per_s)
    assert rates == pytest.approx((2 * 2048**3 / 4e9, 2**29 / 1e9, flop / 8e9))


@pytest.mark.other_compilers
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")
@pytest.mark.parametrize(
    ("compiler", "instruction_set", "register", "sums"),
    [
        *((name, "avx512", "%zmm", 24) for name in ("g++", "clang++")),
        *((name, "avx2", "%ymm", 12) for name in ("g++", "clang++")),
        ("aarch64-linux-gnu-g++", "neon", "v", 24),
    ],
)
def test_the_peaks_loop_is_independent_multiply_adds_in_registers(
    compiler, instruction_set, register, sums, tmp_path
):
    require_compilers(compiler)
    (tmp_path / "probes.cpp").write_text(probes.source())
    flags = Toolchain((), "", instruction_set).flags
    text = run(compiler, *flags, "-S", tmp_path / "probes.cpp", "-o", "-").stdout
    (loop,) = (block for block in re.split(r"\n\.L\w+:", text) if re.search("fmadd|fmla", block))
    loop = re.split(r"\n\s+(?:j[a-z]+|bne|b\.ne)\s", re.sub(r"# .*", "", loop))[0]
    assert not re.search(r"[(\[]", loop), "it touches memory"
    steps = re.findall(r"(?:fmadd|fmla).*", loop)
    assert len(steps) == sums
    # Each has a register of its own, and all share the factor.
    assert len(set(re.findall(rf"{register}\d+", " ".join(steps)))) == sums + 1
