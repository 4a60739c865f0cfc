"""open_windows: its set-up, its end, and what it leaves behind."""

import datetime
import gc
import os
import shutil
import signal
import stat
import struct
import threading
import time
import types
from pathlib import Path

import pytest
import torch
from afd_harness import GIVE_UP_S, assert_waiting, started
from afd_ranks import (
    Processes,
    both_transports,
    event,
    eventually,
    in_processes,
    in_threads,
    opened,
    start_threads,
)
from harness import run_python

from torch_npu_ext import afd
from torch_npu_ext.afd_runtime.cpu.library import library
from torch_npu_ext.afd_runtime.transport import group, link, meeting, segments


def holder_on(window):
    return afd.create_schedule_context_holder(1, 1, 1, 1, 1, 1, 512, 512, attention_window=window)


def failures(count, open_own):
    return [str(future.exception(GIVE_UP_S)) for future in start_threads(count, open_own)]


@both_transports
def test_each_rank_gets_a_zeroed_window_of_its_own_size_and_closing_leaves_no_thread(transport):
    before = set(threading.enumerate())
    with opened([1000, 4097, 1], transport) as everyones:
        windows = [own.window for own in everyones]
        with pytest.raises(RuntimeError, match="not resizable"):
            windows[0].untyped_storage().resize_(0)
    everyones[0].close()  # again
    assert [(w.dtype, len(w), bool(w.any())) for w in windows] == [
        (torch.int8, size, False) for size in (1000, 4097, 1)
    ]
    assert not [t for t in set(threading.enumerate()) - before if t.name.startswith("afd-")]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"transport": "gloo"}, "transport is None on rank 0 and gloo on rank 1"),
        ({"transport": "tcp"}, "transport is 'tcp', but on cpu it must be None or 'shm' or 'gloo'"),
        ({"transport": "hccl"}, "transport is 'hccl', but on cpu"),
        ({"device": "meta"}, "device is 'meta', but it must be the CPU or an NPU"),
        ({"window_bytes": 0}, "window_bytes is 0, but it must be from 1"),
        ({"window_bytes": 1.5}, "window_bytes is 1.5, but it must be an integer"),
    ],
)
def test_a_bad_argument_on_one_rank_fails_every_rank(odd, message):
    def open_own(rank, process_group):
        arguments = {"window_bytes": 64} | (odd if rank == 1 else {})
        afd.open_windows(**arguments, process_group=process_group)

    assert all(message in failure for failure in failures(3, open_own))


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match=r"there is no process group. Start .* with torchrun"):
        afd.open_windows(64)
    with pytest.raises(TypeError, match="process_group is -100, but it must be None or"):
        afd.open_windows(64, torch.distributed.GroupMember.NON_GROUP_MEMBER)


def test_shared_memory_is_not_forced_across_hosts(monkeypatch):
    monkeypatch.setattr(segments, "host_identity", lambda: str(threading.get_ident()))
    found = failures(2, lambda rank, own: afd.open_windows(64, own, transport="shm"))
    assert all("rank 1 cannot share memory with rank 0" in failure for failure in found)


def test_too_little_shared_memory_fails_every_process():
    too_large = shutil.disk_usage(segments.FOLDER).total + (1 << 30)

    def rank_main(rank):
        with pytest.raises(RuntimeError) as raised:
            afd.open_windows(too_large if rank == 1 else 64)
        return str(raised.value)

    with Processes(3, rank_main) as ranks:
        found = [ranks.result(rank) for rank in range(3)]
    assert all(f"too little shared memory: the window takes {too_large} bytes" in f for f in found)
    assert all("rank 1 failed to set up" in found[rank] for rank in (0, 2))


def test_a_holder_must_start_where_peers_write():
    with opened([4096] * 2) as (own, _), pytest.raises(RuntimeError, match="window is 512, but"):
        holder_on(own.window[512:])


@both_transports
def test_a_wait_raises_once_nothing_can_arrive(transport):
    with opened([4096] * 3, transport) as (own, first, second):
        holder = holder_on(own.window)
        waiting = started(afd.attention_worker_scheduler_, holder.get_schedule_context_tensor())
        first.close()
        assert_waiting(waiting)
        second.close()
        with pytest.raises(RuntimeError, match="every other rank has closed its windows"):
            waiting.result(GIVE_UP_S)


def test_an_exception_in_the_block_reaches_a_peers_wait():
    with opened([4096] * 3) as (own, failing, _):
        holder = holder_on(own.window)
        with pytest.raises(KeyError), failing:
            raise KeyError("naïve \udc80")
        with pytest.raises(RuntimeError, match="rank 1 failed with KeyError: 'naïve"):
            afd.attention_worker_scheduler_(holder.get_schedule_context_tensor())


def test_idling_outlasts_the_timeout_of_the_gloo_group(monkeypatch):
    timeout = datetime.timedelta(seconds=2)
    monkeypatch.setattr(meeting, "_TIMEOUT", timeout)
    with opened([4096] * 2, "gloo") as (own, _):
        holder = holder_on(own.window)
        with pytest.raises(TimeoutError):
            afd.attention_worker_scheduler_(holder.get_schedule_context_tensor(), timeout_s=2.3)


