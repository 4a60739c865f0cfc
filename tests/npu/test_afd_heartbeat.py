"""Frozen and busy ranks on the simulated server, where only a stop can end a wait."""

import itertools
import os
import signal
import time

import afd_oracle as oracle
import pytest
import torch
from afd_faults import hold_the_gil
from afd_sends import HIDDEN, results
from harness import NPU
from npu_server import meet, on_server

from torch_npu_ext import afd

pytestmark = [pytest.mark.simulator, pytest.mark.processes]

CONFIG = afd.Config(hidden_size=HIDDEN, experts=5, top_k=2, batch_size=3)
TIMEOUT_S = 1.5
SHORT = {"TORCH_NPU_EXT_AFD_PEER_TIMEOUT_S": str(TIMEOUT_S)}


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def work_until_one_freezes(rank, victim, busy_s):
    """The victim holds the GIL in its first step, and freezes in its third."""
    steps, step_at = itertools.count(), time.monotonic()

    def step():
        nonlocal step_at
        number, step_at = next(steps), time.monotonic()
        if rank == victim and number == 0:
            hold_the_gil(busy_s)
        if rank == victim and number == 2:
            freeze()

    def experts(*arguments):
        step()
        return oracle.scaling_experts(*arguments)

    with pytest.raises(RuntimeError, match=f"rank {victim} has not answered for"):  # noqa: PT012
        if rank:
            afd.FfnWorker(CONFIG, experts, device="npu").serve()
        with afd.AttentionWorker(CONFIG, device="npu") as worker:
            while True:
                step()
                batch = oracle.random_batch(CONFIG, 3, torch.Generator())
                sums = NPU.compile(worker)(*batch)
                oracle.assert_same_bits(sums, oracle.moe_layer(CONFIG, *batch))
    return next(steps), time.monotonic() - step_at


@pytest.mark.long_with("attention")
@pytest.mark.parametrize(
    ("victim", "busy_s", "steps"),
    [(0, 0, 2), (1, 1.6 * TIMEOUT_S, 3)],
    ids=["attention", "ffn-after-holding-the-gil"],
)
def test_a_frozen_worker_ends_its_peers_wait_on_the_device(victim, busy_s, steps):
    ((begun, waited_s),) = on_server(
        2, work_until_one_freezes, victim, busy_s, dying=[victim], **SHORT
    )
    assert begun == steps
    assert waited_s < 1.1 * TIMEOUT_S + 5


def send_to_a_frozen_rank(rank):
    with afd.open_windows(1 << 15, device="npu") as windows:
        meet("open")
        if rank:
            freeze()
        call = results(group=windows.name, world_size=2, actual_token_num=torch.tensor([0]))
        with pytest.raises(RuntimeError, match="rank 1 has not answered for"):
            NPU.compile(afd.ffn_to_attention)(**call)


@pytest.mark.long
def test_a_send_on_open_windows_names_a_frozen_rank():
    on_server(2, send_to_a_frozen_rank, dying=[1], **SHORT)
