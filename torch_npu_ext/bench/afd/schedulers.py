"""What a scheduler costs on the CPU: when its flags are ready, when it is woken, and when idle."""

import contextlib
import functools
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext import afd
from torch_npu_ext.meta.afd.schedule_context import ATTENTION, FFN, READY, token_info_shape

# Sessions and tokens of a DeepSeek-V3 deployment, with 8 + 1 of 288 experts for each token.
_SESSIONS_AND_TOKENS = {ATTENTION.mode: (144, 30), FFN.mode: (2, 6)}
_MICRO_BATCHES = 3
_WINDOW_BYTES = 1 << 16  # a scheduler touches only the token info
_PEER_DELAY_NS = (100_000, 500_000)
_PATIENCE_S = 60.0


class Figure(NamedTuple):
    measure: str
    op: str
    unit: str
    median: float
    p99: float

    @classmethod
    def of(cls, measure: str, op: str, unit: str, samples: list[float]) -> "Figure":
        p99 = sorted(samples)[len(samples) * 99 // 100]
        return cls(measure, op, unit, statistics.median(samples), p99)


class _Worker:
    def __init__(self, mode: int) -> None:
        window = torch.zeros(_WINDOW_BYTES, dtype=torch.int8).share_memory_()
        sessions, tokens = _SESSIONS_AND_TOKENS[mode]
        sizes = (mode, sessions, _MICRO_BATCHES, tokens, 9, 288, 7680, 14336)
        self._holder = afd.create_schedule_context_holder(*sizes, window, 0, window)
        self.context = self._holder.get_schedule_context_tensor()
        fields = afd.read_context(self.context)
        info = window[: fields.token_info_buf_size].view(torch.int32).view(token_info_shape(fields))
        # [micro-batch, sender]
        self.flags = info[..., 0].T if mode == FFN.mode else info.flatten(1)


def measure_schedulers(samples: int, idle_s: float) -> Iterator[Figure]:
    for mode, scheduler in (
        (ATTENTION.mode, afd.attention_worker_scheduler_),
        (ATTENTION.mode, afd.attention_worker_scheduler),
        (FFN.mode, afd.ffn_worker_scheduler_),
        (FFN.mode, afd.ffn_worker_scheduler),
    ):
        times = _ready_calls_us(_Worker(mode), scheduler, samples)
        yield Figure.of("ready call", scheduler.__name__, "us", times)
    name = afd.attention_worker_scheduler_.__name__
    yield Figure.of("wake-up", name, "us", _wake_ups_us(_Worker(ATTENTION.mode), samples))
    shares = [_idle_percent(_Worker(ATTENTION.mode), idle_s) for _ in range(3)]
    yield Figure.of("idle wait", name, "% of a core", shares)


def _ready_calls_us(
    worker: _Worker, scheduler: Callable[[Tensor], Tensor], samples: int
) -> list[float]:
    flags, times = worker.flags.numpy(), []
    for _ in range(samples):
        flags[:] = READY
        start_ns = time.perf_counter_ns()
        scheduler(worker.context)
        times.append((time.perf_counter_ns() - start_ns) / 1000)
    return times


def _wake_ups_us(worker: _Worker, samples: int) -> list[float]:
    """From just before the peer sets the last flag, until the call has returned to Python."""
    sent_ns = torch.zeros(samples + 1, dtype=torch.int64).share_memory_()
    peer = multiprocessing.get_context("spawn").Process(
        target=_send, args=(worker.flags, sent_ns), daemon=True
    )
    wait = functools.partial(afd.attention_worker_scheduler_, timeout_s=_PATIENCE_S)
    seen_ns = []
    peer.start()
    try:
        for _ in range(len(sent_ns)):
            wait(worker.context)
            seen_ns.append(time.monotonic_ns())
        peer.join(_PATIENCE_S)
    finally:
        peer.kill()
    # The first wait was for the peer to start.
    return ((torch.tensor(seen_ns) - sent_ns) / 1000).tolist()[1:]


def _send(shared_flags: Tensor, shared_sent_ns: Tensor) -> None:
    """The peer. It stays busy for a while between messages, as a worker that computes does."""
    flags, sent_ns, delays = shared_flags.numpy(), shared_sent_ns.numpy(), random.Random(0)
    for number in range(len(sent_ns)):
        row = flags[number % _MICRO_BATCHES]
        row[:-1] = READY
        due_ns = time.monotonic_ns() + delays.randrange(*_PEER_DELAY_NS)
        while (now_ns := time.monotonic_ns()) < due_ns:
            pass
        row[-1] = READY
        sent_ns[number] = now_ns
        while row[-1] == READY:
            os.sched_yield()  # in case the two share a core
            if time.monotonic_ns() - now_ns > _PATIENCE_S * 1e9:
                return  # the receiver is gone


def _idle_percent(worker: _Worker, seconds: float) -> float:
    start_s, start_cpu_s = time.monotonic(), time.thread_time()
    with contextlib.suppress(TimeoutError):
        afd.attention_worker_scheduler_(worker.context, timeout_s=seconds)
    return 100 * (time.thread_time() - start_cpu_s) / (time.monotonic() - start_s)
