"""What the machine allows: the rates at which torch multiplies matrices and reads memory."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from torch_npu_ext.bench.timing import Timing

_MATMUL_SIDE = 2048
_READ_BYTES = 512 << 20  # several times any cache
_MATMUL, _READ = "matmul", "read"


class Limits(NamedTuple):
    """The two rates, and the time that a problem would take if one of them alone held it back."""

    matmul_gflop_per_s: float
    read_gb_per_s: float
    matmul_limit_ms: float
    memory_limit_ms: float


@functools.cache
def probes() -> dict[str, Callable[[], object]]:
    """To be timed in turns with the implementations, since the machine's speed drifts."""
    left, right, product = torch.rand(3, _MATMUL_SIDE, _MATMUL_SIDE)
    memory = torch.ones(_READ_BYTES // 4)
    found: dict[str, Callable[[], object]] = {
        _MATMUL: lambda: torch.mm(left, right, out=product),
        _READ: memory.sum,
    }
    for probe in found.values():
        probe()
    return found


def limits_of(timings: Mapping[str, Timing], flop: float, read_bytes: int) -> Limits:
    flop_per_ms = 2 * _MATMUL_SIDE**3 / timings[_MATMUL].median_ms
    bytes_per_ms = _READ_BYTES / timings[_READ].median_ms
    rates = (flop_per_ms / 1e6, bytes_per_ms / 1e6)
    return Limits(*rates, flop / flop_per_ms, read_bytes / bytes_per_ms)
