"""Runs `npu-ext bench models` without the seconds that a process for each model costs."""

import contextlib
import csv
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_npu_ext.bench.models import accuracy, performance, progress, worker
from torch_npu_ext.bench.models.built_in import BUILT_IN
from torch_npu_ext.bench.models.job import Outcome
from torch_npu_ext.bench.models.stepping import Stepper
from torch_npu_ext.cli.main import main

TINY_MODELS = Path(__file__).parent / "bench" / "tiny_models.py"


def only(name):
    return f"--only=path:{TINY_MODELS},class:{name}"


def invoke(flags, *more, status=0):
    arguments = ["bench", "models", *flags.split(), *map(str, more)]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def rows(file):
    with open(file, encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def _run_here(job, _timeout_s):
    outcome = Outcome(job.source.name)
    torch.compiler.reset()
    with contextlib.suppress(RuntimeError, ValueError, TypeError):  # the end of its process
        worker.run_job(job, outcome)
    return outcome


@pytest.fixture
def steppers(monkeypatch, tmp_path):
    """Keeps the models in this process and the files in `tmp_path`. Lists each run's copy."""
    made = []

    def recorded(*args, **kwargs):
        made.append(Stepper(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(accuracy, "Stepper", recorded)
    monkeypatch.setattr(performance, "Stepper", recorded)
    monkeypatch.setattr(progress, "run_in_subprocess", _run_here)
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    return made


def shrink(monkeypatch, name):
    """One layer and a few tokens."""
    entry = BUILT_IN[name]
    smaller = {"num_hidden_layers": 1, "num_layers": 1, "image_size": 16, "depths": [1]}
    smaller |= {"hidden_sizes": [32], "vocab_size": 32}
    config = {key: smaller.get(key, value) for key, value in entry.config.items()}
    documents = (5, 3) if entry.documents else ()
    monkeypatch.setitem(
        BUILT_IN, name, entry._replace(config=config, length=8, documents=documents)
    )


def steps_with_and_without_profiler(steppers, flags, n):
    """For each of the eight runs: its forward calls, its optimizer steps and its final weights."""
    stepped = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(optimizer)):
        for profiler in ("", "--enable-profiler"):
            invoke(f"--accuracy --training --iterations {n} {flags} {profiler}", only("Tiny"))
    return [
        (int(run.model.calls), stepped.count(run.optimizer), run.model.linear.weight.detach().cpu())
        for run in steppers
    ]
