"""The verdicts of `bench models --accuracy`, its profiler, and `--performance`."""

import json
import re
from pathlib import Path

import pytest
import torch
from models_harness import invoke, only, rows, steppers, steps_with_and_without_profiler

from torch_npu_ext.bench.models import accuracy, profiling
from torch_npu_ext.bench.models.stepping import Stepper

__all__ = ["steppers"]
pytestmark = pytest.mark.usefixtures("steppers")
DYNAMO_COLUMNS = "calls_captured,unique_graphs,graph_breaks,unique_graph_breaks"


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("model", "flags", "status", "words"),
    [
        ("Tiny", "--train --backend aot_eager", "pass_accuracy", "aot_eager"),
        ("Dropout", "--train --backend eager", "pass_accuracy", ""),
        ("Tiny", "--inference --backend one_percent_off", "fail_accuracy", "prediction differs"),
        ("Tiny", "--train --backend wrong_backward", "fail_accuracy", "gradient of linear.weight"),
        ("Tiny", "--inference --backend reshaping", "fail_accuracy", "[1, 3, 4]"),
        ("Tiny", "--inference --cosine --backend widening", "fail_accuracy", "float64"),
        ("Tiny", "--inference --cosine --backend one_percent_off", "pass_accuracy", ""),
        ("Float32Only", "--inference --backend one_percent_off", "pass_accuracy", "by cosine"),
        ("Float32Only", "--inference --backend negating", "fail_accuracy", "by cosine"),
        ("NotANumber", "--inference --backend eager", "pass_accuracy", ""),
        ("NotANumber", "--inference --float32 --backend eager", "eager_two_runs_differ", "NaN"),
        ("Masked", "--inference --backend one_percent_off", "fail_accuracy", "prediction differs"),
        ("Unrepeatable", "--inference --backend eager", "eager_two_runs_differ", "differs"),
        ("ReturnsNothing", "--inference --backend eager", "eager_1st_run_fail", "nothing to"),
        ("Tiny", "--inference --backend broken", "fail_to_run", "no kernel"),
        ("Tini", "--inference --backend eager", "infra_error", "nearest are: Tiny"),
        ("NoInputs", "--inference --backend eager", "infra_error", "no get_example_inputs()"),
    ],
)
def test_each_verdict_and_its_exit_status(model, flags, status, words):
    failed = status != "pass_accuracy"
    output = invoke(f"--accuracy --iterations 2 --output a.csv {flags}", only(model), status=failed)
    assert [row["accuracy"] for row in rows("a.csv")] == [status]
    assert words in output


@pytest.mark.parametrize(
    ("run", "error", "status"),
    [
        (1, RuntimeError("no"), "eager_1st_run_fail"),
        (1, torch.OutOfMemoryError(), "eager_1st_run_OOM"),
        (2, RuntimeError("no"), "eager_2nd_run_fail"),
        (2, RuntimeError("DefaultCPUAllocator: can't allocate memory"), "eager_2nd_run_OOM"),
        (3, RuntimeError("NPU out of memory"), "OOM"),
    ],
)
def test_a_failure_is_put_down_to_its_run(steppers, monkeypatch, run, error, status):
    usual = Stepper.step

    def step(self):
        if steppers.index(self) == run:
            raise error
        return usual(self)

    monkeypatch.setattr(Stepper, "step", step)
    invoke("--accuracy --inference --iterations 1 --backend eager", only("Tiny"), status=1)
    assert rows("accuracy_eager.csv")[0]["accuracy"] == status


def test_a_run_that_compiled_nothing_does_not_pass(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    output = invoke("--accuracy --inference --iterations 1 --backend eager", only("Tiny"), status=1)
    assert "fail_to_run: RuntimeError: Dynamo captured no graph" in output


@pytest.mark.compiles
def test_training_compares_every_kind_of_result(monkeypatch):
    compared = []
    monkeypatch.setattr(accuracy, "_difference", lambda eager, *_: compared.extend(eager) or "")
    invoke("--accuracy --training --iterations 1 --backend eager", only("Tiny"))
    kinds = {"prediction", "loss", "gradient of linear.bias", "gradient of input 0"}
    assert set(compared) >= kinds | {"parameter linear.weight", "buffer calls"}
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("flag", "weights", "output"),
    [("--float16", torch.float16, torch.float16), ("--amp", torch.float32, torch.bfloat16)],
)
def test_precision_flags_leave_the_reference_in_float64(steppers, flag, weights, output):
    invoke(f"--accuracy --inference --iterations 1 --backend eager {flag}", only("Tiny"))
    found = [(run.model.linear.weight.dtype, run.step()[0].dtype) for run in steppers]
    assert found == [(torch.float64, torch.float64), *[(weights, output)] * 3]


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("flags", "dynamic"),
    [
        ("", [False, False]),
        ("--dynamic-shapes", [True, True]),
        ("--dynamic-shapes --dynamic-batch-only", [True, False]),
    ],
)
def test_the_dynamic_flags_pick_the_axes(tmp_path, flags, dynamic):
    (tmp_path / "shapes.py").write_text(
        "import torch\n"
        "class Shapes(torch.nn.Module):\n"
        "    def get_example_inputs(self): return {'x': torch.ones(3, 5)}\n"
        "    def forward(self, x): return x + 1\n"
        "def show(graph, inputs):\n"
        "    x = graph.graph.output_node().args[0][0].meta['example_value']\n"
        "    print([isinstance(size, torch.SymInt) for size in x.shape])\n"
        "    return graph\n"
        f"torch._dynamo.register_backend(show, name='{tmp_path.name}')\n"
    )
    common = f"--accuracy --inference --iterations 1 --backend {tmp_path.name}"
    assert str(dynamic) in invoke(f"{common} {flags} --only path:shapes.py,class:Shapes")


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.filterwarnings("ignore:Profiler won't be using warmup")
@pytest.mark.parametrize(("n", "recorded"), [(2, 1), (14, 3)])
def test_every_run_takes_n_steps_with_and_without_the_profiler(steppers, n, recorded):
    runs = steps_with_and_without_profiler(steppers, "--backend eager", n)
    assert [(calls, updates) for calls, updates, _ in runs] == [(n, 0)] * 8  # no optimizer on a CPU
    for name in ("eager", "compile"):
        (trace,) = Path("profile/Tiny", name).iterdir()
        names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
        assert names.count("aten::tanh") == recorded


