"""Ranks that stay up between tests, in a default group: Gloo on the CPU, or HCCL on the simulator.

Starting them takes seconds, so a module does it once and then sends them its tests one by one.
"""

import contextlib
import datetime
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from unittest import mock

import tiers
import torch
import torch.distributed as dist
from harness import ROOT

from torch_npu_ext import _warnings

PATIENCE_S = 180


def _serve(rank, count, device, store, pipe):
    torch.set_num_threads(1)
    if device == "npu":
        torch.npu.set_device(rank)
    dist.init_process_group(
        {"cpu": "gloo", "npu": "hccl"}[device],
        store=dist.FileStore(store, count),
        rank=rank,
        world_size=count,
        timeout=datetime.timedelta(seconds=PATIENCE_S),
    )
    while True:
        module, name, arguments = pipe.recv()
        torch.manual_seed(0)
        _warnings._given.clear()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "flex_attention", UserWarning)
                pipe.send((getattr(importlib.import_module(module), name)(*arguments), None))
        except BaseException:
            pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))
            raise
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()


class Ranks:
    """`ranks(function, *arguments)` gives what a module's own function returns on each rank."""

    def __init__(self, count, device):
        self._count, self._device, self._running = count, device, None

    def _start(self):
        if self._device == "npu":
            importlib.import_module("npu_server")._start_forkserver()
        # Autograd refuses to run after a fork from a process that has used it on a device.
        context = multiprocessing.get_context("forkserver" if self._device == "npu" else "spawn")
        folder, processes, pipes = tempfile.TemporaryDirectory(), [], []
        for rank in range(self._count):
            ours, theirs = context.Pipe()
            arguments = (rank, self._count, self._device, f"{folder.name}/store", theirs)
            processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            # pytest names a test's module from the root, as in tests.sharded.test_values.
            with (
                mock.patch.object(sys, "path", [str(ROOT), *sys.path]),
                mock.patch.dict(
                    os.environ, GLOO_SOCKET_IFNAME="lo" + "0" * (sys.platform == "darwin")
                ),
            ):
                processes[-1].start()
            theirs.close()
            pipes.append(ours)
        return folder, processes, pipes

    def __call__(self, function, *arguments):
        tiers.note("processes")
        self._running = self._running or self._start()
        pipes, results = self._running[2], {}
        for pipe in pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.stop)  # The others may be waiting for the rank that failed.
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, PATIENCE_S)
                assert ready, f"the ranks {[pipes.index(pipe) for pipe in waiting]} hang"
                for pipe in ready:
                    results[pipe], failure = pipe.recv()
                    assert failure is None, failure
            on_failure.pop_all()
        return [results[pipe] for pipe in pipes]

    def stop(self):
        if self._running:
            folder, processes, _ = self._running
            for process in processes:
                process.kill()
                process.join()
            folder.cleanup()
        self._running = None


@functools.cache
def mesh_of(device, *shape):
    """The ranks beyond its size form further meshes like it."""
    from torch.distributed.device_mesh import init_device_mesh

    names = tuple(f"axis{n}" for n in range(len(shape)))
    copies = dist.get_world_size() // torch.Size(shape).numel()
    if copies == 1:
        return init_device_mesh(device, shape, mesh_dim_names=names)
    return init_device_mesh(device, (copies, *shape), mesh_dim_names=("copy", *names))[names]
