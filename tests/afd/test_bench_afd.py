"""npu-ext bench afd. It asserts no speed."""

import csv
import json
import statistics
import sys

import pytest
from click.testing import CliRunner

from torch_npu_ext.bench.afd.schedulers import Figure
from torch_npu_ext.cli import bench_afd
from torch_npu_ext.cli.main import main


def bench(*arguments):
    result = CliRunner().invoke(main, ["bench", "afd", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.processes
def test_it_measures_every_figure(monkeypatch):
    samples, summarise = [], Figure.of
    monkeypatch.setattr(Figure, "of", lambda *row: samples.append(row[-1]) or summarise(*row))
    options = ("--samples", "20", "--idle-seconds", "0.02", "--round-trips", "3")
    rows = json.loads(bench(*options, "--format", "json"))
    assert [row["measure"] for row in rows[:6]] == ["ready call"] * 4 + ["wake-up", "idle wait"]
    names = ("workers", "compiled ops", "compiled ops, each of 8 layers", "Gloo send/recv")
    names += ("copy", "copy of crossing rows")
    ways = [("round trip", name) for name in names]
    assert [(row["measure"], row["op"]) for row in rows[6:]] == [
        (f"{measure}, batch {batch}", way)
        for batch in (1, 30)
        for measure, way in [*ways, *[("memory growth", "workers")] * (sys.platform == "linux")]
    ]
    assert all(row["cpu"] for row in rows)
    for row, taken in zip(rows, samples, strict=True):
        asked = {"ready call": 20, "wake-up": 20, "idle wait": 3, "round trip": 3}
        assert len(taken) == asked.get(row["measure"].partition(",")[0], 1)
        assert row["median"] == round(statistics.median(taken), 2)
        assert row["p99"] == round(max(taken), 2)  # With so few samples it is the largest.
        assert row["unit"] == "KiB" or min(taken) >= 0


def test_the_table_and_the_csv(monkeypatch):
    figure = Figure.of("wake-up", "an_op", "us", [float(7 * n % 201) for n in range(201)])
    monkeypatch.setattr(bench_afd, "measure_schedulers", lambda *_: [figure])
    monkeypatch.setattr(bench_afd, "measure_round_trips", lambda _: [])
    assert "wake-up an_op 100.0 198.0 us" in " ".join(bench().split())
    (row,) = csv.DictReader(bench("--format", "csv").splitlines())
    assert (row["median"], row["p99"], row["unit"]) == ("100.0", "198.0", "us")
