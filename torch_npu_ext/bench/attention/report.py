"""Measurements as a table, Markdown, CSV or JSON. docs/benchmarks.md describes the columns."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from rich import box
from rich.table import Table

from torch_npu_ext.bench.attention.comparison import (
    Comparison,
    captions,
    comparisons,
    peers_in,
    shape_words,
)
from torch_npu_ext.bench.attention.limits import Limits
from torch_npu_ext.bench.attention.npu_cost import NpuMeasurement
from torch_npu_ext.bench.attention.problem import OURS, Measurement, Setup
from torch_npu_ext.bench.output import FORMAT_VERSION, cpu_name
from torch_npu_ext.bench.timing import Timing
from torch_npu_ext.jit.toolchain import host_instruction_set

_SHAPE_COLUMNS = ("batch", "heads", "length", "head_dim", "dtype")


def machine_name() -> str:
    return f"{cpu_name()}, {host_instruction_set()}, {torch.get_num_threads()} threads"


def record(measured: Measurement | NpuMeasurement, setup: Setup) -> dict[str, Any]:
    """The columns that every device has."""
    times = [round(ms, 6) for ms in measured.timing] if measured.timing else [None] * 3
    return {
        "format_version": FORMAT_VERSION,
        "variant": measured.variant,
        "phase": measured.phase,
        "implementation": measured.implementation,
        "route": measured.route,
        **dict(zip(Timing._fields, times, strict=True)),
        "error": float(f"{measured.error:.2e}"),
        **{name: getattr(setup, name) for name in _SHAPE_COLUMNS},
        "cpu": cpu_name(),
        "instruction_set": host_instruction_set(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


def records(measurements: Sequence[Measurement], suite: str) -> list[dict[str, Any]]:
    return [
        {
            **record(measured, measured.setup),
            "threads": measured.threads,
            "kv_heads": measured.setup.key_shape[1],
            "queries": measured.setup.query_shape[2],
            **_limit_columns(measured.limits, Limits._fields[:4]),
            "suite": suite,  # Newer columns follow it, so that none has moved.
            **_limit_columns(measured.limits, Limits._fields[4:]),
            "form": measured.form,
        }
        for measured in measurements
    ]


def _limit_columns(limits: Limits | None, names: Sequence[str]) -> dict[str, float | None]:
    values = {name: limits and getattr(limits, name) for name in names}
    return {name: value and float(f"{value:.4g}") for name, value in values.items()}


def heading(phase: str, setup: Setup, machine: str) -> str:
    return f"{phase.replace('_', ' ')}, {' '.join(shape_words(setup))}, on {machine}"


def as_table(measurements: Sequence[Measurement]) -> Table:
    rows = comparisons(measurements)
    caption = (
        "Median ms ± half the interquartile range. (2.00x): npu_ext is twice as fast.\n"
        "error: the largest against the reference, relative to the largest value."
    )
    if rates := _rates(rows):
        caption += f"\npeak, memory: the share that npu_ext reaches of {rates}."
    table = Table(
        title=f"{captions(rows)[0]}, on {machine_name()}",
        caption=caption,
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        min_width=78,
    )
    checks = [["route", "error"], *([r.ours.route, f"{r.ours.error:.0e}"] for r in rows), ["", ""]]
    header, *body = (
        [label, *check, *figures]
        for (label, *figures), check in zip(_cells(rows), checks, strict=False)
    )
    for name in header:
        table.add_column(name, justify="left" if name in ("variant", "route") else "right")
    for cells in body:
        table.add_row(*cells)
    return table


def as_markdown(measurements: Sequence[Measurement]) -> str:
    rows = comparisons(measurements)
    header, *body = (f"| {' | '.join(cells)} |" for cells in _cells(rows))
    rule = "|---|" + "--:|" * (header.count("|") - 2)
    rates = f" The limits are {text}." if (text := _rates(rows)) else ""
    return "\n".join([f"In ms: {captions(rows)[0]}.{rates}", "", header, rule, *body, ""])


def _rates(rows: Sequence[Comparison]) -> str:
    limits = [row.ours.limits for row in rows if row.ours.limits]
    if not limits:
        return ""
    peaks = [each.peak_gflop_per_s for each in limits if each.peak_gflop_per_s]
    peak = f"{statistics.median(peaks):.0f} GFLOP/s" if peaks else "an unmeasured peak"
    return f"{peak} and {statistics.median(each.read_gb_per_s for each in limits):.0f} GB/s"


def _cells(rows: Sequence[Comparison]) -> list[list[str]]:
    """The header, the rows, and the mean if they are variants of one problem."""
    peers = peers_in(rows)
    limit_names = ["peak", "memory"] if _rates(rows) else []
    lines = [["variant", OURS, *peers, *limit_names]]
    for label, row in zip(captions(rows)[1], rows, strict=True):
        cells = [label, timing_cell(row.ours.timing)]
        for peer in peers:
            theirs = row.peers.get(peer)
            cells += [
                f"{timing_cell(theirs.timing)} {_factor(row.speedup(peer))}" if theirs else "-"
            ]
        if limits := row.ours.limits:
            times_ms = (limits.peak_limit_ms, limits.memory_limit_ms)
            cells += [f"{ms / row.ours.timing.median_ms:.0%}" if ms else "-" for ms in times_ms]
        lines.append(cells)
    if len({(row.ours.phase, row.ours.setup) for row in rows}) == 1:
        speedups = [[row.speedup(peer) for row in rows if peer in row.peers] for peer in peers]
        means = [_factor(statistics.geometric_mean(each)) for each in speedups]
        lines.append(["geomean", "", *means, *[""] * len(limit_names)])
    return lines


def _factor(speedup: float) -> str:
    return f"({speedup:.2f}x)" if speedup >= 0.5 else f"(1/{1 / speedup:.1f})"


def timing_cell(timing: Timing) -> str:
    digits = max(0, 2 - math.floor(math.log10(timing.median_ms)))  # At least three that count.
    spread = (timing.upper_quartile_ms - timing.lower_quartile_ms) / 2
    return f"{timing.median_ms:.{digits}f} ±{spread:.{digits}f}"
