import csv
import json
import sys

import pytest
import torch
from click.testing import CliRunner
from harness import run, skip_outside_ci

from torch_npu_ext.bench import attention as bench
from torch_npu_ext.bench.timing import Timing, time_interleaved
from torch_npu_ext.cli.main import main
from torch_npu_ext.jit.cache import cache_folder
from torch_npu_ext.jit.toolchain import host_toolchain

SMALL = ["bench", "attention", "--length", "300", "--heads", "2", "--rounds", "2"]
COLUMNS_OF_FORMAT_1 = [
    "format_version",
    "variant",
    "phase",
    "implementation",
    "route",
    "median_ms",
    "lower_quartile_ms",
    "upper_quartile_ms",
    "error",
    "batch",
    "heads",
    "length",
    "head_dim",
    "dtype",
    "cpu",
    "instruction_set",
    "threads",
    "torch",
]


def invoke(*arguments, status=0):
    result = CliRunner().invoke(
        main, [str(argument) for argument in arguments], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result


def test_doctor():
    report = run(sys.executable, "-m", "torch_npu_ext", "doctor").stdout
    toolchain = host_toolchain()
    for fact in (
        torch.__version__,
        toolchain.version,
        toolchain.instruction_set,
        cache_folder(),
        "cpp",
    ):
        assert str(fact) in report


def test_doctor_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    report = invoke("doctor").stdout
    assert "Install g++" in report
    assert report.splitlines()[-1].split() == ["routes", "portable", "(any", "device)"]


def test_doctor_tries_the_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "true")  # answers --version, and builds nothing
    report = invoke("doctor").stdout
    assert "cannot build C++" in report
    assert "cpp (CPU)" not in report


def test_bench_writes_csv_with_all_three_implementations(tmp_path):
    options = ("--variant", "window", "--format", "csv", "--output", tmp_path / "out.csv")
    # torch's compiled flex needs Inductor's vectors, which the other tests go without.
    run(sys.executable, "-m", "torch_npu_ext", *SMALL, *options, TORCHINDUCTOR_VEC_ISA_OK="1")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert list(rows[0]) == COLUMNS_OF_FORMAT_1
    assert [row["implementation"] for row in rows] == ["npu_ext", "compiled_flex", "sdpa"]
    for row in rows:
        assert (
            0
            < float(row["lower_quartile_ms"])
            <= float(row["median_ms"])
            <= float(row["upper_quartile_ms"])
        )
        assert 0 < float(row["error"]) < 1e-5


def test_bench_trains_every_variant_and_writes_json():
    rows = json.loads(invoke(*SMALL, "--phase", "forward_backward", "--format", "json").stdout)
    by_peer = {
        peer: [r["variant"] for r in rows if r["implementation"] == peer]
        for peer in ("npu_ext", "sdpa")
    }
    assert by_peer["npu_ext"] == ["full", "causal", "window", "documents", "alibi", "softcap"]
    assert by_peer["sdpa"] == by_peer["npu_ext"][:-1]


def test_bench_does_not_time_a_wrong_result(monkeypatch):
    monkeypatch.setattr(
        bench, "flex_attention", lambda query, key, value, *mods: query + key + value
    )
    result = invoke(*SMALL, "--variant", "softcap", "--phase", "forward_backward", status=1)
    assert "npu_ext is off by" in result.stderr
    assert result.stdout == ""


def test_peers_take_turns():
    order = []
    timings = time_interleaved({name: lambda name=name: order.append(name) for name in "ab"}, 4)
    turns = [
        name for name, before in zip(order[2:], [None, *order[2:]], strict=False) if name != before
    ]
    assert turns == list("ababa")
    assert set(timings) == {"a", "b"}
    assert Timing.of([0.001, 0.002, 0.003, 0.004, 0.1]) == pytest.approx((3, 2, 4))


def test_the_demo_succeeds_without_a_network(tmp_path):
    # The tests of the installs run its first part.
    code = "from torch_npu_ext.cli import demo; demo._compare_variants = lambda: None; demo.demo()"
    done = run(sys.executable, "-c", code, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert "could not be downloaded" in done.stdout


@pytest.fixture
def only_the_model(monkeypatch):
    monkeypatch.setattr("torch_npu_ext.cli.demo._compare_variants", lambda: None)


def test_the_demo_generates_text(only_the_model):
    text = invoke(
        "demo", "--prompt", "What is the capital of France?", "--max-new-tokens", 10
    ).stdout
    if "could not be downloaded" in text:
        skip_outside_ci(text)
    assert "Paris" in text


def test_the_demo_fails_on_a_folder_that_holds_no_model(only_the_model, tmp_path):
    assert "cannot load --model" in invoke("demo", "--model", tmp_path, status=1).stderr
