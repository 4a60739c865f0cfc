"""Times the first call with a new mod, in a new process whose caches are empty."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from torch_npu_ext.bench.attention.problem import OURS, Measurement, Problem, Setup
from torch_npu_ext.bench.timing import Timing
from torch_npu_ext.compat.compilers import import_dynamo
from torch_npu_ext.jit.cache import FOLDER_VARIABLE


def _first_call(
    name: str, setup: Setup, implementation: str, threads: int, caches: str
) -> tuple[float, float, str]:
    # Inductor keeps precompiled headers in the temporary folder, whatever its cache folder is.
    os.environ[FOLDER_VARIABLE] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = caches
    os.environ["TMPDIR"] = tempfile.tempdir = caches
    import_dynamo()
    torch.set_num_threads(threads)
    # Each side first compiles another mod, so that what it does only once is left out.
    warm_up = "alibi" if name == "causal" else "causal"
    Problem(warm_up, setup).forms(implementation)[0].run()

    problem = Problem(name, setup)
    form = problem.forms(implementation)[0]
    start = time.perf_counter()
    results = form.results()
    seconds = time.perf_counter() - start
    return seconds, problem.checked_error(implementation, results), problem.route_of(implementation)


def measure_first_call(
    name: str, setup: Setup, peers: Sequence[str], rounds: int
) -> list[Measurement]:
    samples: dict[str, list[tuple[float, float, str]]] = {who: [] for who in (OURS, *peers)}
    for _ in range(rounds):
        for implementation, taken in samples.items():
            with (
                tempfile.TemporaryDirectory() as caches,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
            ):
                arguments = (name, setup, implementation, torch.get_num_threads(), caches)
                taken.append(process.submit(_first_call, *arguments).result())
    measurements = []
    for who, taken in samples.items():
        seconds, errors, routes = zip(*taken, strict=True)
        measurements.append(
            Measurement(
                variant=name,
                phase="first_call",
                implementation=who,
                setup=setup,
                threads=torch.get_num_threads(),
                timing=Timing.of(list(seconds)),
                error=errors[-1],
                route=routes[-1],
            )
        )
    return measurements
