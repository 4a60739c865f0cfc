"""The choice among torch_npu's Inductor backends, and tweaks."""

import dataclasses
import importlib.util
from pathlib import Path

import pytest
import torch._dynamo
from harness import ROOT
from models_harness import invoke, only, steppers

from torch_npu_ext.bench.models import compiling, npu_backends, tweak
from torch_npu_ext.bench.models.job import BadRequest, Job, Outcome, Settings, Source
from torch_npu_ext.bench.models.tweaks import Run, applied, tweaks_in

__all__ = ["steppers"]
NPU = Settings(device="npu")
MODEL = Source("pretrained", "org/model", model_type="t5")
BACKEND, AKG = "TORCHINDUCTOR_NPU_BACKEND", "TORCHINDUCTOR_USE_AKG"
MFUSION = "TORCHINDUCTOR_ENABLE_MFUSION"


def make_run(npu_backend):
    return Run(MODEL.name, "npu", "inductor", npu_backend, training=True)


def install(monkeypatch, *modules):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name in modules)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("mlir", {BACKEND: "mlir"}),
        ("dvm", {BACKEND: "dvm"}),
        ("akg", {BACKEND: "mlir", AKG: "1"}),
        ("triton", {BACKEND: "default"}),
        ("triton_experimental", {BACKEND: "triton_experimental"}),
        ("default", {BACKEND: "dvm"}),
    ],
)
def test_each_backend_sets_its_variables_and_clears_the_inherited(monkeypatch, flag, expected):
    install(monkeypatch, "torch_mlir", "akg", "triton")
    job = Job(MODEL, NPU, npu_backends.choose(flag, {}, MODEL.name, NPU))
    inherited = {BACKEND: "ascendc", AKG: "1", MFUSION: "1", "HOME": "/h"}
    assert npu_backends.environment_for(job, inherited) == {**expected, "HOME": "/h"}


@pytest.mark.parametrize(
    ("backend", "expected"), [("inductor", {BACKEND: "dvm", MFUSION: "1"}), ("npu", {})]
)
def test_the_variables_are_only_for_inductor(backend, expected):
    settings = dataclasses.replace(NPU, backend=backend, mfusion=True)
    job = Job(MODEL, settings, npu_backends.choose("dvm", {}, MODEL.name, settings))
    assert npu_backends.environment_for(job, {}) == expected


@pytest.mark.parametrize(
    ("flag", "message"),
    [("akg", "Install akg"), ("triton", "Install triton-ascend"), ("default", "table's akg for m")],
)
def test_a_missing_compiler_is_an_error(monkeypatch, flag, message):
    install(monkeypatch, "torch_mlir")
    with pytest.raises(BadRequest, match=message):
        npu_backends.choose(flag, {"m": "akg"}, "m", NPU)


def test_another_backend_than_the_one_asked_for_fails_and_is_named(monkeypatch):
    scheduler = type("NpuMlirScheduling", (), {})
    monkeypatch.setattr(
        "torch._inductor.codegen.common.get_scheduling_for_device", lambda _: scheduler
    )
    monkeypatch.setitem(torch._dynamo.utils.counters["stats"], "unique_graphs", 1)
    outcome = Outcome("m")
    with pytest.raises(RuntimeError, match="ran mlir in place of akg"):
        compiling.record_compilation(Job(MODEL, NPU, "akg"), make_run("akg"), outcome)
    assert outcome.backend == "inductor: mlir, reduce-overhead"


def test_the_shipped_table_claims_no_winners():
    assert npu_backends.read_table(npu_backends.SHIPPED_TABLE) == {}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_may_have_a_bom_and_crlf(tmp_path, monkeypatch, encoding):
    install(monkeypatch, "torch_mlir")
    (tmp_path / "t.json").write_bytes('{\r\n "bert": "mlir"\r\n}\r\n'.encode(encoding))
    table = npu_backends.read_table(tmp_path / "t.json")
    chosen = [npu_backends.choose("default", table, name, NPU) for name in ("bert", "t5")]
    assert chosen == ["mlir", "dvm"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"bert": "mlir"\n"t5": "dvm"}', "line 2"),
        (b"", "cannot be read as JSON"),
        (b'{"\xe9": "dvm"}', "cannot be read as JSON"),
        (b'["mlir"]', "holds a list"),
        (b'{"bert": "default"}', "'bert' has the unknown backend 'default'"),
        (b'{"bert": ["dvm"]}', "unknown backend"),
        (b'{"bert": "mlir", "bert": "dvm"}', "listed twice"),
    ],
)
def test_a_malformed_table_says_what_is_wrong(steppers, content, message):
    Path("t.json").write_bytes(content)
    assert message in invoke("--accuracy --inference --npu-backend-config t.json", status=2)


