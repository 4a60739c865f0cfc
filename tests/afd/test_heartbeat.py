"""Silent ranks are named in time, and ranks that are only busy or were suspended are not."""

import ctypes
import dataclasses
import itertools
import os
import re
import signal
import socket
import sys
import threading
import time

import afd_oracle as oracle
import pytest
import torch
from afd_faults import CONFIG, exchange, hold_the_gil, move_to, serve, two_hosts, until_it_raises
from afd_harness import GIVE_UP_S
from afd_ranks import Processes, event, in_processes, opened
from harness import require_programs, run

from torch_npu_ext import afd
from torch_npu_ext.afd_runtime.cpu.library import library
from torch_npu_ext.afd_runtime.transport import group, heartbeat, segments

VARIABLE = "TORCH_NPU_EXT_AFD_PEER_TIMEOUT_S"
TIMEOUT_S = 1.5
LATEST_S = 1.1 * TIMEOUT_S + 5  # as docs/afd.md promises
PAIR = dataclasses.replace(CONFIG, attention_ranks=1, ffn_ranks=1)


@pytest.fixture(autouse=True)
def _short_timeout(monkeypatch):
    library()  # before forking
    monkeypatch.setenv(VARIABLE, str(TIMEOUT_S))


def silence_of(rank):
    return f"rank {rank} has not answered for {TIMEOUT_S} s, so it is frozen, dead or out of reach"


def signal_ranks(ranks, number, *chosen):
    for rank in chosen:
        os.kill(ranks.processes[rank].pid, number)


def hold_the_gil_until_answered(connection):
    with_the_gil, byte = ctypes.PyDLL(None), ctypes.create_string_buffer(1)
    with_the_gil.write(connection.fileno(), byte, 1)
    with_the_gil.read(connection.fileno(), byte, 1)


def create_holder(windows):
    return afd.create_schedule_context_holder(*[1] * 6, 512, 512, attention_window=windows.window)


def wait_in(windows):
    """The message with which a wait on these windows ends."""
    holder = create_holder(windows)
    with pytest.raises(RuntimeError) as raised:
        afd.attention_worker_scheduler_(holder.get_schedule_context_tensor())
    return str(raised.value)


@pytest.mark.parametrize(("transport", "victim"), [("shm", 1), ("gloo", 3)])
def test_a_frozen_rank_is_named_by_all_others_and_once_thawed_by_itself(transport, victim):
    running = [event(), event()]
    with Processes(4, lambda rank: until_it_raises(rank, transport, running)) as ranks:
        assert all(each.wait(GIVE_UP_S) for each in running)
        frozen_at = time.monotonic()
        signal_ranks(ranks, signal.SIGSTOP, victim)
        for rank in {0, 1, 2, 3} - {victim}:
            message, raised_at = ranks.result(rank)
            assert silence_of(victim) in message
            assert raised_at - frozen_at < LATEST_S
        signal_ranks(ranks, signal.SIGCONT, victim)
        message, _ = ranks.result(victim)
        assert silence_of(victim) in message or f"rank {victim} stood still for" in message


def test_a_rank_that_freezes_while_it_holds_the_gil_is_named_only_then():
    holding = event()

    def rank_main(rank):
        with afd.open_windows(4096) as windows:
            if rank == 0:
                return wait_in(windows), time.monotonic()
            holding.set()
            hold_the_gil(GIVE_UP_S)

    with Processes(2, rank_main) as ranks:
        assert holding.wait(GIVE_UP_S)
        time.sleep(TIMEOUT_S / 2)
        frozen_at = time.monotonic()
        signal_ranks(ranks, signal.SIGSTOP, 1)
        message, raised_at = ranks.result(0)
    assert silence_of(1) in message
    assert TIMEOUT_S * 0.75 < raised_at - frozen_at < LATEST_S


