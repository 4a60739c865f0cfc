"""npu-ext bench afd"""

from collections.abc import Sequence
from typing import TextIO

import click
import torch
from rich import box
from rich.console import Console
from rich.table import Table

from torch_npu_ext.bench.afd_round_trip import measure_round_trips
from torch_npu_ext.bench.afd_schedulers import Figure, measure_schedulers
from torch_npu_ext.bench.report import FORMAT_VERSION, as_csv, as_json, cpu_name
from torch_npu_ext.jit.toolchain import CompilerMissing, host_toolchain


@click.command()
@click.option("--samples", type=click.IntRange(min=1), default=5000, help="Calls for each time.")
@click.option(
    "--round-trips", type=click.IntRange(min=1), default=1000, help="For each way and batch size."
)
@click.option(
    "--idle-seconds",
    type=click.FloatRange(min=0.01, max=3600),
    default=1.0,
    help="The length of each of three idle waits.",
)
@click.option("--format", "form", type=click.Choice(["table", "csv", "json"]), default="table")
@click.option("--output", type=click.File("w", "utf-8", lazy=True), default="-", help="A file.")
def afd(samples: int, round_trips: int, idle_seconds: float, form: str, output: TextIO) -> None:
    """Time the attention/FFN schedulers and a layer's round trip, on two free CPU cores."""
    try:
        host_toolchain()
    except CompilerMissing as missing:
        raise click.ClickException(f"the exchange needs a C++ compiler, but {missing}.") from None
    figures = [*measure_schedulers(samples, idle_seconds), *measure_round_trips(round_trips)]
    if form == "table":
        Console(file=output, width=100).print(_as_table(figures))
        return
    rows = [
        {
            "format_version": FORMAT_VERSION,
            **figure._replace(median=round(figure.median, 2), p99=round(figure.p99, 2))._asdict(),
            "cpu": cpu_name(),
            "torch": str(torch.__version__),
        }
        for figure in figures
    ]
    output.write(as_json(rows) if form == "json" else as_csv(rows))


def _as_table(figures: Sequence[Figure]) -> Table:
    table = Table(
        title=f"attention/FFN exchange on {cpu_name()}",
        caption=(
            "wake-up: from a busy peer process's last flag until the call returns. round trip: one "
            "attention and one FFN process, hidden size 7168, bf16, 8 + 1 identity experts."
        ),
        box=box.SIMPLE_HEAD,
    )
    for name in ("measure", "op", "median", "p99", "unit"):
        table.add_column(name, justify="right" if name in ("median", "p99") else "left")
    for measure, op, unit, median, p99 in figures:
        table.add_row(measure, op, f"{median:.1f}", f"{p99:.1f}", unit)
    return table
