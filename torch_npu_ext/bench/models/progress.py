"""Runs the models one after another, under a progress bar."""

import sys
from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from torch_npu_ext.bench.models.job import Job, Outcome
from torch_npu_ext.bench.models.results import ResultFiles
from torch_npu_ext.bench.models.supervisor import run_in_subprocess


def run_all(jobs: Sequence[Job], timeout_s: int, files: ResultFiles) -> list[Outcome]:
    outcomes = []
    name = TextColumn("{task.description}", markup=False)
    with Progress(
        *(name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
        console=Console(stderr=True),
        redirect_stdout=sys.stdout.isatty(),  # Redirected output would go to stderr.
        refresh_per_second=1,  # Drawing takes CPU time from the model.
    ) as progress:
        task = progress.add_task("", total=len(jobs))
        for job in jobs:
            progress.update(task, description=job.source.name, refresh=True)
            print(f"Running {job.source.name} on {job.settings.device_label}", flush=True)
            outcomes.append(run_in_subprocess(job, timeout_s))
            files.append(outcomes[-1])
            print(f"{job.source.name}: {outcomes[-1].status}", flush=True)
            progress.advance(task)
    return outcomes
