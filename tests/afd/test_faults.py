"""The workers in real processes: idle, killed, failing and mismatched ranks, and two hosts."""

import ctypes
import dataclasses
import gc
import itertools
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import afd_oracle as oracle
import pytest
import torch
from afd_faults import CONFIG, exchange, move_to, serve, two_hosts, until_it_raises
from afd_graphs import graph_experts
from afd_harness import GIVE_UP_S
from afd_ranks import Processes, both_transports, event, in_processes

from torch_npu_ext import afd
from torch_npu_ext.afd_runtime.cpu.library import library
from torch_npu_ext.afd_runtime.transport import segments

SOAK_EXCHANGES = {"direct": 1000, "ops": 200}


@pytest.fixture(autouse=True)
def _built_before_forking():
    library()


@both_transports
@pytest.mark.parametrize("attention_ranks", [1, 2])
def test_ranks_with_nothing_to_do_carry_on(transport, attention_ranks):
    config = dataclasses.replace(CONFIG, attention_ranks=attention_ranks)
    done = event()

    def rank_main(rank):
        if rank >= attention_ranks:
            return serve(config, transport)
        random = torch.Generator().manual_seed(0)
        with afd.AttentionWorker(config, transport=transport) as worker:
            if rank == 1:
                assert done.wait(GIVE_UP_S)  # it sends nothing at all
                return None
            # The last rank's experts are 3 to 5. It misses every micro-batch, in every position.
            for missed in range(1, 5):
                exchange(worker, [oracle.random_batch(config, 5, random, 3)] * missed, config)
                ids = torch.tensor([[4, 5]])
                exchange(worker, [(torch.ones(1, 544), ids, torch.ones(1, 2), 3)], config)
                time.sleep(0.1 * (missed == 2))  # long enough for the waits to go to sleep
            done.set()

    assert in_processes(attention_ranks + 2, rank_main)[-2:] == [10 * 5 * 3 + 4, 4 * 2]


def serve_compiled(rank, transport, before_each):
    """As `serve`, but the compiler puts all ranks on the public ops."""
    rows, scaled = torch.tensor(0), graph_experts(CONFIG, rank)

    def experts(x, counts):
        rows.add_(counts.sum())
        return scaled(x, counts)

    def compiler(step):
        compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
        return lambda *arguments: (before_each(), compiled(*arguments))

    afd.FfnWorker(CONFIG, experts, transport=transport, compiler=compiler).serve()
    return int(rows)


