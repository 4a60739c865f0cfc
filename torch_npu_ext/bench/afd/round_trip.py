"""One layer's round trip between two processes: the workers, the ops, plain Gloo, and copies."""

import contextlib
import dataclasses
import datetime
import multiprocessing
import resource
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_npu_ext import afd
from torch_npu_ext.bench.afd.gloo import ATTENTION_RANK, FFN_RANK, GlooExchange
from torch_npu_ext.bench.afd.public_ops import LAYERS, OpsExchange, compiled
from torch_npu_ext.bench.afd.schedulers import Figure

# One layer of DeepSeek-V3.
CONFIG = afd.Config(hidden_size=7168, experts=256, top_k=8, shared_expert=True, batch_size=30)
_BATCHES = (1, 30)
_BLOCK, _WARM_UP = 50, 3  # calls in a row, and those before them that are not timed
_MANY_LAYERS = f"compiled ops, each of {LAYERS} layers"
_PATIENCE = datetime.timedelta(minutes=5)
_STATM = Path("/proc/self/statm")


def measure_round_trips(samples: int) -> Iterator[Figure]:
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        store_file = str(Path(folder) / "store")
        spawning = multiprocessing.get_context("spawn")
        peer = spawning.Process(target=_serve, args=(store_file, samples), daemon=True)
        peer.start()
        try:
            group, gloo = _join(store_file, ATTENTION_RANK)
            plain, by_ops = GlooExchange(gloo, CONFIG), _open_ops(group)
            with afd.AttentionWorker(CONFIG, group) as worker:
                for batch, ops in zip(_BATCHES, by_ops, strict=True):
                    with ops.windows:
                        yield from _measure(worker, ops, plain, batch, samples)
            plain.finish()
            peer.join(_PATIENCE.total_seconds())
        finally:
            peer.kill()
            torch.set_num_threads(threads)


def _join(store_file: str, rank: int) -> tuple[Any, Any]:
    torch.set_num_threads(1)  # a core for each rank
    store = dist.FileStore(store_file, 2)
    store.set_timeout(_PATIENCE)
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("plain", store), rank, 2, _PATIENCE)
    return dist.ProcessGroup(store, rank, 2), gloo


def _identity(x: Tensor, counts: dict[int, int], layer: int) -> Tensor:
    return x


def _open_ops(group: Any) -> list[OpsExchange]:
    return [OpsExchange(group, dataclasses.replace(CONFIG, batch_size=size)) for size in _BATCHES]


def _block_lengths(samples: int) -> list[int]:
    return [_WARM_UP + min(_BLOCK, samples - done) for done in range(0, samples, _BLOCK)]


def _serve(store_file: str, samples: int) -> None:
    group, gloo = _join(store_file, FFN_RANK)
    threads = [
        threading.Thread(target=GlooExchange(gloo, CONFIG).serve, args=(_identity,)),
        threading.Thread(target=_serve_ops, args=(_open_ops(group), samples)),
    ]
    for thread in threads:
        thread.start()
    with afd.FfnWorker(CONFIG, _identity, group) as worker:
        worker.serve()
    for thread in threads:
        thread.join()


def _serve_ops(by_ops: list[OpsExchange], samples: int) -> None:
    for ops in by_ops:
        with ops.windows:
            graphs = compiled(ops.ffn_side())
            for calls in (1, *_block_lengths(samples)):  # The first results are checked.
                for answer in graphs:
                    for _ in range(calls):
                        answer()


def _measure(
    worker: afd.AttentionWorker, ops: OpsExchange, plain: GlooExchange, batch: int, samples: int
) -> Iterator[Figure]:
    random = torch.Generator().manual_seed(0)
    x = torch.randn(batch, CONFIG.hidden_size, generator=random).to(CONFIG.dtype)
    scores, expert_ids = torch.rand(batch, CONFIG.experts, generator=random).topk(CONFIG.top_k)
    weights = scores.softmax(-1)
    here, there = torch.ones(2, batch * (CONFIG.top_k + 1), CONFIG.hidden_size, dtype=CONFIG.dtype)
    one_layer, many_layers = compiled(ops.attention_side())
    ops_x, ops_ids = x[None].clone(), expert_ids[None].int()
    tokens_there = there[:batch]

    def copy_crossing_rows() -> Tensor:
        """A token crosses once for each rank that it goes to, and all its results come back."""
        tokens_there.copy_(x)
        return here.copy_(there)

    ways: dict[str, Callable[[], Tensor]] = {
        "workers": lambda: worker(x, expert_ids, weights),
        "compiled ops": lambda: one_layer(ops_x, ops_ids, weights),
        _MANY_LAYERS: lambda: many_layers(ops_x, ops_ids, weights),
        "Gloo send/recv": lambda: plain.exchange(x, expert_ids, weights),
        "copy": lambda: here.copy_(there.copy_(here)),  # the rows out, and the rows back
        "copy of crossing rows": copy_crossing_rows,
    }
    for name in ("workers", "compiled ops", _MANY_LAYERS, "Gloo send/recv"):
        # The weights sum to 1, and the shared expert adds as much again.
        layers = LAYERS if name == _MANY_LAYERS else 1
        torch.testing.assert_close(ways[name](), 2**layers * x)

    times: dict[str, list[float]] = {name: [] for name in ways}
    for calls in _block_lengths(samples):
        for name, way in ways.items():
            times[name] += _times_us(way, calls)[_WARM_UP:]
    times[_MANY_LAYERS] = [time_us / LAYERS for time_us in times[_MANY_LAYERS]]
    for name in ways:
        yield Figure.of(f"round trip, batch {batch}", name, "us", times[name])

    with contextlib.suppress(FileNotFoundError):  # not Linux
        _times_us(ways["workers"], _BLOCK)  # the heap settles after the other ways
        before = _resident_kib()
        for _ in range(samples):
            ways["workers"]()
        growth = _resident_kib() - before
        yield Figure.of(f"memory growth, batch {batch}", "workers", "KiB", [growth])


def _times_us(way: Callable[[], Tensor], calls: int) -> list[float]:
    times = []
    for _ in range(calls):
        start_ns = time.perf_counter_ns()
        way()
        times.append((time.perf_counter_ns() - start_ns) / 1000)
    return times


def _resident_kib() -> float:
    return int(_STATM.read_text().split()[1]) * resource.getpagesize() / 1024
