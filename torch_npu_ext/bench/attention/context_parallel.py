"""What one training step of attention costs each rank when Gloo ranks share a sequence."""

import ctypes
import gc
import math
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing

from torch_npu_ext.attention.flex import flex_attention
from torch_npu_ext.bench.output import cpu_name
from torch_npu_ext.mods.tracer import Mod

WINDOW, DOCUMENT = 512, 700
VARIANTS = ("causal", "causal_balanced", "window", "documents")
_MIB, _PEAK_SAMPLES = 2**20, 3
# Freed blocks go straight back to the system, so that they can neither hide nor inflate a peak.
_EXACT_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "0"}
_PROCESS = Path("/proc/self")


class Shape(NamedTuple):
    """Of query, key and value alike, with one batch entry, in float32."""

    heads: int = 4
    length: int = 8192
    head_dim: int = 64


Step = Callable[[], Callable[[], object]]  # It runs forward, and returns backward.
Probe = Callable[[Step, int], dict[str, Any]]


def measure(
    variants: Sequence[str], rank_counts: Sequence[int], shape: Shape, rounds: int
) -> list[dict[str, Any]]:
    """A row for each variant, number of ranks and rank. With 0 rounds nothing is timed."""
    rows = []
    for count in sorted({1, *rank_counts}):
        with mock.patch.dict(os.environ, _EXACT_MALLOC):
            found = _on_ranks(count, _bytes_and_memory, variants, shape, rounds)
        # That allocator is slow, so other processes are timed.
        times = _on_ranks(count, _times, variants, shape, rounds) if rounds else {}
        rows += [
            {"variant": variant, "ranks": count, "rank": rank, **figures}
            | times.get((variant, rank), {})
            for (variant, rank), figures in found.items()
        ]
    alone = {row["variant"]: row for row in rows if row["ranks"] == 1}
    for row in rows if rounds else ():
        row["speed_up"] = round(alone[row["variant"]]["step_ms"] / row["step_ms"], 2)
    rows.sort(key=lambda row: (variants.index(row["variant"]), row["ranks"], row["rank"]))
    return rows


def setting(shape: Shape) -> dict[str, Any]:
    return {**shape._asdict(), "cpu": cpu_name(), "torch": torch.__version__}


def _on_ranks(count: int, *work: Any) -> dict[tuple[str, int], dict[str, Any]]:
    results = multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (count, str(Path(folder) / "store"), results, *work)
        torch.multiprocessing.spawn(_rank, arguments, nprocs=count)
    return {key: figures for _ in range(count) for key, figures in results.get().items()}


def _rank(
    rank: int,
    count: int,
    store: str,
    results: Any,
    probe: Probe,
    variants: Sequence[str],
    shape: Shape,
    rounds: int,
) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, count), rank=rank, world_size=count)
    results.put({(variant, rank): probe(_step(variant, shape), rounds) for variant in variants})
    dist.barrier()
    dist.destroy_process_group()


def _mask(variant: str, length: int) -> Mod:
    if variant == "window":
        return lambda b, h, i, j: (i >= j) & (i - j < WINDOW)
    if variant == "documents":
        ids = torch.arange(length) // DOCUMENT
        return lambda b, h, i, j: (ids[i] == ids[j]) & (i >= j)
    return lambda b, h, i, j: i >= j


def _step(variant: str, shape: Shape) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    tensors = torch.randn(4, 1, *shape).unbind()
    if (count := dist.get_world_size()) > 1:
        mesh = init_device_mesh("cpu", (count,))
        tensors = tuple(distribute_tensor(each, mesh, [Shard(2)]) for each in tensors)
    *qkv, grad_out = tensors
    query, key, value = (tensor.requires_grad_() for tensor in qkv)
    mask_mod, balanced = _mask(variant, shape.length), variant == "causal_balanced"

    def step() -> Callable[[], object]:
        out = flex_attention(query, key, value, mask_mod=mask_mod, balanced=balanced)
        return lambda: torch.autograd.grad(out, qkv, grad_out)

    return step


def _bytes_and_memory(step: Step, _rounds: int) -> dict[str, Any]:
    backward, of_forward = _traffic(step)
    _, of_backward = _traffic(backward)
    del backward, _
    peaks: list[Any] = [None, None]
    if (_PROCESS / "clear_refs").exists():
        # Linux counts resident pages in batches, and can miss some megabytes of a brief peak.
        peaks = list(map(max, *(_peaks_mib(step) for _ in range(_PEAK_SAMPLES))))
    return {
        "forward_sent_mib": of_forward[0],
        "forward_received_mib": of_forward[1],
        "backward_sent_mib": of_backward[0],
        "backward_received_mib": of_backward[1],
        "forward_peak_mib": peaks[0],
        "step_peak_mib": peaks[1],
    }


def _traffic(work: Callable[[], Any]) -> tuple[Any, list[float]]:
    """The result, and the MiB that the profiler saw go out and come in."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        result = work()
    sent = received = 0
    for event in profile.events():
        if event.name.endswith("functional::all_to_all_single"):
            sent += math.prod(event.input_shapes[0])
            received += sum(event.concrete_inputs[1])
    return result, [round(count * torch.float32.itemsize / _MIB, 2) for count in (sent, received)]


def _peaks_mib(step: Step) -> list[float]:
    """The rise of resident memory in forward and in the whole step."""

    def status(field: str) -> float:
        found = re.search(rf"{field}:\s+(\d+)", (_PROCESS / "status").read_text())
        return int(found[1]) / 1024 if found else math.nan

    # Tensors that an earlier step left in a cycle, and holes in the heap, would hide this peak.
    gc.collect()
    dist.barrier()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    (_PROCESS / "clear_refs").write_text("5")
    before = status("VmRSS")
    backward = step()
    in_forward = status("VmHWM")
    backward()
    return [round(peak - before, 1) for peak in (in_forward, status("VmHWM"))]


def _times(step: Step, rounds: int) -> dict[str, Any]:
    """Medians. A step ends when its last rank does, and `busy_ms` is this rank's processor time."""
    step()()
    samples = []
    for _ in range(rounds):
        dist.barrier()
        start, busy_start = time.perf_counter(), time.process_time()
        step()()
        busy = time.process_time() - busy_start
        dist.barrier()
        samples.append((time.perf_counter() - start, busy))
    whole, busy = (round(1000 * statistics.median(each), 1) for each in zip(*samples, strict=True))
    return {"busy_ms": busy, "step_ms": whole}
