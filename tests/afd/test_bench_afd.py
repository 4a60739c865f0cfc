"""npu-ext bench afd. It asserts no speed."""

import csv
import json

from click.testing import CliRunner

from torch_npu_ext.bench.afd_schedulers import Figure
from torch_npu_ext.cli import bench_afd
from torch_npu_ext.cli.main import main


def bench(*arguments):
    result = CliRunner().invoke(main, ["bench", "afd", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_it_measures_all_three_figures():
    rows = json.loads(bench("--samples", "20", "--idle-seconds", "0.02", "--format", "json"))
    assert [row["measure"] for row in rows] == ["ready call"] * 4 + ["wake-up", "idle wait"]
    assert all(0 <= row["median"] <= row["p99"] and row["cpu"] for row in rows)


def test_the_table_and_the_csv(monkeypatch):
    figure = Figure.of("wake-up", "an_op", "us", [float(n) for n in range(201)])
    monkeypatch.setattr(bench_afd, "measure_schedulers", lambda *_: [figure])
    assert "wake-up an_op 100.0 198.0 us" in " ".join(bench().split())
    (row,) = csv.DictReader(bench("--format", "csv").splitlines())
    assert (row["median"], row["p99"], row["unit"]) == ("100.0", "198.0", "us")
