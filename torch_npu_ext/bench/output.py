"""The CSV and JSON that every benchmark writes."""

import csv
import io
import json
import numbers
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def as_text(rows: Sequence[dict[str, Any]], form: str) -> str:
    """`form` is "csv" or "json"."""
    if form == "json":
        return json.dumps(rows, indent=2) + "\n"
    columns = list(rows[0])
    return csv_text([columns, *([row.get(column) for column in columns] for row in rows)])


def csv_text(rows: Iterable[Iterable[object]], ending: str = "\n") -> str:
    """Each row on one line, with no cell that a spreadsheet would run as a formula."""
    text = io.StringIO()
    csv.writer(text, lineterminator=ending).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if value is None or isinstance(value, numbers.Number):
        return value
    text = re.sub(r"[\r\n]", " ", str(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
