"""Runs the ranks of a test as processes on the simulated server, an A3, with one card each.

They are forked from one process that has imported torch_npu but touched no device. So only the
first test pays for the imports.
"""

import functools
import multiprocessing
import multiprocessing.forkserver
import os
import sys
import tempfile
import traceback
from unittest import mock

import tiers
import torch
import torch.distributed as dist
from afd_harness import GIVE_UP_S
from harness import ROOT

from torch_npu_ext.sim import chips
from torch_npu_ext.sim.start import command_environment

_forking = multiprocessing.get_context("forkserver")


@functools.cache
def _start_forkserver():
    _forking.set_forkserver_preload(["torch", "torchair", "pytest", "harness"])
    environment = {**command_environment(), chips.VARIABLE: "A3", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] += os.pathsep + str(ROOT / "tests")
    with mock.patch.dict(os.environ, environment):
        multiprocessing.forkserver.ensure_running()


def _main(rank, count, folder, environment, function, arguments, pipe):
    os.chdir(folder)
    os.environ.update(environment)
    try:
        torch.npu.set_device(rank)
        torch.manual_seed(0)
        dist.init_process_group(
            "hccl", store=dist.FileStore("store", count), rank=rank, world_size=count
        )
        result = function(rank, *arguments)
        torch.npu.synchronize()
        pipe.send((result, None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
        raise


def on_server(count, function, *arguments, dying=(), **environment):
    """What `function(rank, *arguments)` returns on each rank, inside a default HCCL group.

    `function` is a module's own, as it must be pickled. The ranks in `dying` return nothing.
    """
    tiers.note("processes")
    _start_forkserver()
    with tempfile.TemporaryDirectory() as folder:
        pipes = [_forking.Pipe(duplex=False) for _ in range(count)]
        shared = (count, folder, environment, function, arguments)
        ranks = [
            _forking.Process(target=_main, args=(rank, *shared, pipe), daemon=True)
            for rank, (_, pipe) in enumerate(pipes)
        ]
        try:
            for process, (_, pipe) in zip(ranks, pipes, strict=True):
                # pytest names a test's module from the root, as in tests.sim.test_hccl.
                with mock.patch.object(sys, "path", [str(ROOT), *sys.path]):
                    process.start()
                pipe.close()
            living = [rank for rank in range(count) if rank not in dying]
            reports = {rank: _report(rank, pipes[rank][0]) for rank in living}
        finally:
            for process in ranks:
                process.kill()
                process.join()
    failures = [f"rank {rank}: {failure}" for rank, (_, failure) in reports.items() if failure]
    assert not failures, "\n".join(failures)
    return [result for result, _ in reports.values()]


def _report(rank, pipe):
    try:
        return pipe.recv() if pipe.poll(GIVE_UP_S) else (None, "is still running")
    except EOFError:
        return None, "has ended without a word"


def meet(name):
    """A barrier that uses no communicator."""
    store, count = dist.group.WORLD.get_group_store(), dist.get_world_size()
    store.set(f"{name}/{dist.get_rank()}", "")
    store.wait([f"{name}/{rank}" for rank in range(count)])
