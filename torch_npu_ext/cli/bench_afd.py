"""npu-ext bench afd"""

from typing import TextIO

import click
from rich.console import Console

from torch_npu_ext.bench.afd import report
from torch_npu_ext.bench.afd.round_trip import measure_round_trips
from torch_npu_ext.bench.afd.schedulers import measure_schedulers
from torch_npu_ext.bench.output import as_text
from torch_npu_ext.cli.device import require_compiler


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
    require_compiler("the exchange needs")
    figures = [*measure_schedulers(samples, idle_seconds), *measure_round_trips(round_trips)]
    if form == "table":
        Console(file=output, width=100).print(report.as_table(figures))
    else:
        output.write(as_text(report.records(figures), form))
