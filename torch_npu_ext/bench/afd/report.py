"""The figures of `bench afd` as a table or as records."""

from collections.abc import Sequence
from typing import Any

import torch
from rich import box
from rich.table import Table

from torch_npu_ext.bench.afd.schedulers import Figure
from torch_npu_ext.bench.output import FORMAT_VERSION, cpu_name


def records(figures: Sequence[Figure]) -> list[dict[str, Any]]:
    return [
        {
            "format_version": FORMAT_VERSION,
            **figure._replace(median=round(figure.median, 2), p99=round(figure.p99, 2))._asdict(),
            "cpu": cpu_name(),
            "torch": str(torch.__version__),
        }
        for figure in figures
    ]


def as_table(figures: Sequence[Figure]) -> Table:
    table = Table(
        title=f"attention/FFN exchange on {cpu_name()}",
        caption=(
            "wake-up: from a busy peer process's last flag until the call returns. round trip: one "
            "attention and one FFN process, hidden size 7168, bf16, 8 + 1 identity experts. "
            "copy: 9 rows for each token, each way; of crossing rows: 1 out and 9 back."
        ),
        box=box.SIMPLE_HEAD,
    )
    for name in ("measure", "op", "median", "p99", "unit"):
        table.add_column(name, justify="right" if name in ("median", "p99") else "left")
    for measure, op, unit, median, p99 in figures:
        table.add_row(measure, op, f"{median:.1f}", f"{p99:.1f}", unit)
    return table
