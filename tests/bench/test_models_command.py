"""Flags, files and processes of `bench models`."""

import importlib.util
import os
import pickle
import sys
from pathlib import Path

import huggingface_hub
import pytest
from harness import run_python
from models_harness import TINY_MODELS, invoke, only, rows

from torch_npu_ext.bench.models import supervisor, worker
from torch_npu_ext.bench.models.job import Job, Outcome, Settings, Source
from torch_npu_ext.bench.models.results import ResultFiles, file_name_for

CHECK = "--accuracy --inference"


@pytest.fixture(autouse=True)
def _offline_in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--inference", "Pass --accuracy or --performance"),
        ("--accuracy", "Pass --training or --inference"),
        (f"{CHECK} --performance", "--accuracy and --performance conflict"),
        (f"{CHECK} --train", "--training and --inference conflict"),
        (f"{CHECK} --float16 --amp", "--float16 and --amp conflict"),
        (f"{CHECK} --enable-profiler --iterations 1", "no step to record"),
        ("--performance --inference --enable-profiler 1", "Use --accuracy"),
        (f"{CHECK} --chart c.png", "Use --performance"),
        ("--performance --inference --chart c.txt", "end the name with one of .png"),
        (f"{CHECK} --only lama", "Did you mean llama"),
        (f"{CHECK} --only .", "cannot read a model_type"),
        (f"{CHECK} --only path:x.py", "not of the form path:<file>,class:<Name>"),
        (f"{CHECK} --only path:x.py,class:X", "there is no file"),
        (f"{CHECK} --batch-size 2 TINY", "get_example_inputs() sets the batch"),
        (f"{CHECK} --backend inductr", "--backend inductr is unknown"),
        (f"{CHECK} --backend npu", "needs --devices npu"),
        (f"{CHECK} --npu-backend dvm", "cannot run on the CPU"),
        (f"{CHECK} --devices npu", "torch_npu is not installed"),
        (f"{CHECK} --npu-backend-config none.json", "does not exist"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(flags, message):
    model = [only("Tiny")] if "TINY" in flags else []
    assert message in invoke(flags.removesuffix("TINY"), *model, status=2)
    assert os.listdir() == []


@pytest.mark.processes
def test_help_loads_no_compiler_models_or_charts():
    code = """
        import sys
        from torch_npu_ext.cli.main import main
        main(["bench", "models", "--help"], standalone_mode=False)
        print(sorted({"torch._dynamo", "transformers", "matplotlib"} & set(sys.modules)))
    """
    assert run_python(code).stdout.endswith("[]\n")


@pytest.mark.parametrize("content", [b"a,b\r\n1,2\r\n", b"\xff\x00binary", b"\n"])
def test_a_csv_with_other_columns_is_refused_and_left_whole(content):
    Path("old.csv").write_bytes(content)
    assert "has other columns" in invoke(f"{CHECK} --output old.csv", status=2)
    assert (os.listdir(), Path("old.csv").read_bytes()) == (["old.csv"], content)


def test_rows_are_appended_to_a_csv_that_a_spreadsheet_saved():
    def append(name):
        ResultFiles(Settings(), Path("a.csv"), Path(), None).append(Outcome(name))

    append("first")
    saved = Path("a.csv").read_text().strip().replace("\n", "\r\n")
    Path("a.csv").write_bytes(saved.encode("utf-8-sig"))
    append("second")
    assert [row["name"] for row in rows("a.csv")] == ["first", "second"]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1"])
def test_a_name_or_tag_cannot_become_a_formula(name):
    ResultFiles(Settings(), Path("a.csv"), Path(), name).append(Outcome(name))
    for (row,) in map(rows, os.listdir()):
        assert row["name"][0] == row["tag"][0] == "'"


@pytest.mark.parametrize("name", ["..", ".", "", "../x", "/etc/x", "org/model", "a\\..\\b"])
def test_a_name_cannot_leave_the_output_folder(tmp_path, name):
    assert (tmp_path / file_name_for(name)).resolve().parent == tmp_path.resolve()


def test_a_killed_model_is_one_row_and_the_next_runs_in_a_clean_environment(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_USE_AKG", "1")
    models = only("Killed"), only("ShowsEnvironment")
    output = invoke(f"{CHECK} --backend eager --iterations 1 --timeout 600", *models, status=1)
    statuses = [row["accuracy"] for row in rows("accuracy_eager.csv")]
    assert statuses == ["infra_error", "pass_accuracy"]
    for words in ("AKG is None", "2/2", "Killed: infra_error: its process ended by a signal"):
        assert words in output


@pytest.mark.compiles
def test_a_worker_reports_its_status_before_an_exception_ends_it():
    job = Job(Source("file", "Tiny", str(TINY_MODELS)), Settings(backend="broken", iterations=1))
    Path("job").write_bytes(pickle.dumps(job))
    with pytest.raises(RuntimeError, match="no kernel"):
        worker.main("job", "outcome")
    assert pickle.loads(Path("outcome").read_bytes()).status == "fail_to_run"


def test_a_worker_hides_a_torch_npu_that_has_no_cann(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", os)  # so that the entry is removed afterwards
    monkeypatch.setattr(worker, "torch_npu_lacks_cann", lambda: True)
    monkeypatch.setattr(worker, "run_job", lambda job, outcome: None)
    Path("job").write_bytes(pickle.dumps(Job(Source("built_in", "bert"), Settings())))
    worker.main("job", "outcome")
    assert importlib.util.find_spec("torch_npu") is None


def use_worker(monkeypatch, code):
    monkeypatch.setattr(supervisor, "WORKER", (sys.executable, "-c", code))


def test_a_hang_is_one_row_and_the_rest_go_on(monkeypatch):
    use_worker(monkeypatch, "import time; time.sleep(60)")
    invoke(f"{CHECK} --timeout 1 --only llama --only bert", status=1)
    assert [row["accuracy"] for row in rows("accuracy_inductor.csv")] == ["timeout"] * 2


def test_a_process_that_exits_quietly_has_not_passed(monkeypatch):
    use_worker(monkeypatch, "")
    assert "ended with status 0" in invoke(f"{CHECK} --only vit", status=1)


def test_a_cold_start_gives_each_model_a_new_cache(monkeypatch, capsys):
    use_worker(monkeypatch, "import os; print(os.environ['TORCHINDUCTOR_CACHE_DIR'])")
    for cold in (True, True, False):
        supervisor.run_in_subprocess(Job(Source("file", "M"), Settings(cold_start=cold)), 600)
    first, second, usual = capsys.readouterr().out.splitlines()
    assert usual == os.environ["TORCHINDUCTOR_CACHE_DIR"]
    assert len({first, second, usual}) == 3
    assert not Path(first).parent.exists()
