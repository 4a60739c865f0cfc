"""The exchange's C++ on its own. An x86 host hides a missing barrier, even under QEMU."""

import re
import subprocess
from pathlib import Path

import afd_oracle as oracle
import pytest
import torch
from harness import require_compilers, run

from torch_npu_ext.afd_runtime.cpu.library import EXTRA_FLAGS, render_source
from torch_npu_ext.jit.toolchain import Toolchain


def build(folder, compiler, instruction_set, source, driver_name="exchange.cpp"):
    require_compilers(compiler[0])
    program = folder / "exchange"
    driver = Path(__file__).with_name(driver_name).read_text()
    program.with_suffix(".cpp").write_text(source + driver)
    flags = Toolchain(compiler, "", instruction_set, EXTRA_FLAGS).flags
    run(*compiler, *flags, program.with_suffix(".cpp"), "-o", program)
    return program


@pytest.mark.other_compilers
@pytest.mark.parametrize("weakened", [None, "__ATOMIC_ACQUIRE", "__ATOMIC_RELEASE"])
def test_thread_sanitizer_finds_a_race_only_if_an_ordering_is_weakened(weakened, tmp_path):
    require_compilers("setarch")
    source = render_source().replace(weakened, "__ATOMIC_RELAXED") if weakened else render_source()
    program = build(tmp_path, ("g++", "-fsanitize=thread"), "baseline", source)
    # The sanitizer cannot start under the address randomisation of recent kernels.
    options = {"status": 66 if weakened else 0, "TSAN_OPTIONS": "halt_on_error=1 symbolize=0"}
    done = run("setarch", "-R", program, **options)
    assert "data race" in done.stderr if weakened else done.stdout == "right\n"


@pytest.mark.other_compilers
def test_aarch64_has_its_barriers_and_exchanges_between_processes(tmp_path):
    require_compilers("qemu-aarch64", "aarch64-linux-gnu-objdump")
    program = build(tmp_path, ("aarch64-linux-gnu-g++", "-static"), "neon", render_source())
    assert run("qemu-aarch64", program, "processes").stdout == "right\n"
    for kernel in ("schedule_attention", "schedule_ffn"):
        code = run("aarch64-linux-gnu-objdump", f"--disassemble={kernel}", program).stdout
        assert set(re.findall(r"\b(?:ldar|stlr)\b", code)) == {"ldar", "stlr"}
    for kernel in ("write_tokens", "write_results", "replay_parcel", "combine_tokens"):
        assert "stlr" in run("aarch64-linux-gnu-objdump", f"--disassemble={kernel}", program).stdout


@pytest.mark.quick
@pytest.mark.other_compilers
def test_clang_builds_it_too(tmp_path):
    program = build(tmp_path, ("clang++",), "baseline", render_source())
    assert run(program, "processes").stdout == "right\n"


@pytest.mark.other_compilers
@pytest.mark.parametrize(
    ("runner", "compiler", "instruction_set"),
    [
        (["qemu-aarch64"], ("aarch64-linux-gnu-g++", "-static"), "neon"),
        ([], ("clang++", "-march=native"), "baseline"),  # which could fuse a multiply and an add
    ],
    ids=["neon", "clang"],
)
def test_other_targets_quantise_and_combine_to_the_same_bits(
    runner, compiler, instruction_set, tmp_path
):
    require_compilers(*runner)
    program = build(tmp_path, compiler, instruction_set, render_source(), "rows.cpp")
    random, given, expected = torch.Generator().manual_seed(0), [], []
    for dtype in oracle.HALVES:
        rows = oracle.awkward(1, 9, 7171, dtype=dtype, random=random)
        weights = oracle.awkward(1, 8, dtype=torch.float32, random=random)
        values, scale = oracle.quantised(rows[0, 0])
        given += map(oracle.as_bytes, (rows, weights))
        expected += [oracle.as_bytes(oracle.combined(rows, weights)), values, scale]
    given, expected = (b"".join(part.tobytes() for part in parts) for parts in (given, expected))
    done = subprocess.run([*runner, program], input=given, capture_output=True, check=True)
    assert done.stdout == expected
