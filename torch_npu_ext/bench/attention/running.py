"""Runs the cases that `bench attention` was asked for, and writes their results."""

import functools
import itertools
from collections.abc import Sequence
from typing import TextIO

import click
from rich.console import Console

from torch_npu_ext.attention.explanation import EAGER, TORCHAIR
from torch_npu_ext.bench.attention import npu_cost, npu_report, report
from torch_npu_ext.bench.attention.language_model import ModelMissing
from torch_npu_ext.bench.attention.limits import why_no_peak
from torch_npu_ext.bench.attention.npu_cost import NpuMeasurement
from torch_npu_ext.bench.attention.npu_peers import PEERS
from torch_npu_ext.bench.attention.problem import OURS, Measurement, Problem, Setup, WrongResult
from torch_npu_ext.bench.attention.suites import Case
from torch_npu_ext.bench.attention.variants import VARIANTS
from torch_npu_ext.bench.output import as_text
from torch_npu_ext.meta.attention.routes import TRITON
from torch_npu_ext.npu.generated.first_use import KernelRefused
from torch_npu_ext.ops.attention.routes import AUTO, RouteRefused


def on_cpu(suites: dict[str, list[Case]]) -> tuple[dict[str, list[Measurement]], list[str]]:
    """Each suite's measurements, and a message for each case that failed."""
    tables: dict[str, list[Measurement]] = {}
    wrong = []
    for suite, cases in suites.items():
        for case in cases:
            click.echo(f"Measuring {case.variant}" + (f" of {suite}" if suite else ""), err=True)
            try:
                tables[suite] = [*tables.get(suite, ()), *case.measure()]
            except (WrongResult, ModelMissing) as error:
                wrong.append(str(error))
    if any(each.limits for table in tables.values() for each in table) and (why := why_no_peak()):
        click.echo(f"The peak is left empty: {why}", err=True)
    return tables, wrong


def write_tables(tables: dict[str, list[Measurement]], form: str, output: TextIO) -> None:
    if form == "table":
        for measurements in tables.values():
            Console(file=output, width=180).print(report.as_table(measurements))
    elif tables and form == "markdown":
        output.write("\n".join(map(report.as_markdown, tables.values())))
    elif tables:
        rows = [row for name in tables for row in report.records(tables[name], name)]
        output.write(as_text(rows, form))


def on_npu(
    variants: Sequence[str],
    setup: Setup,
    backward: bool,
    modes: Sequence[str],
    masks: Sequence[str],
    rounds: int,
    with_triton: bool,
) -> tuple[list[NpuMeasurement], list[str]]:
    """The measurements, and a message for each one that failed."""
    measurements, wrong = [], []
    for name in dict.fromkeys(variants or VARIANTS):
        click.echo(f"Measuring {name}", err=True)
        problem = Problem(name, setup, backward=backward)
        ways = list(itertools.product(modes, masks if problem.variant.mask_mod else masks[:1]))
        entries = [(OURS, *way, AUTO) for way in ways]
        entries += [(OURS, *way, TRITON) for way in ways if with_triton and way[0] != TORCHAIR]
        entries += [(peer, EAGER, "", AUTO) for peer in PEERS if problem.variant.is_additive]
        takes = [functools.partial(npu_cost.measure, problem, *entry) for entry in entries]
        for take in (*takes, functools.partial(npu_cost.measure_torch, problem)):
            try:
                measurements.append(take(rounds))
            except (WrongResult, KernelRefused, RouteRefused) as error:
                wrong.append(str(error))
    return measurements, wrong


def write_npu_table(
    measurements: Sequence[NpuMeasurement], setup: Setup, form: str, output: TextIO
) -> None:
    if measurements and form == "table":
        Console(file=output, width=100).print(npu_report.as_table(measurements, setup))
    elif measurements:
        output.write(as_text(npu_report.records(measurements, setup), form))
