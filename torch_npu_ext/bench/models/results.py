"""Appends outcomes to CSV files. The columns are described in docs/models.md."""

import math
import re
from decimal import Decimal
from pathlib import Path

from torch_npu_ext.bench.models.job import BadRequest, Outcome, Settings
from torch_npu_ext.bench.output import csv_text
from torch_npu_ext.compat.compilers import COMPILE_PHASES

_DYNAMO = ("calls_captured", "unique_graphs", "graph_breaks", "unique_graph_breaks")
_SPEED = (
    "speedup",
    "abs_latency",
    "compilation_latency",
    "compression_ratio",
    "eager_peak_mem",
    "dynamo_peak_mem",
)
COUNTERS = ("launches", "host_reads", "score_pairs")
_DETAILS = (
    "status",
    "backend",
    *(f"{side}_{counter}" for counter in COUNTERS for side in ("eager", "dynamo")),
)


def file_name_for(name: str) -> str:
    """One path component, whatever `name` holds."""
    return re.sub(r"[^\w.-]|^\.|^$", "_", name)


class ResultFiles:
    def __init__(
        self, settings: Settings, output: Path | None, folder: Path, tag: str | None
    ) -> None:
        """Raises now, before any model has run, if a row could not be appended."""
        self._settings, self._tag = settings, tag
        kind = "accuracy" if settings.accuracy else "speedup"
        self.main = folder / (output or f"{kind}_{file_name_for(settings.backend)}.csv")
        # The details have a file of their own, so that this one keeps upstream's columns.
        middles = {
            self.main: ("accuracy", *_DYNAMO) if settings.accuracy else (*_SPEED, *_DYNAMO),
            self.main.with_name(f"details_{self.main.name}"): _DETAILS,
        }
        if not (settings.accuracy or settings.simulated):
            middles[self.main.with_name(f"{self.main.stem}_compilation_metrics.csv")] = (
                COMPILE_PHASES
            )
        start = ["dev", "name", "batch_size", *["tag"] * (tag is not None)]
        self._columns = {file: [*start, *rest] for file, rest in middles.items()}
        try:
            self.main.parent.mkdir(parents=True, exist_ok=True)
            for file, columns in self._columns.items():
                _checked_text(file, columns)
            for file in self._columns:
                file.open("a").close()
        except OSError as error:
            raise BadRequest(
                f"cannot write {self.main} ({error}). Pass another --output or --output-directory."
            ) from None

    def append(self, outcome: Outcome) -> None:
        values = {
            "dev": self._settings.device_label,
            "name": outcome.name,
            "batch_size": outcome.batch_size,
            "tag": self._tag,
            "accuracy": outcome.status,
            "status": outcome.status,
            "backend": outcome.backend,
            # Upstream's readers parse every cell as a number, and take 0 for a failure.
            **dict.fromkeys(_DYNAMO, 0),
            **dict.fromkeys(() if outcome.succeeded else (*_SPEED, *COMPILE_PHASES), 0.0),
            **outcome.figures,
        }
        for file, columns in self._columns.items():
            old = _checked_text(file, columns)
            ending = "\r\n" if "\r\n" in old else "\n"
            unended = ending if old and not old.endswith("\n") else ""
            row = [_rounded(values.get(column, "")) for column in columns]
            with file.open("a", encoding="utf-8", errors="backslashreplace", newline="") as stream:
                stream.write(unended + csv_text([row] if old else [columns, row], ending))


def _checked_text(file: Path, columns: list[str]) -> str:
    text = file.read_bytes().decode("utf-8-sig", errors="replace") if file.exists() else ""
    first_line = text.splitlines()[0][:1000] if text else ""
    if text and first_line.replace('"', "").split(",") != columns:
        raise BadRequest(
            f"{file} has other columns, so it was left as it is. Its first line is "
            f"{first_line!r}, and this run writes {','.join(columns)!r}. "
            "Pass another --output, or move the file away."
        )
    return text


def _rounded(value: object) -> object:
    """A Decimal keeps its trailing zeros, and is still written as a number."""
    return Decimal(f"{value:.6f}") if isinstance(value, float) and math.isfinite(value) else value
