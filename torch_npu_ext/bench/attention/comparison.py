"""Groups measurements into rows of ours beside its peers, for tables and charts."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_npu_ext.bench.attention.problem import OURS, Measurement, Setup


class Comparison(NamedTuple):
    ours: Measurement
    peers: dict[str, Measurement]

    def speedup(self, peer: str) -> float:
        return self.peers[peer].timing.median_ms / self.ours.timing.median_ms


def comparisons(measurements: Sequence[Measurement]) -> list[Comparison]:
    """Each measurement of ours is followed by those of its peers."""
    rows: list[Comparison] = []
    for measured in measurements:
        if measured.implementation == OURS:
            rows.append(Comparison(measured, {}))
        else:
            rows[-1].peers[measured.implementation] = measured
    return rows


def peers_in(rows: Sequence[Comparison]) -> list[str]:
    return sorted({peer for row in rows for peer in row.peers})


def shape_words(setup: Setup) -> list[str]:
    heads = f"H{setup.heads}" + (f"/{setup.kv_heads}" if setup.kv_heads else "")
    queries = [f"Q{setup.queries}"] if setup.queries else []
    return [
        f"B{setup.batch}",
        heads,
        *queries,
        f"S{setup.length}",
        f"D{setup.head_dim}",
        setup.dtype,
    ]


def captions(rows: Sequence[Comparison]) -> tuple[str, list[str]]:
    """What all rows have in common, and for each row its variant and what sets it apart."""
    described = [[row.ours.phase.replace("_", " "), *shape_words(row.ours.setup)] for row in rows]
    shared = [word for word in described[0] if all(word in words for words in described)]
    usual = {*shared, *shape_words(Setup())}
    labels = [
        " ".join([row.ours.variant.rpartition("/")[2], *(w for w in words if w not in usual)])
        for row, words in zip(rows, described, strict=True)
    ]
    return " ".join(shared), labels
