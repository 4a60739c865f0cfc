"""Runs the ranks of an exchange: as threads of the test's process, or as processes of their own."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from afd_harness import GIVE_UP_S, started

from torch_npu_ext import afd

both_transports = pytest.mark.parametrize("transport", ["shm", "gloo"])


def start_threads(count, function):
    """`function(rank, process_group)` for each rank, as futures."""
    store = dist.HashStore()
    return [started(function, rank, dist.ProcessGroup(store, rank, count)) for rank in range(count)]


def in_threads(count, function):
    return [future.result(GIVE_UP_S) for future in start_threads(count, function)]


@contextlib.contextmanager
def opened(sizes, transport=None):
    """Every rank's windows, for the test to play all the ranks."""

    def open_own(rank, group):
        return afd.open_windows(sizes[rank], group, transport=transport)

    everyones = in_threads(len(sizes), open_own)
    try:
        yield everyones
    finally:
        for windows in everyones:
            windows.close()


def eventually(condition):
    deadline = time.monotonic() + GIVE_UP_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


class Processes:
    """`function(rank)` in forked processes, inside a default Gloo group. Forks start at once."""

    def __init__(self, count, function, before=None):
        self._folder = tempfile.TemporaryDirectory()
        forking = multiprocessing.get_context("fork")
        self._pipes, self.processes = [], []

        def main(rank, pipe):
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            try:
                if before:
                    before(rank)
                store = dist.FileStore(os.path.join(self._folder.name, "store"), count)
                dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
                pipe.send((function(rank), None))
            except BaseException:
                pipe.send((None, traceback.format_exc()))
                raise

        for rank in range(count):
            ours, theirs = forking.Pipe(duplex=False)
            self.processes.append(forking.Process(target=main, args=(rank, theirs), daemon=True))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
                self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def result(self, rank, patience_s=GIVE_UP_S):
        assert self._pipes[rank].poll(patience_s), f"rank {rank} is still running"
        value, failure = self._pipes[rank].recv()
        assert failure is None, f"rank {rank}: {failure}"
        self.processes[rank].join(GIVE_UP_S)
        assert self.processes[rank].exitcode == 0
        return value

    def kill(self, rank):
        os.kill(self.processes[rank].pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def in_processes(count, function, before=None, patience_s=GIVE_UP_S):
    with Processes(count, function, before) as ranks:
        return [ranks.result(rank, patience_s) for rank in range(count)]


def event():
    return multiprocessing.get_context("fork").Event()
