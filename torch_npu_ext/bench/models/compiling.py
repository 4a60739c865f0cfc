"""Compiles as the flags and tweaks ask, and finds out what that led to.

The runner's use of Dynamo's and Inductor's private state stays in this file.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
from torch._dynamo.utils import compilation_time_metrics, counters

from torch_npu_ext.bench.models.job import Job, Outcome, Settings
from torch_npu_ext.bench.models.results import COMPILE_PHASES
from torch_npu_ext.bench.models.tweaks import Run

_SIMULATED_KERNELS = "simulated ATen ops"
# The class that Inductor holds for `npu` tells whose kernels it generates. The first match counts.
_SCHEDULERS = {
    "torch_npu_ext.sim.": _SIMULATED_KERNELS,
    ".triton_experimental.": "triton_experimental",
    ".NpuDvmScheduling": "dvm",
    ".AkgScheduling": "akg",
    ".NpuMlirScheduling": "mlir",
    ".NPUCombinedScheduling": "triton",
}


def compile_mode(settings: Settings, run: Run) -> str | None:
    can_capture = settings.uses_npu_inductor and not (settings.simulated or settings.dynamic)
    return settings.aclgraph_mode if can_capture and run.aclgraph else None


@contextlib.contextmanager
def compiler_configured(settings: Settings) -> Iterator[None]:
    # A suppressed error would pass off an eager run as a compiled one.
    dynamo = {"suppress_errors": False, "assume_static_by_default": settings.dynamic != "all"}
    inductor = {"fallback_random": True} if settings.accuracy else {}
    with torch._dynamo.config.patch(dynamo), torch._inductor.config.patch(inductor):
        yield


def compiled(function: Callable[..., Any], settings: Settings, run: Run) -> Callable[..., Any]:
    """Also restarts Dynamo's counts: an eager run adds to them if the model compiles its parts."""
    counters.clear()
    compilation_time_metrics.clear()
    backend: Any = settings.backend
    if backend == "npu":
        import torchair

        backend = torchair.get_npu_backend(custom_decompositions=run.torchair_decompositions)
    dynamic = True if settings.dynamic == "all" else None
    mode = compile_mode(settings, run)
    return torch.compile(function, backend=backend, mode=mode, dynamic=dynamic)


def mark_batch_axis(tensor: torch.Tensor, batch_size: int) -> None:
    if batch_size in tensor.shape:
        torch._dynamo.mark_dynamic(tensor, tensor.shape.index(batch_size))


def record_compilation(job: Job, run: Run, outcome: Outcome) -> None:
    """Call it after the compiled run. Raises unless the backend that was asked for has run."""
    outcome.figures |= {
        "calls_captured": counters["stats"]["calls_captured"],
        "unique_graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": sum(counters["graph_break"].values()),
        "unique_graph_breaks": len(counters["graph_break"]),
    }
    if not (job.settings.accuracy or job.settings.simulated):
        for phase in COMPILE_PHASES:
            outcome.figures[phase] = float(sum(compilation_time_metrics.get(phase, ())))
    if not outcome.figures["unique_graphs"]:
        raise RuntimeError(
            f"Dynamo captured no graph, so --backend {run.backend} never ran. Unset "
            "TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE, or see TORCH_LOGS=graph_breaks."
        )
    if not job.settings.uses_npu_inductor:
        outcome.backend = "torchair" if run.backend == "npu" else run.backend
        return
    kernels = _npu_kernels()
    outcome.backend = f"inductor: {kernels}"
    if mode := compile_mode(job.settings, run):
        outcome.backend += f", {mode}"
    if kernels != (asked := job.npu_backend or _SIMULATED_KERNELS):
        raise RuntimeError(
            f"Inductor ran {kernels} in place of {asked}. Check that its compiler can be "
            "imported, and that nothing sets torch._inductor.config.npu_backend."
        )


def _npu_kernels() -> str:
    from torch._inductor.codegen.common import get_scheduling_for_device

    scheduler: Any = get_scheduling_for_device("npu")
    name = f"{scheduler.__module__}.{scheduler.__name__}" if scheduler else "no backend"
    return next((backend for part, backend in _SCHEDULERS.items() if part in name), name)
