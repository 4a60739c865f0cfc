"""The table that ends a run."""

import statistics
from collections.abc import Sequence

import torch
from rich import box
from rich.table import Table
from rich.text import Text

from torch_npu_ext.bench.attention.report import cpu_name
from torch_npu_ext.bench.models.job import Outcome, Settings
from torch_npu_ext.bench.models.results import COUNTERS
from torch_npu_ext.check import device as npu

# For each heading, its format over an outcome's figures.
_GRAPHS = {"graphs": "{unique_graphs}", "breaks": "{graph_breaks}"}
_MEMORY = {"memory saving": "{compression_ratio:.2f}x"}
_TIMES = {
    "speed-up": "{speedup:.2f}x",
    "step ms": "{abs_latency:.2f}",
    "compile s": "{compilation_latency:.1f}",
}
_COUNTS = {name.replace("_", " "): f"{{eager_{name}}} -> {{dynamo_{name}}}" for name in COUNTERS}


def heading(settings: Settings) -> str:
    if settings.simulated:
        machine = "the SIMULATED Ascend, which is not hardware"
    elif settings.device == "npu":
        machine = npu.device_name()
    else:
        machine = f"{cpu_name()}, threads: {torch.get_num_threads()}"
    work = ["training" if settings.training else "inference", settings.precision]
    return f"{', '.join(filter(None, work))}, transformers with {settings.attention}, on {machine}"


def as_table(outcomes: Sequence[Outcome], settings: Settings) -> Table:
    table = Table(title=Text(heading(settings)), box=box.SIMPLE_HEAD, min_width=78)
    if settings.accuracy:
        formats = _GRAPHS
    elif settings.simulated:
        formats = _COUNTS | _MEMORY
        table.caption = "Counts for one step: eager -> compiled."
    else:
        formats = _TIMES | _MEMORY
        if speedups := [each.figures["speedup"] for each in outcomes if each.succeeded]:
            table.caption = f"Geometric mean speed-up: {statistics.geometric_mean(speedups):.2f}x"
    for name in ("model", "status", "ran on"):
        table.add_column(name, overflow="fold")
    for name in ("batch", *formats):
        table.add_column(name, justify="right", overflow="fold")
    for each in outcomes:
        known = each.succeeded or (settings.accuracy and each.figures)
        figures = [form.format_map(each.figures) if known else "-" for form in formats.values()]
        cells = [each.name, each.status, each.backend or "-", str(each.batch_size or "-"), *figures]
        table.add_row(*map(Text, cells))  # as Text, a name is never read as markup
    return table
