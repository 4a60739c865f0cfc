"""What the machine allows: the rates at which it multiplies and adds, and reads memory."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from torch_npu_ext.bench.attention.probes import Probes
from torch_npu_ext.bench.timing import Timing
from torch_npu_ext.cpu.pages import in_huge_pages
from torch_npu_ext.jit.cache import NotInCache
from torch_npu_ext.jit.toolchain import CompilerMissing, host_toolchain

_MATMUL_SIDE = 2048
_READ_BYTES = 512 << 20  # several times any cache
_PEAK_TASKS_PER_THREAD = 100
_MATMUL, _SUM, _READ, _PEAK = "matmul", "sum", "read", "peak"


class Limits(NamedTuple):
    """The rates, and the time that a problem would take if one of them alone held it back."""

    matmul_gflop_per_s: float
    read_gb_per_s: float
    matmul_limit_ms: float
    memory_limit_ms: float
    peak_gflop_per_s: float | None
    peak_limit_ms: float | None


@functools.cache
def _loops() -> Probes | str:
    """Our own two probes, or why there are none."""
    try:
        return Probes(host_toolchain())
    except CompilerMissing as missing:
        return f"it takes a C++ compiler, but {missing}."
    except NotInCache as missing:
        return str(missing)


def why_no_peak() -> str | None:
    loops = _loops()
    return loops if isinstance(loops, str) else None


def _peak_tasks() -> int:
    return _PEAK_TASKS_PER_THREAD * torch.get_num_threads()


@functools.cache
def probes() -> dict[str, Callable[[], object]]:
    """To be timed in turns with the implementations, since the machine's speed drifts."""
    left, right, product = torch.rand(3, _MATMUL_SIDE, _MATMUL_SIDE)
    memory = in_huge_pages(torch.empty(_READ_BYTES // 4)).fill_(1)
    found: dict[str, Callable[[], object]] = {
        _MATMUL: lambda: torch.mm(left, right, out=product),
        _SUM: memory.sum,
    }
    if isinstance(loops := _loops(), Probes):
        found[_READ] = lambda: loops.read(memory)
        found[_PEAK] = lambda: loops.multiply_add(_peak_tasks())
    for probe in found.values():
        probe()
    return found


def limits_of(timings: Mapping[str, Timing], flop: float, read_bytes: int) -> Limits:
    def rate(amount: int, *names: str) -> float:
        """In billions for each second, by the fastest of these probes."""
        return amount / 1e6 / min(timings[name].median_ms for name in names if name in timings)

    matmul, read = rate(2 * _MATMUL_SIDE**3, _MATMUL), rate(_READ_BYTES, _SUM, _READ)
    peak = None
    if isinstance(loops := _loops(), Probes):
        peak = rate(loops.flop_per_task * _peak_tasks(), _PEAK)
    return Limits(
        matmul_gflop_per_s=matmul,
        read_gb_per_s=read,
        matmul_limit_ms=flop / 1e6 / matmul,
        memory_limit_ms=read_bytes / 1e6 / read,
        peak_gflop_per_s=peak,
        peak_limit_ms=None if peak is None else flop / 1e6 / peak,
    )
