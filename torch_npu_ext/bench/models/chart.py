"""Draws speed-ups as bars."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from torch_npu_ext.bench.models.job import BadRequest, Outcome, Settings
from torch_npu_ext.bench.models.summary import heading

_FORMATS = (".png", ".svg", ".pdf")


def check_chart(file: Path, settings: Settings) -> None:
    if settings.accuracy:
        raise BadRequest("--chart draws speed-ups, which --accuracy lacks. Use --performance.")
    if settings.simulated:
        raise BadRequest("--chart draws speed-ups, and the simulator has no times. Leave it out.")
    if file.suffix.lower() not in _FORMATS:
        raise BadRequest(f"--chart {file}: end the name with one of {', '.join(_FORMATS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise BadRequest("--chart needs matplotlib. Install this package's bench extra.")


def draw_chart(file: Path, outcomes: Sequence[Outcome], settings: Settings) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.6 + 0.4 * len(outcomes)), layout="constrained")
    axes = figure.subplots()
    rows = range(len(outcomes))
    speedups = [each.figures["speedup"] if each.succeeded else 0.0 for each in outcomes]
    labels = [
        f"{speedup:.2f}x ({each.backend})" if each.succeeded else each.status
        for each, speedup in zip(outcomes, speedups, strict=True)
    ]
    axes.bar_label(axes.barh(rows, speedups), labels, padding=4)
    axes.axvline(1, color="grey", linestyle="--", linewidth=1, zorder=0)
    axes.set_yticks(rows, [each.name for each in outcomes], parse_math=False)
    axes.invert_yaxis()
    axes.set_xlim(0, 1.5 * max(1, *speedups))
    axes.set_xlabel("Speed-up over eager")
    axes.set_title(heading(settings), fontsize="medium")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file)