@pytest.mark.parametrize(
    ("changes", "mode"),
    [
        ({}, "reduce-overhead"),
        ({"aclgraph_mode": "max-autotune"}, "max-autotune"),
        ({"aclgraph_mode": None}, None),
        ({"dynamic": "all"}, None),
        ({"dynamic": "batch"}, None),
        ({"backend": "npu"}, None),
    ],
)
def test_the_flags_decide_on_aclgraph(changes, mode):
    assert compiling.compile_mode(dataclasses.replace(NPU, **changes), make_run("dvm")) == mode


def test_an_aclgraph_opt_out_sees_the_backend_that_default_resolved_to():
    @tweak(models="org/model", backends="dvm")
    def no_capture(run):
        run.aclgraph = False
        yield

    run = make_run(npu_backends.choose("default", {}, MODEL.name, NPU))
    with applied([no_capture], MODEL, run):
        assert compiling.compile_mode(NPU, run) is None


def logging_tweak(log, name, **options):
    def function(_run):
        log.append(name)
        yield
        log.append(f"undo {name}")

    function.__name__ = name
    return tweak(**options)(function)


def test_tweaks_stack_and_are_undone_in_reverse_after_a_failure():
    log = []
    tweaks = [
        logging_tweak(log, "a", models=["org/model"]),
        logging_tweak(log, "other_model", models=["bert"]),
        logging_tweak(log, "other_backend", backends=["npu"]),
        logging_tweak(log, "b", models=["t5"], touches=["decompositions"]),
    ]
    with pytest.raises(KeyError), applied(tweaks, MODEL, make_run("dvm")):
        raise KeyError
    assert log == ["a", "b", "undo b", "undo a"]


def test_triton_experimental_skips_what_it_ignores_or_depends_on(capsys):
    log = []
    tweaks = [
        logging_tweak(log, name, touches=name) for name in ("ascend_npu_ir", "decompositions")
    ]
    with applied([*tweaks, logging_tweak(log, "needed")], MODEL, make_run("triton_experimental")):
        assert log == ["needed"]
    notices = capsys.readouterr().out
    assert "Skipping tweak ascend_npu_ir: triton_experimental ignores" in notices
    assert "Skipping tweak decompositions: triton_experimental depends on" in notices


def test_mistakes_in_a_tweak_are_named(tmp_path):
    with pytest.raises(ValueError, match="touches has"):
        tweak(touches=["decomposition"])
    with pytest.raises(TypeError, match="has no yield"):
        tweak()(lambda run: None)
    with pytest.raises(AttributeError, match="tolerence"):
        make_run("dvm").tolerence = 1
    (tmp_path / "empty.py").touch()
    with pytest.raises(BadRequest, match="defines no tweak"):
        tweaks_in(tmp_path / "empty.py")


@pytest.mark.compiles
def test_a_users_tweak_reaches_the_run(steppers):
    Path("mine.py").write_bytes(
        "from torch_npu_ext.bench.models import tweak\r\n"
        "@tweak(models='Tiny')\r\n"
        "def lenient(run):\r\n"
        "    run.tolerance = 0.1\r\n"
        "    yield\r\n".encode("utf-8-sig")
    )
    flags = "--accuracy --inference --iterations 1 --backend one_percent_off --tweaks mine.py"
    assert "Applying tweak lenient" in invoke(flags, only("Tiny"))


def test_the_manuals_tweaks_load(tmp_path):
    manual = (ROOT / "docs" / "models.md").read_text()
    code = manual.split("## Tweaks")[1].split("```python\n")[1].split("```")[0]
    (tmp_path / "manual.py").write_text(code)
    run = make_run("dvm")
    with applied(tweaks_in(tmp_path / "manual.py"), MODEL, run):
        assert not run.aclgraph
