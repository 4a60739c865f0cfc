"""Counts the work that the simulated device is given."""

import contextlib
import contextvars
import dataclasses
import functools
import threading
from collections import Counter
from collections.abc import Iterable, Iterator

import torch

from torch_npu_ext.sim import cann, hccl, state


@dataclasses.dataclass(eq=False)
class Counters:
    """What all threads did inside a `with` block. The figures are complete when it ends."""

    launches: Counter[str] = dataclasses.field(default_factory=Counter)
    host_reads: int = 0
    peak_bytes: int = 0
    score_pairs: int = 0
    graphs_compiled: int = 0
    graph_runs: int = 0
    queue_waits: int = 0
    ai_cpu_launches: int = 0
    collectives: Counter[str] = dataclasses.field(default_factory=Counter)
    collective_bytes: Counter[str] = dataclasses.field(default_factory=Counter)


_SLOW_IN_INT64 = frozenset(
    {"fmod", "pow", "bitwise_left_shift", "bitwise_right_shift", "__lshift__", "__rshift__"}
    | {"Mod", "Pow", "LeftShift", "RightShift"}
)
_lock = threading.Lock()
# Each open block, with the bytes that were allocated when it began.
_open: dict[Counters, int] = {}
_is_paused = contextvars.ContextVar("is_paused", default=False)


@contextlib.contextmanager
def counters() -> Iterator[Counters]:
    """Counts launches, collectives, host reads, peak bytes and more. Blocks may nest."""
    if not state.is_enabled:
        raise RuntimeError("sim.counters() only counts on the simulator. Call sim.enable() first.")
    counted, copies_before = Counters(), cann.runtime().sim_host_reads()
    calls_before, bytes_before = hccl.traffic()
    with _lock:
        _open[counted] = _allocated_bytes()
    try:
        yield counted
    finally:
        note_memory()
        with _lock:
            del _open[counted]
        counted.host_reads += cann.runtime().sim_host_reads() - copies_before
        calls, sizes = hccl.traffic()
        counted.collectives, counted.collective_bytes = calls - calls_before, sizes - bytes_before


def _allocated_bytes() -> int:
    statistics = torch.get_device_module("npu").memory_stats_as_nested_dict()
    return int(statistics["allocated_bytes"]["all"]["current"]) if statistics else 0


def note_memory(scratch_bytes: int = 0) -> None:
    """Samples the allocator, whose own peak belongs to the user and must not be reset."""
    if _open:
        in_use = _allocated_bytes() + scratch_bytes
        with _lock:
            for counted, before in _open.items():
                counted.peak_bytes = max(counted.peak_bytes, in_use - before)


def count_launch(name: str) -> None:
    if _is_paused.get():
        return
    with _lock:
        for counted in _open:
            counted.launches[name] += 1


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For arithmetic that the device would not do, such as that of a capture."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


def _add(field: str, amount: int) -> None:
    if _is_paused.get():
        return
    with _lock:
        for counted in _open:
            setattr(counted, field, getattr(counted, field) + amount)


def count_host_read() -> None:
    _add("host_reads", 1)


def note_operands(op: str, operands: Iterable[object]) -> None:
    """Counts an op that these operands would send to the device's CPU. `op` is ATen's or GE's."""
    if op in _SLOW_IN_INT64 and state.chip.has_slow_int64:
        dtypes = [operand.dtype for operand in operands if isinstance(operand, torch.Tensor)]
        if functools.reduce(torch.promote_types, dtypes) is torch.int64:
            _add("ai_cpu_launches", 1)


def watch_stream_handles() -> None:
    """On hardware, reading a stream's handle waits for the host's queue. Hashing one reads it."""
    stream = torch.get_device_module("npu").Stream
    handle = stream.npu_stream

    def read_handle(instance: object) -> object:
        _add("queue_waits", 1)
        return handle.__get__(instance)

    stream.npu_stream = property(read_handle)


def count_score_pairs(pairs: int) -> None:
    _add("score_pairs", pairs)


def count_graph_compiled() -> None:
    _add("graphs_compiled", 1)


def count_graph_run() -> None:
    _add("graph_runs", 1)
