"""Draws attention's times as bars, beside the time at the machine's peak."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from torch_npu_ext.bench.attention.comparison import captions, comparisons, peers_in
from torch_npu_ext.bench.attention.problem import OURS, Measurement
from torch_npu_ext.bench.attention.report import machine_name

_FORMATS = (".png", ".svg", ".pdf")
# One for each implementation that can share a table. They are told apart if colour-blind.
_COLOURS = ("#0072b2", "#e69f00", "#999999", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")


def why_no_chart(file: Path) -> str | None:
    if file.suffix.lower() not in _FORMATS:
        return f"end the name with one of {', '.join(_FORMATS)}."
    if importlib.util.find_spec("matplotlib") is None:
        return "it needs matplotlib. Install this package's bench extra."
    return None


def draw_chart(file: Path, measurements: Sequence[Measurement]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = comparisons(measurements)
    shared, labels = captions(rows)
    names = [OURS, *peers_in(rows)]
    width = 0.84 / len(names)
    inches = max(7.0, 1.7 * len(names), 0.45 * len(names) * len(rows))  # The legend must fit too.
    figure = Figure(figsize=(inches, 3.8), layout="constrained")
    axes = figure.subplots()
    for slot, (name, colour) in enumerate(zip(names, _COLOURS, strict=False)):
        present = {n: row for n, row in enumerate(rows) if name == OURS or name in row.peers}
        bars = axes.bar(
            [n + (slot + 0.5) * width - 0.42 for n in present],
            [row.peers.get(name, row.ours).timing.median_ms for row in present.values()],
            width,
            color=colour,
            label=name,
        )
        if name != OURS:
            factors = [f"{row.speedup(name):.1f}x" for row in present.values()]
            axes.bar_label(bars, factors, padding=2, fontsize="small")
    peaks = [row.ours.limits.peak_limit_ms if row.ours.limits else None for row in rows]
    limits = {n: ms for n, ms in enumerate(peaks) if ms}
    if limits:
        left, right = ([n + side for n in limits] for side in (-0.45, 0.45))
        axes.hlines(list(limits.values()), left, right, "black", "dotted", label="at peak")
    axes.set_xticks(range(len(rows)), [label.replace(" ", "\n") for label in labels])
    axes.set_ylabel("ms (lower is faster)")
    axes.margins(x=0.02, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"{shared}, on {machine_name()}", fontsize="medium")
    figure.legend(loc="outside lower center", ncols=len(names) + 1, frameon=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"svg.fonttype": "none"}):  # text as text keeps an SVG small
        figure.savefig(file)
