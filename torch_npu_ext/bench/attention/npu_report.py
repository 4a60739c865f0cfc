"""Measurements on `npu` as a table or as records. docs/benchmarks.md describes the columns."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Table

from torch_npu_ext.bench.attention import report
from torch_npu_ext.bench.attention.npu_cost import NpuMeasurement
from torch_npu_ext.bench.attention.npu_peers import VENDOR_OP
from torch_npu_ext.bench.attention.problem import EAGER_FLEX, SDPA, Setup
from torch_npu_ext.check import device as npu

_PEER_NAMES = {SDPA: "SDPA", VENDOR_OP: "vendor's op", EAGER_FLEX: "torch's flex"}
_COUNTS_CAPTION = (
    "Counts of one call on the SIMULATOR. They are not hardware results, and it has no times.\n"
    "attention: launches of fused attention kernels, forward + backward. reads: by the host.\n"
    "pairs: the scores that the vendor's ops compute in forward, relative to the visible blocks.\n"
)
_TIMES_CAPTION = "Median ms ± half the interquartile range. Only the simulator counts launches.\n"
_ERROR_CAPTION = "error: the largest against float64, relative to the largest value."


def records(measurements: Sequence[NpuMeasurement], setup: Setup) -> list[dict[str, Any]]:
    return [
        {
            **report.record(measured, setup),
            "device": npu.device_name(),
            "simulated": npu.is_simulated(),
            "mode": measured.mode,
            "mask": measured.mask,
            **measured.cost._asdict(),
            "visible_block_pairs": measured.visible_block_pairs,
        }
        for measured in measurements
    ]


def as_table(measurements: Sequence[NpuMeasurement], setup: Setup) -> Table:
    is_simulated = npu.is_simulated()
    table = Table(
        title=report.heading(measurements[0].phase, setup, npu.device_name()),
        caption=(_COUNTS_CAPTION if is_simulated else _TIMES_CAPTION) + _ERROR_CAPTION,
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
        min_width=96,
    )
    for name in ("variant", "mode", "mask", "route"):
        table.add_column(name)
    figures = ("attention", "launches", "reads", "pairs") if is_simulated else ("ms",)
    for name in ("error", "peak MiB", *figures):
        table.add_column(name, justify="right")
    for measured in measurements:
        table.add_row(
            *(measured.variant, measured.mode, measured.mask or "-"),
            _PEER_NAMES.get(measured.implementation, measured.route),
            f"{measured.error:.0e}",
            f"{measured.cost.peak_bytes / 2**20:.1f}",
            *([report.timing_cell(measured.timing)] if measured.timing else _counts(measured)),
        )
    return table


def _counts(measured: NpuMeasurement) -> list[str]:
    cost = measured.cost
    ways = (cost.forward_attention_launches, cost.backward_attention_launches)
    pairs = cost.forward_score_pairs
    return [
        " + ".join(str(launches) for launches in ways if launches is not None),
        str(cost.launches),
        str(cost.host_reads),
        "-" if pairs is None else f"{pairs / measured.visible_block_pairs:.2f}x",
    ]