def run_a_slow_expert(transport, seconds):
    """Rank 2's first step holds the GIL. Every result is checked, and no rank may raise."""

    def rank_main(rank):
        steps = itertools.count()

        def before_each():
            if rank == 2 and next(steps) == 0:
                hold_the_gil(seconds)

        if rank >= 2:
            return serve(CONFIG, transport, before_each)
        values = torch.Generator().manual_seed(rank)
        with afd.AttentionWorker(CONFIG, transport=transport) as worker:
            for _ in range(4):
                exchange(worker, [oracle.random_batch(CONFIG, 5, values)])
                time.sleep(TIMEOUT_S / 10)  # so that the busy rank has rounds in which to accuse
        return worker.waited_s

    assert max(in_processes(4, rank_main, patience_s=GIVE_UP_S + seconds)[:2]) > seconds / 2


def test_an_expert_that_holds_the_gil_is_not_accused_and_accuses_nobody():
    run_a_slow_expert("gloo", 1.6 * TIMEOUT_S)


@pytest.mark.long
@pytest.mark.processes  # Only a slow test can be long.
def test_an_expert_may_hold_the_gil_for_a_minute(monkeypatch):
    monkeypatch.setenv(VARIABLE, "10")
    run_a_slow_expert("shm", 60)


def test_a_rank_that_outlasts_its_reserve_of_beats_is_spared_and_later_watched_again(monkeypatch):
    monkeypatch.setattr(heartbeat, "_RESERVE", 2)
    recovered = event()

    def rank_main(rank):
        with afd.open_windows(4096) as windows:
            if rank == 0:
                return wait_in(windows), recovered.is_set()
            hold_the_gil(1.6 * TIMEOUT_S)
            heartbeat._RESERVE = 100  # so that a slow machine cannot use it up again
            recovered.set()
            time.sleep(TIMEOUT_S)
            os.kill(os.getpid(), signal.SIGSTOP)

    with Processes(2, rank_main) as ranks:
        message, had_recovered = ranks.result(0)
    assert silence_of(1) in message
    assert had_recovered


def test_a_job_that_is_suspended_and_resumed_carries_on():
    running, resumed = event(), event()

    def rank_main(rank):
        if rank:
            return serve(PAIR)
        values = torch.Generator().manual_seed(0)
        with afd.AttentionWorker(PAIR) as worker:
            while not resumed.wait(0.01):
                exchange(worker, [oracle.random_batch(PAIR, 5, values)], PAIR)
                running.set()
        return "done"

    with Processes(2, rank_main) as ranks:
        assert running.wait(GIVE_UP_S)
        # Rank 0 stops last and resumes first, so it wakes to an old request that has no answer.
        for number, rank, pause_s in (
            (signal.SIGSTOP, 1, 0.15 * TIMEOUT_S),
            (signal.SIGSTOP, 0, 1.1 * TIMEOUT_S),
            (signal.SIGCONT, 0, 0.05 * TIMEOUT_S),
            (signal.SIGCONT, 1, 0.2 * TIMEOUT_S),
        ):
            signal_ranks(ranks, number, rank)
            time.sleep(pause_s)
        resumed.set()
        assert ranks.result(0) == "done"
        assert ranks.result(1) > 0


def test_a_dead_rank_is_named_though_it_is_alone_on_its_host_and_its_child_lives_on(monkeypatch):
    monkeypatch.setattr(segments, "host_identity", lambda: str(os.getpid()))
    done = event()

    def rank_main(rank):
        with afd.open_windows(4096) as windows:
            if rank == 0:
                return wait_in(windows)
            if os.fork() == 0:
                done.wait(2 * GIVE_UP_S)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)

    with Processes(2, rank_main) as ranks:
        try:
            assert silence_of(1) in ranks.result(0)
        finally:
            done.set()


def test_a_partition_makes_each_side_name_a_rank_of_the_other():
    running = [event(), event()]

    def rank_main(rank):
        return until_it_raises(rank, None, running)

    with two_hosts() as hosts, Processes(4, rank_main, lambda r: move_to(hosts[r % 2])) as ranks:
        assert all(each.wait(GIVE_UP_S) for each in running)
        run("ip", "-n", hosts[0], "link", "set", "cable", "down")
        cut_at = time.monotonic()
        for rank in range(4):
            message, raised_at = ranks.result(rank)
            assert any(silence_of(other) in message for other in range(1 - rank % 2, 4, 2))
            assert raised_at - cut_at < LATEST_S