@both_transports
@pytest.mark.parametrize("engine", ["direct", pytest.param("ops", marks=pytest.mark.compiles)])
def test_uneven_batches_with_random_delays_lose_repeat_and_misroute_nothing(transport, engine):
    exchanges = int(os.environ.get("AFD_SOAK_EXCHANGES", SOAK_EXCHANGES[engine]))

    def rank_main(rank):
        draw, values = random.Random(rank), torch.Generator().manual_seed(rank)

        def dawdle():
            if draw.random() < 0.05:
                time.sleep(draw.choice([0, 1e-4, 1e-3, 5e-3]))

        if rank >= 2 and engine == "ops":
            return serve_compiled(rank, transport, dawdle)
        if rank >= 2:
            return serve(transport=transport, before_each=dawdle)
        tokens, under_way = 0, []
        with afd.AttentionWorker(CONFIG, transport=transport) as worker:
            for left in reversed(range(exchanges * (3, 1)[rank] // 4)):
                batch = oracle.random_batch(CONFIG, draw.randint(1, (5, 2)[rank]), values)
                under_way.append((batch, worker.submit(*batch)))
                tokens += len(batch[0])
                dawdle()
                while under_way and (not left or draw.random() < 0.2 * len(under_way)):
                    batch, pending = under_way.pop(draw.randrange(len(under_way)))
                    assert torch.equal(pending.result(), oracle.moe_layer(CONFIG, *batch))
        return tokens

    counts = in_processes(4, rank_main, patience_s=GIVE_UP_S + exchanges / 100)
    assert sum(counts[2:]) == 3 * sum(counts[:2]) >= 3 * exchanges


@both_transports
@pytest.mark.parametrize("victim", [1, 3], ids=["attention", "ffn"])
def test_a_killed_peer_is_named_by_all_others_within_five_seconds(transport, victim):
    running = [event(), event()]
    with Processes(4, lambda rank: until_it_raises(rank, transport, running)) as ranks:
        assert all(each.wait(GIVE_UP_S) for each in running)
        killed_at = time.monotonic()
        ranks.kill(victim)
        for rank in {0, 1, 2, 3} - {victim}:
            message, raised_at = ranks.result(rank)
            assert f"rank {victim} has died" in message
            assert raised_at - killed_at < 5


def test_a_death_is_noticed_though_a_forked_child_keeps_the_connections_open():
    running, done = [event(), event()], event()

    def rank_main(rank):
        def fork_and_die():
            if rank == 3 and all(each.is_set() for each in running):
                if os.fork() == 0:
                    done.wait(2 * GIVE_UP_S)
                    os._exit(0)
                os.kill(os.getpid(), signal.SIGKILL)

        return until_it_raises(rank, None, running, fork_and_die)

    with Processes(4, rank_main) as ranks:
        assert all("rank 3 has died" in ranks.result(rank)[0] for rank in range(3))
        done.set()


def test_a_rank_that_dies_during_set_up_is_named():
    def rank_main(rank):
        if rank == 2:
            segments.Segment = lambda size: os.kill(os.getpid(), signal.SIGKILL)
        return until_it_raises(rank, None, [])

    with Processes(4, rank_main) as ranks:
        assert all("rank 2 has died during set-up" in ranks.result(rank)[0] for rank in (0, 1, 3))


def test_a_signal_handler_can_close_a_worker_that_is_waiting():
    config, closed = dataclasses.replace(CONFIG, attention_ranks=1, ffn_ranks=1), event()

    def rank_main(rank):
        if rank:
            return serve(config, before_each=lambda: closed.wait(GIVE_UP_S))
        worker = afd.AttentionWorker(config)
        pending = worker.submit(*oracle.random_batch(config, 1, torch.Generator()))

        def close_if_waiting(number, frame):
            if any(each.f_code.co_name == "collect" for each, _ in traceback.walk_stack(frame)):
                signal.setitimer(signal.ITIMER_REAL, 0)
                worker.close()

        signal.signal(signal.SIGALRM, close_if_waiting)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        with pytest.raises(RuntimeError, match="this rank has closed its windows"):
            pending.result()
        closed.set()
        return "raised"

    assert in_processes(2, rank_main)[0] == "raised"


@both_transports
def test_an_exception_in_the_experts_is_named_by_all_others_within_five_seconds(transport):
    running = [event(), event()]

    def rank_main(rank):
        def before_each():
            if rank == 2 and all(each.is_set() for each in running):
                raise ZeroDivisionError(time.monotonic())

        return until_it_raises(rank, transport, running, before_each)

    found = in_processes(4, rank_main)
    failed_at, _ = found.pop(2)
    for message, raised_at in found:
        assert f"rank 2 failed with ZeroDivisionError: {failed_at}" in message
        assert raised_at - float(failed_at) < 5


def test_different_configs_fail_at_set_up_and_name_the_field():
    others = {field.name: 3 for field in dataclasses.fields(CONFIG)}
    others |= {"micro_batches": 1, "shared_expert": False, "dtype": torch.float16, "quantize": True}

    def rank_main(rank):
        for name, value in others.items():
            config = dataclasses.replace(CONFIG, **{name: value} if rank == 2 else {})
            message = f"{name} is {getattr(CONFIG, name)} on rank 0 and {value} on rank 2"
            with pytest.raises(ValueError, match=message):
                serve(config) if rank >= 2 else afd.AttentionWorker(config)
        return len(others)

    assert in_processes(4, rank_main) == [11] * 4


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("_", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("__", ctypes.c_size_t * 2),
    )


@both_transports
def test_memory_does_not_grow_with_the_steps(transport):
    config = dataclasses.replace(CONFIG, attention_ranks=1, ffn_ranks=1)
    steps = 1200 if transport == "shm" else 400

    def rank_main(rank):
        gc.freeze()  # so that collecting is quick
        allocator, marks = ctypes.CDLL(None), []
        allocator.mallinfo2.restype = MallocInfo
        batch, step = oracle.random_batch(config, 5, torch.Generator()), itertools.count()

        def mark_twice():
            if next(step) in (100, 100 + steps):
                gc.collect()
                sys._clear_type_cache()  # it keeps up to 4096 names that C++ has looked up
                marks.append((allocator.mallinfo2().in_use, sys.getallocatedblocks()))

        if rank:
            serve(config, transport, mark_twice)
        else:
            with afd.AttentionWorker(config, transport=transport) as worker:
                for _ in range(101 + steps):
                    worker(*batch)
                    mark_twice()
        return [after - before for before, after in zip(*marks, strict=True)]

    for heap_bytes, objects in in_processes(2, rank_main):
        assert heap_bytes < 100_000  # a few messages, where one for each step would be 6 MB
        assert objects < steps / 2


def test_two_hosts_use_shared_memory_within_and_gloo_between_and_notice_a_kill():
    running = [event(), event()]
    with two_hosts() as hosts:

        def rank_main(rank):
            return until_it_raises(rank, None, running)

        with Processes(4, rank_main, lambda rank: move_to(hosts[rank % 2])) as ranks:
            assert all(each.wait(GIVE_UP_S) for each in running)
            maps = [Path(f"/proc/{p.pid}/maps").read_text().splitlines() for p in ranks.processes]
            shared = [{line.split()[4] for line in own if "/dev/shm/#" in line} for own in maps]
            inherited = shared[0] & shared[1]
            assert [len(own - inherited) for own in shared] == [2] * 4
            assert shared[0] == shared[2] != shared[1] == shared[3]
            ranks.kill(3)
            assert all("rank 3 has died" in ranks.result(rank)[0] for rank in range(3))
