"""What the tests of faults share: four workers that run until one raises, and two hosts."""

import contextlib
import ctypes
import os
import subprocess
import time

import afd_oracle as oracle
import pytest
import torch
from harness import require_programs, run

from torch_npu_ext import afd

CONFIG = afd.Config(
    hidden_size=544,
    experts=6,
    top_k=2,
    batch_size=5,
    layers=4,
    shared_expert=True,
    attention_ranks=2,
    ffn_ranks=2,
    micro_batches=3,
)


def exchange(worker, batches, config=CONFIG):
    for batch, pending in [(batch, worker.submit(*batch)) for batch in batches]:
        oracle.assert_same_bits(pending.result(), oracle.moe_layer(config, *batch))


def serve(config=CONFIG, transport=None, before_each=lambda: None):
    """Returns how many rows the experts were given."""
    rows = 0

    def experts(x, counts, layer):
        nonlocal rows
        rows += len(x)
        before_each()
        return oracle.scaling_experts(x, counts, layer)

    with afd.FfnWorker(config, experts, transport=transport) as worker:
        worker.serve()
    return rows


def until_it_raises(rank, transport, running, before_each=lambda: None):
    """The message, and when it came."""
    with pytest.raises((RuntimeError, ZeroDivisionError)) as raised:  # noqa: PT012
        if rank >= 2:
            serve(transport=transport, before_each=before_each)
        with afd.AttentionWorker(CONFIG, transport=transport) as worker:
            values = torch.Generator().manual_seed(rank)
            while True:
                exchange(worker, [oracle.random_batch(CONFIG, 5, values) for _ in range(4)])
                running[rank].set()
    return str(raised.value), time.monotonic()


@contextlib.contextmanager
def two_hosts():
    """Network namespaces joined by a cable. Yields their names."""
    require_programs("ip")
    names = [f"afd{os.getpid()}{side}" for side in "ab"]
    with contextlib.ExitStack() as stack:
        for name in names:
            made = subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True)
            if made.returncode:
                pytest.skip(f"network namespaces cannot be made here: {made.stderr.strip()}")
            stack.callback(run, "ip", "netns", "delete", name)
        run(
            "ip",
            "-n",
            names[0],
            *["link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns"],
            names[1],
        )
        for number, name in enumerate(names):
            run("ip", "-n", name, "address", "add", f"192.0.2.{1 + number}/24", "dev", "cable")
            for device in ("lo", "cable"):
                run("ip", "-n", name, "link", "set", device, "up")
        yield names


def move_to(host):
    with open(f"/run/netns/{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = "cable"


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))  # Unlike CDLL, it does not release the lock.
