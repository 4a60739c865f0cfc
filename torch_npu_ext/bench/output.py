"""The CSV and JSON that every benchmark writes."""

import csv
import io
import json
import platform
from collections.abc import Sequence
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
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
