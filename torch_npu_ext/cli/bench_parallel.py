"""npu-ext bench parallel"""

from typing import TextIO

import click
from rich.console import Console
from rich.table import Table

from torch_npu_ext.bench.attention.context_parallel import VARIANTS, Shape, measure, setting
from torch_npu_ext.bench.output import as_text
from torch_npu_ext.cli.device import require_compiler

_POSITIVE, _DEFAULT = click.IntRange(min=1), Shape()


@click.command()
@click.option(
    "--variant",
    "variants",
    type=click.Choice(VARIANTS),
    multiple=True,
    help="Repeat it for several.  [default: all]",
)
@click.option(
    "--ranks",
    "rank_counts",
    type=_POSITIVE,
    multiple=True,
    default=(2, 4),
    show_default=True,
    help="Processes of one thread each. Repeat it for several. One process is always measured too.",
)
@click.option("--heads", type=_POSITIVE, default=_DEFAULT.heads, show_default=True)
@click.option("--length", type=_POSITIVE, default=_DEFAULT.length, show_default=True)
@click.option("--head-dim", type=_POSITIVE, default=_DEFAULT.head_dim, show_default=True)
@click.option(
    "--rounds",
    type=click.IntRange(min=0),
    default=7,
    show_default=True,
    help="Timed steps. With 0, only bytes and memory are measured.",
)
@click.option("--format", "form", type=click.Choice(["table", "csv", "json"]), default="table")
@click.option("--output", type=click.File("w", "utf-8", lazy=True), default="-", help="A file.")
def parallel(
    variants: tuple[str, ...],
    rank_counts: tuple[int, ...],
    rounds: int,
    form: str,
    output: TextIO,
    **sizes: int,
) -> None:
    """Bytes, memory and time of each rank under context parallel, on the CPU."""
    require_compiler("the attention needs")
    shape = Shape(**sizes)
    rows = measure(list(dict.fromkeys(variants or VARIANTS)), rank_counts, shape, rounds)
    if form != "table":
        output.write(as_text([row | setting(shape) for row in rows], form))
        return
    title = ", ".join(f"{name} {value}" for name, value in setting(shape).items())
    table = Table(*(name.replace("_", " ").replace("mib", "MiB") for name in rows[0]), title=title)
    for row in rows:
        table.add_row(*map(str, row.values()))
    Console(file=output, width=150).print(table)
