"""Builds the loops of csrc/probes.h, and runs them on all of torch's threads."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.cpu.launch import openmp_entry
from torch_npu_ext.jit.cache import load_library
from torch_npu_ext.jit.sources import SHARED_HEADERS, assert_mirrored, header
from torch_npu_ext.jit.toolchain import Toolchain

# A task takes about 0.1 ms, so the threads finish together and seldom meet at the counter.
STEPS = 1 << 15
FLOATS_PER_READ = 1 << 19
# The sums grow by a factor of 1.6 in a task, so none becomes infinite or subnormal.
FACTOR = 2.0**-16

_POINTER = ctypes.c_void_p
_PARALLEL = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, ctypes.c_uint, ctypes.c_uint)


class Job(ctypes.Structure):
    _fields_ = (
        ("tasks", ctypes.c_int64),
        ("size", ctypes.c_int64),
        ("input", _POINTER),
        ("results", _POINTER),
        ("next", ctypes.c_int64),
    )


def source() -> str:
    headers = (header(SHARED_HEADERS, "simd"), header(__package__, "probes"))
    return "\n".join(["using Real = float;", *headers, *assert_mirrored(Job)])


class Probes:
    """Each loop returns the sum that each of its tasks came to."""

    def __init__(self, toolchain: Toolchain) -> None:
        self._library = load_library(source(), toolchain)
        self._library.multiply_adds_per_step.restype = ctypes.c_int64
        lanes = self._library.multiply_adds_per_step()
        self.flop_per_task: int = 2 * lanes * STEPS
        self._starts = torch.cat([torch.tensor([FACTOR]), torch.linspace(0.5, 1.5, lanes)])

    def multiply_add(self, tasks: int) -> Tensor:
        return _run(self._library.multiply_add, tasks, STEPS, self._starts)

    def read(self, memory: Tensor) -> Tensor:
        tasks, rest = divmod(memory.numel(), FLOATS_PER_READ)
        assert rest == 0, "the loop reads whole tasks"
        return _run(self._library.read_memory, tasks, FLOATS_PER_READ, memory)


def _run(loop: Any, tasks: int, size: int, numbers: Tensor) -> Tensor:
    results, threads = torch.zeros(tasks), torch.get_num_threads()
    job = ctypes.byref(Job(tasks, size, numbers.data_ptr(), results.data_ptr(), 0))
    if entry := openmp_entry():
        # Other threads would have to share the cores with these, which spin for a while when idle.
        _PARALLEL(entry)(ctypes.cast(loop, _POINTER), job, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(loop, [job] * threads))
    return results
