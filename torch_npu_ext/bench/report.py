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
from torch_npu_ext.bench.npu_attention import NpuMeasurement
from torch_npu_ext.bench.timing import Timing
from torch_npu_ext.jit.toolchain import host_instruction_set

FORMAT_VERSION = 1


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def record(measured: Measurement | NpuMeasurement, setup: Setup) -> dict[str, Any]:
    """The columns that every device has."""
    times = [round(ms, 4) for ms in measured.timing] if measured.timing else [None] * 3
    return {
        "format_version": FORMAT_VERSION,
        "variant": measured.variant,
        "phase": measured.phase,
        "implementation": measured.implementation,
        "route": measured.route,
        **dict(zip(Timing._fields, times, strict=True)),
        "error": float(f"{measured.error:.2e}"),
        **setup._asdict(),
        "cpu": cpu_name(),
        "instruction_set": host_instruction_set(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


def records(measurements: Sequence[Measurement], setup: Setup) -> list[dict[str, Any]]:
    return [record(measured, setup) for measured in measurements]


def as_json(rows: Sequence[dict[str, Any]]) -> str:
    return json.dumps(rows, indent=2) + "\n"


def as_csv(rows: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def heading(phase: str, setup: Setup, machine: str) -> str:
    shape = "B{} H{} S{} D{} {}".format(*setup)
    return f"{phase.replace('_', ' ')}, {shape}, on {machine}"


def as_table(measurements: Sequence[Measurement], setup: Setup) -> Table:
    by_name = {(m.variant, m.implementation): m for m in measurements}
    peers = sorted({m.implementation for m in measurements} - {OURS})
    machine = f"{cpu_name()}, {host_instruction_set()}, {torch.get_num_threads()} threads"
    table = Table(
        title=heading(measurements[0].phase, setup, machine),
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
        cells = [ours.variant, ours.route, f"{ours.error:.0e}", timing_cell(ours.timing)]
        for peer in peers:
            if theirs := by_name.get((ours.variant, peer)):
                speedups[peer].append(theirs.timing.median_ms / ours.timing.median_ms)
                cells.append(f"{timing_cell(theirs.timing)} ({speedups[peer][-1]:.2f}x)")
            else:
                cells.append("-")
        table.add_row(*cells)
    means = [f"({statistics.geometric_mean(speedups[peer]):.2f}x)" for peer in peers]
    table.add_row("geomean", "", "", "", *means)
    return table


def timing_cell(timing: Timing) -> str:
    digits = 0 if timing.median_ms >= 100 else 1 if timing.median_ms >= 1 else 3
    spread = (timing.upper_quartile_ms - timing.lower_quartile_ms) / 2
    return f"{timing.median_ms:.{digits}f} ±{spread:.{digits}f}"
