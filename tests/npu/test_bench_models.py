"""`bench models` on `npu`."""

import re

import pytest
import torch
from models_harness import invoke, only, rows, shrink, steppers, steps_with_and_without_profiler

from torch_npu_ext.bench.models import worker

__all__ = ["steppers"]
pytestmark = pytest.mark.usefixtures("npu", "steppers")


@pytest.mark.quick
@pytest.mark.compiles
def test_the_profiler_changes_neither_the_steps_nor_the_weights(steppers):
    runs = steps_with_and_without_profiler(steppers, "--devices npu --backend aot_eager", 4)
    assert [(calls, updates) for calls, updates, _ in runs] == [(4, 4)] * 8
    weights = [weight for *_, weight in runs]
    assert all(map(torch.equal, weights[:4], weights[4:]))


@pytest.mark.compiles
def test_a_wrong_backend_fails_on_the_device():
    flags = "--accuracy --training --iterations 1 --backend wrong_backward"
    assert "fail_accuracy" in invoke(flags, only("Tiny"), status=1)


@pytest.mark.quick
@pytest.mark.compiles
def test_a_reference_with_other_random_numbers_is_not_trusted():
    flags = "--accuracy --training --iterations 1 --backend negating"
    assert "drew random numbers" in invoke(flags, only("Dropout"), status=1)


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_a_built_in_model_trains_under_torchair_with_its_tweaks(monkeypatch, name):
    shrink(monkeypatch, name)
    invoke(f"--accuracy --training --iterations 2 --backend npu --only {name}")
    assert rows("details_accuracy_npu.csv")[0]["backend"] == "torchair"


@pytest.mark.compiles
def test_torchairs_batch_norm_is_caught_without_its_tweak(monkeypatch):
    shrink(monkeypatch, "resnet")
    monkeypatch.setattr(worker, "SHIPPED", ())
    invoke("--accuracy --training --iterations 1 --backend npu --only resnet", status=1)
    assert rows("accuracy_npu.csv")[0]["accuracy"] == "fail_accuracy"


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.simulator
def test_the_simulator_gives_counts_and_no_times_and_says_what_ran():
    output = invoke("--performance --inference", only("Tiny"))
    (row,), (details,) = rows("speedup_inductor.csv"), rows("details_speedup_inductor.csv")
    assert row["dev"] == "npu-sim"
    assert row["speedup"] == row["abs_latency"] == row["compilation_latency"] == ""
    assert details["backend"] == "inductor: simulated ATen ops"
    assert int(details["eager_launches"]) == 3  # add_, linear and tanh
    assert int(details["dynamo_launches"]) > 0
    assert "SIMULATED" in output
    assert not re.search(r"\bms\b", output)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--npu-backend dvm", "the simulator cannot run"),
        ("--npu-backend mlir", "Install torch-mlir"),
        ("--chart c.png", "the simulator has no times"),
    ],
)
def test_the_simulator_refuses_what_it_cannot_do(flags, message):
    assert message in invoke(f"--performance --inference {flags}", only("Tiny"), status=2)


@pytest.mark.compiles
def test_torchair_compiles_a_whole_training_step(steppers):
    invoke("--performance --training --backend npu --repeat 1", only("Tiny"))
    eager, compiled = (run.model.linear.weight.cpu() for run in steppers)
    torch.testing.assert_close(compiled, eager)