@pytest.mark.parametrize(
    "entry",
    [(61, 4), (64, 0), (-4, 4), (2, 0), (0, 5), (0, -1), (2**63 - 1, 4), (0, 2**63 - 1), (0,)],
    ids=str,
)
def test_a_parcel_that_does_not_fit_is_refused_whole(entry):
    window = torch.zeros(64, dtype=torch.int8)
    good = struct.pack("<2q4s2q", 60, 4, b"abcd", 8, 0)

    def replay(parcel):
        return library().replay_parcel(window.data_ptr(), 64, parcel, len(parcel))

    assert not replay(
        good + struct.pack(f"<{len(entry)}q4s", *entry, b"efgh")[: 20 if entry[-1] else 16]
    )
    assert not window.any()
    assert replay(good)
    assert (window[8], bytes(window[60:].tolist())) == (1, b"abcd")


def test_segments_are_private_and_nameless_so_a_kill_leaves_nothing():
    ready = event()

    def rank_main(rank):
        windows = afd.open_windows(12_345_678)
        torch.distributed.barrier()
        ready.set()
        time.sleep(GIVE_UP_S)
        windows.close()

    def holders_of(inodes):
        found = []
        for descriptor in Path("/proc").glob("[0-9]*/fd/*"):
            try:
                if os.readlink(descriptor).startswith(segments.FOLDER):
                    found += [descriptor] * (descriptor.stat().st_ino in inodes)
            except OSError:  # it has just closed, or is another user's
                continue
        return found

    with Processes(2, rank_main) as ranks:
        assert ready.wait(GIVE_UP_S)
        descriptors = Path(f"/proc/{ranks.processes[0].pid}/fd").iterdir()
        statuses = [s for s in map(Path.stat, descriptors) if s.st_size == 12_345_678]
        inodes = {status.st_ino for status in statuses}
        assert len(inodes) == 2
        assert {(stat.S_IMODE(status.st_mode), status.st_nlink) for status in statuses} == {
            (0o600, 0)
        }
        assert holders_of(inodes)
        ranks.kill(0)
        ranks.kill(1)
        eventually(lambda: not holders_of(inodes))


def test_closing_does_not_wait_for_ever_for_a_frozen_peer(monkeypatch):
    monkeypatch.setattr(group, "_CLOSING_PATIENCE_S", 0.3)

    def rank_main(rank):
        windows, processes = afd.open_windows(64), [None, None]
        torch.distributed.all_gather_object(processes, os.getpid())
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        eventually(lambda: ") T " in Path(f"/proc/{processes[1]}/stat").read_text())
        windows.close()
        return [thread.name for thread in threading.enumerate() if thread.name.startswith("afd-")]

    with Processes(2, rank_main) as ranks:
        assert ranks.result(0) == []


def test_closing_does_not_wait_for_a_send_that_is_stuck_on_a_broken_connection():
    released, lost = threading.Event(), threading.Event()

    def refuse(*arguments):
        raise RuntimeError("Connection closed by peer")

    stuck = types.SimpleNamespace(wait=lambda timeout: released.wait())
    gloo = types.SimpleNamespace(send=lambda *arguments: stuck, recv=refuse)
    broken = link.Link(gloo, 1, print, lost.set)
    broken.start()
    assert lost.wait(GIVE_UP_S)
    started(link.finish, gloo, [broken], 10 * GIVE_UP_S, "").result(GIVE_UP_S)
    assert [thread.is_alive() for thread in broken.threads] == [True, False]
    released.set()


def test_a_forked_child_can_free_what_a_failed_set_up_left_behind():
    def fail(rank, group):
        with pytest.raises(ValueError, match="window_bytes is 0") as raised:
            afd.open_windows(0, group)
        return [raised]  # whose traceback holds the set-up's Gloo group

    def free(rank):
        for each in left_behind:
            each.pop().value.__traceback__ = None
        return gc.collect()

    left_behind = in_threads(2, fail)
    assert len(in_processes(1, free)) == 1


@pytest.mark.processes
def test_a_program_that_ends_without_closing_tells_its_peer_how_it_ended(tmp_path):
    code = """
        import os, sys, torch, torch.distributed as dist
        from torch_npu_ext import afd
        for ending in (sys.exit, lambda: 1 / 0):
            is_child = os.fork() == 0
            store = dist.FileStore(f"{sys.argv[1]}/{ending.__name__}", 2)
            windows = afd.open_windows(1024, dist.ProcessGroup(store, int(is_child), 2))
            if is_child:
                ending()
            holder = afd.create_schedule_context_holder(*[1] * 6, *[0] * 4, windows.window)
            try:
                afd.attention_worker_scheduler_(holder.get_schedule_context_tensor())
            except RuntimeError as error:
                print(error, os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
            windows.close()
    """
    printed = run_python(code, tmp_path).stdout.splitlines()
    # The Gloo of older releases reports each connection.
    assert [line for line in printed if line.startswith("attention")] == [
        "attention_worker_scheduler_: every other rank has closed its windows. 0",
        "attention_worker_scheduler_: rank 1 failed with ZeroDivisionError: division by zero. 1",
    ]
