import sys

import pytest
import torch
from click.testing import CliRunner
from harness import run, skip_outside_ci

from torch_npu_ext.cli.main import main
from torch_npu_ext.jit.cache import cache_folder
from torch_npu_ext.jit.toolchain import host_toolchain


def invoke(*arguments, status=0):
    result = CliRunner().invoke(
        main, [str(argument) for argument in arguments], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result


@pytest.mark.quick
@pytest.mark.processes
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


@pytest.mark.quick
@pytest.mark.processes
def test_the_demo_succeeds_without_a_network(tmp_path):
    # The tests of the installs run its first part.
    code = "from torch_npu_ext.cli import demo; demo.steps.compare_variants = list; demo.demo()"
    done = run(sys.executable, "-c", code, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert "could not be downloaded" in done.stdout


@pytest.fixture
def only_the_model(monkeypatch):
    monkeypatch.setattr("torch_npu_ext.bench.attention.demo.compare_variants", lambda: None)


def test_the_demo_generates_text(only_the_model):
    text = invoke(
        "demo", "--prompt", "What is the capital of France?", "--max-new-tokens", 10
    ).stdout
    if "could not be downloaded" in text:
        skip_outside_ci(text)
    assert "Paris" in text


def test_the_demo_fails_on_a_folder_that_holds_no_model(only_the_model, tmp_path):
    assert "cannot load --model" in invoke("demo", "--model", tmp_path, status=1).stderr