def test_the_profilers_schedule_fills_the_steps_after_the_first():
    assert profiling.schedule(50) == {"wait": 0, "warmup": 10, "active": 39, "repeat": 1}
    assert profiling.schedule(5) == {"wait": 0, "warmup": 3, "active": 1, "repeat": 1}


@pytest.mark.compiles
def test_timed_runs_print_each_step_and_the_mean_of_the_middle():
    output = invoke("--accuracy --inference --iterations 3 --backend eager", only("Tiny"))
    assert len(re.findall(r"step \d: [\d.]+ ms", output)) == 6
    assert len(re.findall(r"avg step time: [\d.]+ ms", output)) == 2
    assert accuracy.steady_mean([99, 99, 99, 1, 2, 3, 4, 5, 99, 99]) == 3
    header, row = Path("accuracy_eager.csv").read_text().splitlines()
    assert header == f"dev,name,batch_size,accuracy,{DYNAMO_COLUMNS}"
    assert re.fullmatch(r"cpu,Tiny,3,pass_accuracy,\d+,1,0,0", row)


def test_performance_writes_upstreams_columns_a_table_and_a_chart(steppers):
    flags = "--performance --training --backend eager --repeat 3 --tag t --chart c.svg"
    output = invoke(flags, "--output-directory=out", only("Tiny"), only("Missing"), status=1)
    header, measured, failed = Path("out/speedup_eager.csv").read_text().splitlines()
    assert header == (
        "dev,name,batch_size,tag,speedup,abs_latency,compilation_latency,compression_ratio,"
        f"eager_peak_mem,dynamo_peak_mem,{DYNAMO_COLUMNS}"
    )
    assert re.fullmatch(r"cpu,Tiny,3,t(,-?\d+\.\d{6}){6}(,\d+){4}", measured)
    assert failed == "cpu,Missing,0,t" + ",0.000000" * 6 + ",0" * 4
    assert [int(run.model.calls) for run in steppers] == [5 + 1 + 3] * 2  # warm-up, memory, timed
    assert float(rows("out/speedup_eager_compilation_metrics.csv")[0]["_compile.compile_inner"])
    assert re.search(r"Tiny +measured +eager +3 +[\d.]+x", output)
    assert "infra_error" in Path("out/c.svg").read_text()


@pytest.mark.compiles
def test_speedup_is_the_ratio_of_medians_of_alternating_steps(monkeypatch):
    seconds = iter([1.0, 3.0, *[0.4, 0.1], *[9.0, 0.2], *[0.6, 0.3]])
    monkeypatch.setattr(
        "torch_npu_ext.bench.models.performance.seconds_per_call",
        lambda step, *_: step() and next(seconds),
    )
    invoke("--performance --inference --backend eager --repeat 3", only("Tiny"))
    (row,) = rows("speedup_eager.csv")
    figures = [row["speedup"], row["abs_latency"], row["compilation_latency"]]
    assert figures == ["3.000000", "200.000000", "10.000000"]


@pytest.mark.compiles
def test_peak_memory_on_the_cpu_is_what_tensors_hold(tmp_path):
    (tmp_path / "large.py").write_text(
        "import torch\n"
        "class Large(torch.nn.Module):\n"
        "    def get_example_inputs(self): return torch.ones(250_000)\n"
        "    def forward(self, x): return x + 1 + 1 + 1\n"
    )
    invoke("--performance --inference --backend eager --repeat 1 --only path:large.py,class:Large")
    # The input and two results, of 1 MB each.
    assert rows("speedup_eager.csv")[0]["eager_peak_mem"] == "0.003000"
