"""Profiles the steps of a run that follow its first."""

from pathlib import Path
from typing import Any

import torch

from torch_npu_ext.bench.models.job import Settings
from torch_npu_ext.compat.torch_npu import profiler_config

# The first step compiles and autotunes. Autotuning starts a profiler of its own, and nesting
# that in ours would corrupt CANN's trace.
UNPROFILED_STEPS = 1
FEWEST_ITERATIONS = UNPROFILED_STEPS + 1
_WARMUP_STEPS = 10


def schedule(iterations: int) -> dict[str, int]:
    remaining = iterations - UNPROFILED_STEPS
    warmup = min(_WARMUP_STEPS, remaining - 1)
    return {"wait": 0, "warmup": warmup, "active": remaining - warmup, "repeat": 1}


def profiler(settings: Settings, level: int, folder: Path) -> Any:
    """A context manager, whose `step()` is to be called after each step."""
    api: Any = torch.profiler
    options: dict[str, Any] = {"activities": [api.ProfilerActivity.CPU]}
    if settings.device == "npu" and not settings.simulated:
        import torch_npu

        api = torch_npu.profiler
        options = {
            "activities": [api.ProfilerActivity.CPU, api.ProfilerActivity.NPU],
            "experimental_config": profiler_config(level),
        }
    return api.profile(
        schedule=api.schedule(**schedule(settings.iterations)),
        on_trace_ready=api.tensorboard_trace_handler(str(folder)),
        record_shapes=level >= 1,
        with_stack=level >= 2,
        **options,
    )
