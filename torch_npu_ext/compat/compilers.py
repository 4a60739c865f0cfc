"""Dynamo's and Inductor's settings and statistics, for the benchmarks.

Each function imports what it needs, so that starting a command does not import Dynamo.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

# Dynamo's names for what it times. They are also CSV columns, so they can never change.
COMPILE_PHASES = (
    "_compile.compile_inner",
    "OutputGraph.call_user_compiler",
    "create_aot_dispatcher_function",
    "compile_fx_inner",
    "GraphLowering.run",
    "Scheduler.codegen",
    "PyCodeCache.load_by_key_path",
)
# Parts of the full name of the class that each of torch_npu's Inductor backends registers.
VENDOR_SCHEDULERS = {
    ".triton_experimental.": "triton_experimental",
    ".NpuDvmScheduling": "dvm",
    ".AkgScheduling": "akg",
    ".NpuMlirScheduling": "mlir",
    ".NPUCombinedScheduling": "triton",
    ".NPUTritonScheduling": "triton",
}
TRAINING_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_functional.default


def import_dynamo() -> None:
    import torch._dynamo  # noqa: F401


@contextlib.contextmanager
def configured(dynamo: Mapping[str, Any], inductor: Mapping[str, Any]) -> Iterator[None]:
    from torch._dynamo import config as dynamo_config
    from torch._inductor import config as inductor_config

    with dynamo_config.patch(dict(dynamo)), inductor_config.patch(dict(inductor)):
        yield


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    from torch._dynamo import mark_dynamic

    mark_dynamic(tensor, dim)


def restart_statistics() -> None:
    from torch._dynamo.utils import compilation_time_metrics, counters

    counters.clear()
    compilation_time_metrics.clear()


def dynamo_counts() -> dict[str, int]:
    from torch._dynamo.utils import counters

    return {
        "calls_captured": counters["stats"]["calls_captured"],
        "unique_graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": sum(counters["graph_break"].values()),
        "unique_graph_breaks": len(counters["graph_break"]),
    }


def seconds_by_phase() -> dict[str, float]:
    from torch._dynamo.utils import compilation_time_metrics

    return {phase: float(sum(compilation_time_metrics.get(phase, ()))) for phase in COMPILE_PHASES}


def npu_scheduler_name() -> str:
    """The full name of the class with which Inductor generates kernels for `npu`."""
    from torch._inductor.codegen.common import get_scheduling_for_device

    scheduler: Any = get_scheduling_for_device("npu")
    return f"{scheduler.__module__}.{scheduler.__name__}" if scheduler else "no backend"


def same(*results: Any, **options: Any) -> bool:
    """The comparison of torch's own model benchmarks."""
    from torch._dynamo.testing import same

    return bool(same(*results, **options))
