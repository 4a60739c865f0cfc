"""Measurements as a table, CSV or JSON. The columns are described in docs/benchmarks.md."""

import csv
import io
import json
import platform
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.table import Table

from torch_npu_ext.bench.attention import OURS, Measurement, Setup
from torch_npu_ext.bench.timing import Timing
from torch_npu_ext.jit.toolchain import host_instruction_set

FORMAT_VERSION = 1


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def records(measurements: Sequence[Measurement], setup: Setup) -> list[dict[str, Any]]:
    machine = {
        "cpu": cpu_name(),
        "instruction_set": host_instruction_set(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }
    return [
        {
            "format_version": FORMAT_VERSION,
            "variant": measured.variant,
            "phase": measured.phase,
            "implementation": measured.implementation,
            "route": measured.route,
            **{name: round(value, 4) for name, value in measured.timing._asdict().items()},
            "error": float(f"{measured.error:.2e}"),
            **setup._asdict(),
            **machine,
        }
        for measured in measurements
    ]


def as_json(measurements: Sequence[Measurement], setup: Setup) -> str:
    return json.dumps(records(measurements, setup), indent=2) + "\n"


def as_csv(measurements: Sequence[Measurement], setup: Setup) -> str:
    rows = records(measurements, setup)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def heading(phase: str, setup: Setup) -> str:
    shape = "B{} H{} S{} D{} {}".format(*setup)
    machine = f"{cpu_name()}, {host_instruction_set()}, {torch.get_num_threads()} threads"
    return f"{phase.replace('_', ' ')}, {shape}, on {machine}"


def as_table(measurements: Sequence[Measurement], setup: Setup) -> Table:
    by_name = {(m.variant, m.implementation): m for m in measurements}
    peers = sorted({m.implementation for m in measurements} - {OURS})
    table = Table(
        title=heading(measurements[0].phase, setup),
        caption="Median ms ± half the interquartile range. (2.00x): npu_ext is twice as fast.\n"
        "error: the largest against float64, relative to the largest value.",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        min_width=78,
    )
    for name in ("variant", "route", "error", OURS, *peers):
        table.add_column(name, justify="left" if name in ("variant", "route") else "right")
    speedups: dict[str, list[float]] = {peer: [] for peer in peers}
    for ours in (m for m in measurements if m.implementation == OURS):
        cells = [ours.variant, ours.route, f"{ours.error:.0e}", _cell(ours.timing)]
        for peer in peers:
            if theirs := by_name.get((ours.variant, peer)):
                speedups[peer].append(theirs.timing.median_ms / ours.timing.median_ms)
                cells.append(f"{_cell(theirs.timing)} ({speedups[peer][-1]:.2f}x)")
            else:
                cells.append("-")
        table.add_row(*cells)
    means = [f"({statistics.geometric_mean(speedups[peer]):.2f}x)" for peer in peers]
    table.add_row("geomean", "", "", "", *means)
    return table


def _cell(timing: Timing) -> str:
    digits = 0 if timing.median_ms >= 100 else 1 if timing.median_ms >= 1 else 3
    spread = (timing.upper_quartile_ms - timing.lower_quartile_ms) / 2
    return f"{timing.median_ms:.{digits}f} ±{spread:.{digits}f}"
