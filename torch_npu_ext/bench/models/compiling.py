"""Compiles as the flags and tweaks ask, and finds out what that led to."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_npu_ext.bench.models.job import Job, Outcome, Settings
from torch_npu_ext.bench.models.tweaks import Run
from torch_npu_ext.compat import compilers

_SIMULATED_KERNELS = "simulated ATen ops"
# The class that Inductor holds for `npu` tells whose kernels it generates. The first match counts.
_SCHEDULERS = {"torch_npu_ext.sim.": _SIMULATED_KERNELS, **compilers.VENDOR_SCHEDULERS}


def compile_mode(settings: Settings, run: Run) -> str | None:
    can_capture = settings.uses_npu_inductor and not (settings.simulated or settings.dynamic)
    return settings.aclgraph_mode if can_capture and run.aclgraph else None


@contextlib.contextmanager
def compiler_configured(settings: Settings) -> Iterator[None]:
    # A suppressed error would pass off an eager run as a compiled one.
    dynamo = {"suppress_errors": False, "assume_static_by_default": settings.dynamic != "all"}
    inductor = {"fallback_random": True} if settings.accuracy else {}
    with compilers.configured(dynamo, inductor):
        yield


def compiled(function: Callable[..., Any], settings: Settings, run: Run) -> Callable[..., Any]:
    """Also restarts Dynamo's counts: an eager run adds to them if the model compiles its parts."""
    compilers.restart_statistics()
    backend: Any = settings.backend
    if backend == "npu":
        import torchair

        backend = torchair.get_npu_backend(custom_decompositions=run.torchair_decompositions)
    dynamic = True if settings.dynamic == "all" else None
    mode = compile_mode(settings, run)
    return torch.compile(function, backend=backend, mode=mode, dynamic=dynamic)


def mark_batch_axis(tensor: torch.Tensor, batch_size: int) -> None:
    if batch_size in tensor.shape:
        compilers.mark_dynamic(tensor, tensor.shape.index(batch_size))


def record_compilation(job: Job, run: Run, outcome: Outcome) -> None:
    """Call it after the compiled run. Raises unless the backend that was asked for has run."""
    outcome.figures |= compilers.dynamo_counts()
    if not (job.settings.accuracy or job.settings.simulated):
        outcome.figures |= compilers.seconds_by_phase()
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
    name = compilers.npu_scheduler_name()
    return next((backend for part, backend in _SCHEDULERS.items() if part in name), name)
