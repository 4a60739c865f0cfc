"""npu-ext bench"""

from typing import TextIO

import click
import torch
from rich.console import Console

from torch_npu_ext.bench import report
from torch_npu_ext.bench.attention import (
    COMPILED_FLEX,
    SDPA,
    TOLERANCES,
    Measurement,
    Problem,
    Setup,
    WrongResult,
    measure,
)
from torch_npu_ext.bench.first_call import measure_first_call
from torch_npu_ext.bench.variants import VARIANTS
from torch_npu_ext.jit.toolchain import CompilerMissing, host_toolchain

_POSITIVE = click.IntRange(min=1)
_DEFAULT = Setup()


@click.group()
def bench() -> None:
    """Measure speed."""


@bench.command()
@click.option(
    "--variant",
    "variants",
    type=click.Choice(list(VARIANTS)),
    multiple=True,
    help="Repeat it for several.  [default: all]",
)
@click.option(
    "--phase",
    type=click.Choice(["forward", "forward_backward", "first_call"]),
    default="forward",
    help="first_call times a new mod in a new process, compilation included.",
)
@click.option("--batch", type=_POSITIVE, default=_DEFAULT.batch)
@click.option("--heads", type=_POSITIVE, default=_DEFAULT.heads)
@click.option("--length", type=_POSITIVE, default=_DEFAULT.length)
@click.option("--head-dim", type=_POSITIVE, default=_DEFAULT.head_dim)
@click.option("--dtype", type=click.Choice(list(TOLERANCES)), default=_DEFAULT.dtype)
@click.option("--threads", type=_POSITIVE, help="[default: torch's]")
@click.option("--rounds", type=_POSITIVE, help="Samples of each.  [default: 21; first_call: 1]")
@click.option("--format", "form", type=click.Choice(["table", "csv", "json"]), default="table")
@click.option("--output", type=click.File("w", "utf-8", lazy=True), default="-", help="A file.")
def attention(
    variants: tuple[str, ...],
    phase: str,
    batch: int,
    heads: int,
    length: int,
    head_dim: int,
    dtype: str,
    threads: int | None,
    rounds: int | None,
    form: str,
    output: TextIO,
) -> None:
    """Time flex_attention against torch's compiled flex_attention and SDPA, on the CPU."""
    try:
        host_toolchain()
    except CompilerMissing as missing:
        raise click.ClickException(f"both sides need a C++ compiler, but {missing}.") from None
    if threads:
        torch.set_num_threads(threads)
    setup = Setup(batch, heads, length, head_dim, dtype)
    measurements: list[Measurement] = []
    wrong = []
    for name in dict.fromkeys(variants or VARIANTS):
        click.echo(f"Measuring {name}", err=True)
        try:
            if phase == "first_call":
                measurements += measure_first_call(name, setup, rounds or 1)
            else:
                problem = Problem(name, setup, backward=phase == "forward_backward")
                measurements += measure(problem, (COMPILED_FLEX, SDPA), rounds or 21)
        except WrongResult as error:
            wrong.append(str(error))
    if measurements and form == "table":
        Console(file=output, width=100).print(report.as_table(measurements, setup))
    elif measurements:
        output.write((report.as_csv if form == "csv" else report.as_json)(measurements, setup))
    if wrong:
        raise click.ClickException("\n".join(wrong))
