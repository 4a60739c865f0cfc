"""Ctrl-C ends a kernel. Each of these calls would take hours."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import assert_close, causal, make_qkv, run_python
from oracle import reference

import torch_npu_ext as ext
from torch_npu_ext.cpu import launch

ENDLESS = """
import os, signal, threading, torch, torch_npu_ext as ext
from torch_npu_ext.cpu import launch
from torch_npu_ext.mods.tracer import trace

real = launch.kernel_function
def interrupted_soon(spec):
    kernel = real(spec)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    return kernel
launch.kernel_function = interrupted_soon
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.alarm(120)

length = 1 << 24
x = torch.ones(1, 1, 1, 1).expand(1, 1, length, 1)
rows, mods = torch.ones(1, 1, length), trace(None, None, torch.float32, x.device)[0]
calls = {
    "forward": lambda: ext.flex_attention(x, x, x),
    "backward": lambda: torch.ops.npu_ext.flex_attention_backward(
        x, rows, x, rows, rows, [], x, x, x, mods, [], [], [], [], [], None, "auto"
    ),
    "mask": lambda: ext.create_block_mask(
        lambda b, h, i, j: (i ^ j) >= 0, 1, 1, length, length, BLOCK_SIZE=length
    ),
}
for threads in (1, 3):
    torch.set_num_threads(threads)
    for name, call in calls.items():
        try:
            call()
        except KeyboardInterrupt:
            print(name)
"""


@pytest.mark.processes
@pytest.mark.quick
def test_ctrl_c_ends_each_kind_of_kernel():
    assert run_python(ENDLESS).stdout.split() == ["forward", "backward", "mask"] * 2


def test_a_handler_that_returns_leaves_the_result_whole(monkeypatch):
    torch.set_num_threads(2)
    qkv, real, handled, done = make_qkv(24_000, heads=4, grad=False), launch.kernel_function, [], []
    expected = ext.flex_attention(*qkv, mask_mod=causal)
    small = make_qkv(grad=False)

    def handler(*_):
        handled.append((bool(done), ext.flex_attention(*small)))

    def signalled(spec):
        def kernel(words):
            monkeypatch.setattr(launch, "kernel_function", real)
            threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            real(spec)(words)
            done.append(True)

        return kernel

    ext.flex_attention(*small)
    monkeypatch.setattr(launch, "kernel_function", signalled)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        assert torch.equal(ext.flex_attention(*qkv, mask_mod=causal), expected)
    finally:
        signal.signal(signal.SIGUSR1, before)
    ((was_done, inner),) = handled
    assert not was_done
    assert_close(inner, reference(*small)[0])


def test_a_long_call_off_the_main_thread_is_the_same():
    qkv = make_qkv(1024, grad=False)
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(ext.flex_attention, *qkv).result(), reference(*qkv)[0])
