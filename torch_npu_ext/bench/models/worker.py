"""The process that runs one model. Its arguments are the files of its job and of its outcome."""

import contextlib
import importlib
import pickle
import sys
from pathlib import Path

import torch

from torch_npu_ext.bench.models import stages
from torch_npu_ext.bench.models.accuracy import SEED, check_accuracy
from torch_npu_ext.bench.models.compiling import compiler_configured
from torch_npu_ext.bench.models.job import Job, Outcome
from torch_npu_ext.bench.models.performance import measure_performance
from torch_npu_ext.bench.models.shipped_tweaks import SHIPPED
from torch_npu_ext.bench.models.tweaks import Run, applied, tweaks_in
from torch_npu_ext.bench.models.workload import Workload, file_workload
from torch_npu_ext.compat.torch_import import torch_npu_lacks_cann


def load(job: Job) -> Workload:
    torch.manual_seed(SEED)
    if job.source.kind == "file":
        return file_workload(job.source, job.settings)
    # transformers is optional, and slow to import.
    from torch_npu_ext.bench.models.transformers_workload import transformers_workload

    return transformers_workload(job.source, job.settings)


def run_job(job: Job, outcome: Outcome) -> None:
    """Raises what the model raises, once `outcome` has the status for it."""
    source, settings = job.source, job.settings
    run = Run(source.name, settings.device, settings.backend, job.npu_backend, settings.training)
    with contextlib.ExitStack() as stack:
        with stages.Stage(outcome, stages.SET_UP):
            if settings.device == "npu":
                importlib.import_module("torch_npu")
            stack.enter_context(compiler_configured(settings))
            users = [each for file in settings.tweak_files for each in tweaks_in(file)]
            stack.enter_context(applied([*SHIPPED, *users], source, run))
            workload = load(job)
        outcome.batch_size = workload.batch_size
        if settings.dynamic == "batch" and workload.batch_size == 1:
            print("Dynamo keeps a batch of 1 static. Use a larger one with --dynamic-batch-only.")
        (check_accuracy if settings.accuracy else measure_performance)(job, run, workload, outcome)


def main(job_file: str, outcome_file: str) -> None:
    job = pickle.loads(Path(job_file).read_bytes())
    outcome = Outcome(job.source.name)
    if torch_npu_lacks_cann():
        # transformers imports torch_npu wherever it finds it, and without CANN that raises.
        sys.modules["torch_npu"] = None  # type: ignore[assignment]
    try:
        run_job(job, outcome)
    finally:
        Path(outcome_file).write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