def test_a_parcel_that_takes_longer_than_the_timeout_does_not_hold_up_the_beats():
    require_programs("tc")
    config = dataclasses.replace(PAIR, hidden_size=4096, batch_size=128, micro_batches=1)

    def rank_main(rank):
        if rank:
            return serve(config)
        with afd.AttentionWorker(config) as worker:
            exchange(worker, [oracle.random_batch(config, 128, torch.Generator())], config)
        return worker.waited_s

    with two_hosts() as hosts:
        # A parcel of at least 1 MiB then takes over 2 s.
        slow = ("tbf", "rate", "4mbit", "burst", "16kb", "latency", "100ms")
        run("tc", "-n", hosts[0], "qdisc", "add", "dev", "cable", "root", *slow)
        assert in_processes(2, rank_main, lambda rank: move_to(hosts[rank]))[0] > 1.25 * TIMEOUT_S


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (KeyError("cause"), "rank 1 failed with KeyError: 'cause'"),
        (None, "rank 1 has closed its windows, and its last messages were not taken within 0.1 s"),
    ],
    ids=["failed", "closed"],
)
def test_a_rank_that_held_the_gil_learns_why_a_peer_left_meanwhile(monkeypatch, error, message):
    monkeypatch.setenv(VARIABLE, "60")
    monkeypatch.setattr(group, "_CLOSING_PATIENCE_S", 0.1)
    holding, released = socket.socketpair()

    def rank_main(rank):
        sys.setswitchinterval(GIVE_UP_S)
        windows = afd.open_windows(4096)
        own = group.find_group(windows.name)
        if rank == 0:
            own.await_holders("test")  # so its link has started
            hold_the_gil_until_answered(holding)
            assert own.wait_for(lambda: own.failure, GIVE_UP_S)
            return own.failure
        create_holder(windows)
        released.recv(1)
        create_holder(windows)  # Rank 0 does not take this message, so the last one is stuck.
        return own.close(error)

    with holding, released, Processes(2, rank_main) as ranks:
        ranks.result(1)
        released.send(b".")
        assert ranks.result(0) == message


def test_a_rank_that_stood_still_says_so_if_a_peer_is_gone_without_a_word():
    holding, ending = socket.socketpair()

    def rank_main(rank):
        sys.setswitchinterval(GIVE_UP_S)
        with afd.open_windows(4096) as windows:
            if rank:
                ending.recv(1)
                os.kill(os.getpid(), signal.SIGKILL)
            hold_the_gil(0.6 * TIMEOUT_S)
            hold_the_gil_until_answered(holding)
            return wait_in(windows)

    with holding, ending, Processes(2, rank_main) as ranks:
        ranks.processes[1].join(GIVE_UP_S)
        ending.send(b".")
        assert re.search(r"rank 0 stood still for \d+ s, and meanwhile rank 1 has", ranks.result(0))


@pytest.mark.parametrize(("value", "threads"), [("", 2), ("1", 2), ("86400", 2), ("off", 0)])
def test_the_heartbeat_runs_unless_it_is_turned_off(monkeypatch, value, threads):
    monkeypatch.setenv(VARIABLE, value)
    before = set(threading.enumerate())
    with opened([64] * 2):
        names = [thread.name for thread in set(threading.enumerate()) - before]
    assert names.count("afd-heartbeat") == threads


def test_a_bad_or_different_timeout_on_one_rank_fails_every_rank():
    rule = "but it must be a number of seconds from 1 to 86400, or 'off'"
    messages = {bad: f"is '{bad}', {rule}" for bad in ("0", "0.9", "-5", "nan", "inf", "1m")}
    messages |= {other: f"is 60.0 on rank 0 and {other} on rank 1" for other in ("61.0", "off")}

    def rank_main(rank):
        for value, message in messages.items():
            os.environ[VARIABLE] = value if rank else ""
            with pytest.raises((ValueError, RuntimeError), match=f"{VARIABLE} {message}"):
                afd.open_windows(64)
        os.environ[VARIABLE] = "6e1" if rank else ""
        afd.open_windows(64).close()

    in_processes(2, rank_main)
