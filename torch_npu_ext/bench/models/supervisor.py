"""Runs a job in a process of its own, so that a crash or a hang costs one row."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from torch_npu_ext.bench.models.job import Job, Outcome
from torch_npu_ext.bench.models.npu_backends import environment_for
from torch_npu_ext.compat.torch_import import torch_npu_lacks_cann

WORKER = (sys.executable, "-u", "-X", "faulthandler", "-m", "torch_npu_ext.bench.models.worker")
_RELAY_INTERVAL_S = 0.25


def run_in_subprocess(job: Job, timeout_s: float) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="npu-ext-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        job_file, outcome_file = folder / "job", folder / "outcome"
        job_file.write_bytes(pickle.dumps(job))
        command = [*WORKER, str(job_file), str(outcome_file)]
        code = _run(command, _environment(job, folder), folder, timeout_s)
        if code is None:
            reason = f"still running after {timeout_s:g} s. --timeout allows more"
            return Outcome(job.source.name, "timeout", reason)
        reported = outcome_file.exists() and code >= 0
        outcome = pickle.loads(outcome_file.read_bytes()) if reported else Outcome(job.source.name)
    if (code != 0 and outcome.succeeded) or not (outcome.succeeded or outcome.reason):
        ending = f"by a signal: {signal.strsignal(-code)}" if code < 0 else f"with status {code}"
        return Outcome(job.source.name, "infra_error", f"its process ended {ending}")
    return outcome


def _environment(job: Job, folder: Path) -> dict[str, str]:
    variables = environment_for(job, os.environ) | {"PYTHONIOENCODING": "utf-8:backslashreplace"}
    if job.settings.cold_start:
        variables["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
        variables["TRITON_CACHE_DIR"] = str(folder / "triton")
    if not job.settings.accuracy:
        # torch's profiler counts the CPU's allocations for us, and would announce itself.
        variables.setdefault("KINETO_LOG_LEVEL", "6")
    if torch_npu_lacks_cann():
        # Inductor's helper processes import torch first, and would die loading torch_npu.
        variables["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    return variables


def _run(
    command: list[str], variables: dict[str, str], folder: Path, timeout_s: float
) -> int | None:
    """The exit status, or None at the timeout.

    Output passes through us to stay clear of the progress bar. It goes by way of files, because
    a pipe stays open for as long as any descendant lives.
    """
    deadline = time.monotonic() + timeout_s
    with (
        (folder / "stdout").open("wb") as stdout,
        (folder / "stderr").open("wb") as stderr,
        open(stdout.name, encoding="utf-8", errors="replace") as printed,
        open(stderr.name, encoding="utf-8", errors="replace") as logged,
        _exiting_on_signals(),
    ):

        def relay() -> None:
            for source, target in ((printed, sys.stdout), (logged, sys.stderr)):
                if text := source.read():
                    target.write(text)
                    target.flush()

        process = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            while (remaining := deadline - time.monotonic()) > 0:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(min(remaining, _RELAY_INTERVAL_S))
                relay()
            return None
        finally:
            # The whole group, so that no compiler goes on to disturb the next model's timings.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            relay()


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """The worker's session gets none of our signals, so we must live long enough to end it."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
