"""Times a compiled step against an eager one. On the simulator it counts their work instead."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from torch_npu_ext import sim
from torch_npu_ext.bench.models import stages
from torch_npu_ext.bench.models.compiling import compiled, record_compilation
from torch_npu_ext.bench.models.job import MEASURED, Job, Outcome, Settings
from torch_npu_ext.bench.models.stages import Stage
from torch_npu_ext.bench.models.stepping import Stepper
from torch_npu_ext.bench.models.tweaks import Run
from torch_npu_ext.bench.models.workload import Workload
from torch_npu_ext.bench.timing import Timing, seconds_per_call

_WARMUP_STEPS = 5
_BYTES_PER_GB = 1e9


class _Side:
    """One of the two contestants, warmed up. `prefix` starts the names of its columns."""

    def __init__(
        self, prefix: str, stepper: Stepper, step: Callable[[], object], settings: Settings
    ) -> None:
        self._stepper, self._step = stepper, step
        self.samples_s: list[float] = []
        self.figures: dict[str, float] = {}
        on_hardware = settings.device == "npu" and not settings.simulated
        if on_hardware:
            # Taken over the warm-up, because a captured graph allocates nothing when it replays.
            npu = torch.get_device_module("npu")
            npu.reset_peak_memory_stats()
            before = npu.memory_allocated()
        self.warmup_s = self.seconds_for(_WARMUP_STEPS)
        stepper.clear_gradients()
        if on_hardware:
            rise = npu.max_memory_allocated() - before
        elif settings.simulated:
            with sim.counters() as counted:
                step()
            rise = counted.peak_bytes
            self.figures[f"{prefix}_launches"] = counted.launches.total()
            self.figures[f"{prefix}_host_reads"] = counted.host_reads
            self.figures[f"{prefix}_score_pairs"] = counted.score_pairs
        else:
            rise = _cpu_rise_bytes(step)
        held = sum(tensor.nbytes for tensor in (*stepper.leaves, *stepper.model.buffers()))
        self.peak_gb = self.figures[f"{prefix}_peak_mem"] = (held + rise) / _BYTES_PER_GB

    def seconds_for(self, steps: int) -> float:
        return steps * seconds_per_call(self._step, steps, self._stepper.wait)


def _cpu_rise_bytes(step: Callable[[], object]) -> int:
    """The allocator's peak. That of the process would be the compiler's."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    results: Any = profile.kineto_results
    changes = [event for event in results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))


def measure_performance(job: Job, run: Run, workload: Workload, outcome: Outcome) -> None:
    settings = job.settings
    in_eager, in_compiled = Stage(outcome, stages.FIRST_EAGER), Stage(outcome, stages.COMPILED)
    with in_eager:
        stepper = Stepper(workload, settings, run.learning_rate)
        eager = _Side("eager", stepper, stepper.step, settings)
    with in_compiled:
        stepper = Stepper(workload, settings, run.learning_rate)
        dynamo = _Side("dynamo", stepper, compiled(stepper.step, settings, run), settings)
        record_compilation(job, run, outcome)
    figures = eager.figures | dynamo.figures
    figures["compression_ratio"] = eager.peak_gb / dynamo.peak_gb
    if not settings.simulated:
        for _ in range(settings.repeat):
            for side, stage in ((eager, in_eager), (dynamo, in_compiled)):
                with stage:
                    side.samples_s.append(side.seconds_for(1))
        figures["abs_latency"] = Timing.of(dynamo.samples_s).median_ms
        figures["speedup"] = Timing.of(eager.samples_s).median_ms / figures["abs_latency"]
        figures["compilation_latency"] = dynamo.warmup_s - eager.warmup_s
    outcome.figures |= figures
    outcome.status = MEASURED
