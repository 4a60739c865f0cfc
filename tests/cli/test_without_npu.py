"""The commands that can use an NPU, on a machine that has none."""

import pytest
from click.testing import CliRunner

from torch_npu_ext.check import device as npu
from torch_npu_ext.check import routes
from torch_npu_ext.cli.main import main
from torch_npu_ext.sim import start


def invoke(command, status):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


@pytest.fixture(autouse=True)
def _no_npu(monkeypatch):
    monkeypatch.setattr(npu, "why_absent", lambda: "CANN finds no device")
    monkeypatch.setattr(start, "obstacle", lambda: "a real CANN is present")
    monkeypatch.setattr(start, "enable", lambda: pytest.fail("it started the simulator"))
    monkeypatch.setattr(routes, "CASES", routes.CASES[:1])


def test_check_covers_the_cpu_and_says_how_to_check_the_simulator():
    text = invoke("doctor --check", 0)
    assert "4 ok, 0 failed, 0 not run. No NPU was checked: CANN finds no device" in text
    assert "npu-ext sim -m torch_npu_ext doctor --check" in text


def test_check_fails_on_a_wrong_gradient_and_leaves_out_cpp_without_a_compiler(monkeypatch):
    right = routes.flex_attention

    def doubles_dq(query, *rest, **options):
        return right(2 * query - query.detach(), *rest, **options)

    monkeypatch.setattr(routes, "flex_attention", doubles_dq)
    monkeypatch.setenv("CXX", "no-such-compiler")
    text = invoke("doctor --check", 1)
    assert "cpp, eager: causal - not run There is no working C++ compiler" in text
    assert "MISMATCH dq is off by 1.0e+00" in text
    assert "1 ok, 1 failed, 2 not run" in text


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("demo --device npu", 1, "the simulator cannot start: a real CANN is present"),
        ("demo --device npu --no-model", 2, "Leave out --no-model"),
        ("bench attention --device npu", 1, "there is no NPU (CANN finds no device)"),
        ("bench attention --device npu --phase first_call", 2, "Leave out --device npu"),
        ("bench attention --mode torchair", 2, "Add --device npu"),
        ("bench attention --mask torch", 2, "Add --device npu"),
    ],
)
def test_a_refusal_names_its_cause(command, status, message):
    assert message in invoke(command, status)
