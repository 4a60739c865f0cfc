"""The CPU schedulers against the model over random arrivals, and their ways of waiting."""

import re
import signal
import subprocess
import sys
import tempfile
import threading
import time

import pytest
import torch
from afd_harness import (
    ATTENTION,
    FFN,
    GIVE_UP_S,
    RUN_FLAG,
    SCHEDULERS,
    Sizes,
    Worker,
    assert_waiting,
    both_forms,
    both_sides,
    finished,
    raw,
    started,
)
from harness import run_python
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_npu_ext import afd


@both_sides
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(random=st.randoms(use_true_random=True))
def test_random_arrival_orders_match_the_model(side, random):
    sizes = Sizes(side, random.choice([1, 2, 4, 6]), *(random.randint(1, 3) for _ in range(3)))
    worker = Worker(sizes)
    senders = range(sizes.session_num if side == FFN else sizes.slots)
    for step in range(40):
        some = random.sample(senders, random.randint(0, len(senders)))
        flag = random.choice([1] * 12 + [2, -1, 257])
        worker.send(random.randrange(sizes.micro_batch_num), some, flag)
        if step == 37:
            worker.stop()
        in_place, options = random.random() < 0.8, {}
        if side == FFN:
            divisors = [n for n in range(1, 7) if sizes.session_num % n == 0]
            options["sync_group_size"] = random.choice(divisors)
        expected = worker.model.schedule(in_place, **options)
        if expected is None:
            with pytest.raises(TimeoutError):
                SCHEDULERS[side, in_place](worker.context, timeout_s=0, **options)
        else:
            result = SCHEDULERS[side, in_place](worker.context, timeout_s=0, **options)
            assert raw(result) == expected
            assert (result is worker.context) == in_place
        worker.check()


@both_forms
@pytest.mark.parametrize(
    ("sizes", "options", "late", "message"),
    [
        (Sizes(ATTENTION), {}, [2, 4], "micro-batch 0 lacks (token, slot) (0, 2), (1, 1). "),
        (Sizes(ATTENTION, micro_batch_size=30), {}, range(90), "(3, 2) and 78 more. "),
        (Sizes(FFN), {"sync_group_size": 4}, [1, 3], "micro-batch 0 lacks sessions 1, 3. "),
        (
            Sizes(FFN, micro_batch_num=2),
            {"sync_group_size": 2},
            [0, 3],
            "no group of 2 is complete: micro-batch 0 lacks sessions 0, 3; "
            "micro-batch 1 lacks sessions 0, 1, 2, 3. ",
        ),
    ],
    ids=["slots", "many slots", "all-sync", "grouped"],
)
def test_a_timeout_names_what_is_missing_and_a_retry_works(in_place, sizes, options, late, message):
    worker, scheduler = Worker(sizes), SCHEDULERS[sizes.schedule_mode, in_place]
    worker.send(0)
    worker.send(0, late, flag=0)
    with pytest.raises(TimeoutError, match=f"^{scheduler.__name__}: .*{re.escape(message)}"):
        finished(scheduler, worker.context, timeout_s=0.03, **options)
    worker.check()
    worker.send(0, late)
    result = scheduler(worker.context, timeout_s=0, **options)
    assert raw(result) == worker.model.schedule(in_place, **options)
    worker.check()


@both_sides
@pytest.mark.parametrize("timeout_s", [None, 1e30, float("inf")])
def test_a_wait_lets_other_threads_run_and_sees_a_late_flag(side, timeout_s):
    worker = Worker(Sizes(side))
    waiting = started(SCHEDULERS[side, True], worker.context, timeout_s=timeout_s)
    assert_waiting(waiting)
    worker.send(0, [1] if side == FFN else None)
    assert raw(waiting.result(GIVE_UP_S)) == worker.model.schedule(True)


@both_forms
def test_clearing_the_run_flag_by_hand_ends_a_wait(in_place):
    worker = Worker(Sizes(ATTENTION))
    waiting = started(SCHEDULERS[ATTENTION, in_place], worker.context)
    assert_waiting(waiting)
    worker.damage(RUN_FLAG, 0)
    assert raw(waiting.result(GIVE_UP_S)) == worker.model.schedule(in_place)


@both_sides
def test_ctrl_c_interrupts_a_wait_and_consumes_nothing(side):
    worker = Worker(Sizes(side))
    # Sent to the timer's own thread, so the wait is not woken by the signal but must look for it.
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def wait():
        timer.start()
        SCHEDULERS[side, True](worker.context, timeout_s=GIVE_UP_S)

    start = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            wait()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - start < GIVE_UP_S / 2
    worker.check()


@pytest.mark.processes
def test_a_program_can_exit_while_daemon_threads_wait():
    code = """
        import sys, threading, time, torch
        from torch_npu_ext import afd

        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)  # so that a turn of each wait ends while the interpreter exits

        def work(mode, scheduler):
            window = torch.zeros(1024, dtype=torch.int8)
            holder = afd.create_schedule_context_holder(mode, *[1] * 5, 0, 0, window, 0, window)
            return holder, scheduler, holder.get_schedule_context_tensor()

        workers = work(0, afd.ffn_worker_scheduler_), work(1, afd.attention_worker_scheduler_)
        for _, scheduler, context in workers:
            threading.Thread(target=scheduler, args=(context,), daemon=True).start()
        time.sleep(0.2)
        sys.modules["slow_exit"] = SlowExit()
    """
    assert run_python(code).stderr == ""


def test_a_peer_process_loses_and_repeats_nothing():
    """The peer may resend a record as soon as its flag is clear."""
    sizes, rounds = Sizes(FFN, session_num=2), 300
    peer = f"""
import mmap, os, sys, time
words = memoryview(mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)).cast("i")
deadline = time.monotonic() + {GIVE_UP_S}
for number in range({rounds}):
    for session in range(2):
        at = (session * 3 + number % 3) * 8
        while words[at] and time.monotonic() < deadline:
            time.sleep(1e-5)
        for word in range(1, 8):
            words[at + word] = number
        time.sleep(1e-5)  # Python has no release store, but sleeping is a barrier
        words[at] = 1
"""
    with tempfile.NamedTemporaryFile() as file:
        window = torch.from_file(file.name, shared=True, size=4096, dtype=torch.int8)
        worker = Worker(sizes, window=window)
        with subprocess.Popen([sys.executable, "-c", peer, file.name]) as process:
            try:
                for number in range(rounds):
                    afd.ffn_worker_scheduler_(
                        worker.context, sync_group_size=2, timeout_s=GIVE_UP_S
                    )
                    worker.model.taken = [(number, s, number % 3, [number] * 6) for s in range(2)]
                    worker.check_workspace()
            finally:
                process.kill()
