"""Whatever bytes a CPU scheduler is given, it raises or works, and a refusal changes nothing."""

import mmap
import os
import re
import signal
from concurrent.futures import wait
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from afd_harness import (
    ATTENTION,
    FFN,
    GIVE_UP_S,
    MICRO_BATCH_ID,
    OUT_NUM,
    POLLING_INDEX,
    SCHEDULERS,
    Sizes,
    Worker,
    assert_waiting,
    both_forms,
    both_sides,
    raw,
    started,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from torch_npu_ext import afd
from torch_npu_ext.compat import storage

fuzz = settings(max_examples=120, derandomize=True, deadline=None, database=None)
# An integer key is the offset of a 32-bit word in the context.
BROKEN = {
    ATTENTION: {
        "schedule_mode is 0, but it must be 1": {28: 0},
        "micro_batch_num is 0, but it must not be 0": {4: 0},
        "micro_batch_size is 0": {8: 0},
        "selected_expert_num is 0": {12: 0},
        "token_info_buf is 0,": {256: 0, 260: 0},
        "token_data_buf is 0,": {272: 0, 276: 0},
        "token_info_buf_size is 71, but it must be at least 72": {264: 71},
        "micro_batch_id is 3, but it must be below micro_batch_num, 3": {MICRO_BATCH_ID: 3},
        "micro_batch_size is 1, but the holder of this window set it to 2": {8: 1},
        "token_data_buf_size is 65, but the holder of this window set it to 64": {280: 65},
        "no holder in this process has a window there": {260: 1 << 20},
    },
    FFN: {
        "schedule_mode is 1, but it must be 0": {28: 1},
        "session_num is 0": {0: 0},
        "token_info_buf_size is 383, but it must be at least 384": {392: 383},
        "token_data_buf is 0,": {400: 0, 404: 0},
        "layer_ids_buf is 0,": {512: 0, 516: 0},
        "session_ids_buf_size is 15, but it must be at least 16": {536: 15},
        "micro_batch_ids_buf is 0,": {544: 0, 548: 0},
        "expert_ids_buf_size is 95": {568: 95},
        "expert_ids_buf is 64, but the holder of this window set it to": {560: 64, 564: 0},
        "polling_index is 3, but it must be below": {POLLING_INDEX: 3},
        "polling_index is 4294967296": {POLLING_INDEX + 4: 1},
        "sync_group_size is 0, but it must be at least 1": {"sync_group_size": 0},
        "sync_group_size is 3, but it must divide session_num, 4": {"sync_group_size": 3},
        "sync_group_size is 8": {"sync_group_size": 8},
        "execute_mode is 1, but it must be 0": {"execute_mode": 1},
    },
}


def ready_worker(side):
    worker = Worker(Sizes(side))
    worker.send(0)
    return worker


@pytest.mark.parametrize(("side", "message"), [(s, m) for s in BROKEN for m in BROKEN[s]])
def test_a_broken_rule_is_named_and_changes_nothing_even_when_stopped(side, message):
    worker, options = ready_worker(side), {}
    worker.damage(OUT_NUM, 2)
    for name, value in BROKEN[side][message].items():
        if isinstance(name, int):
            worker.damage(name, value)
        else:
            options[name] = value
    for in_place in (True, False, True):
        scheduler = SCHEDULERS[side, in_place]
        with pytest.raises(RuntimeError, match=f"^{scheduler.__name__}: .*{re.escape(message)}"):
            scheduler(worker.context, timeout_s=0, **options)
        worker.check()
        worker.stop()


def without_storage(context):
    copy = context.clone()
    copy.untyped_storage().resize_(0)
    return copy


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda context: context.view(torch.uint8), "the dtype of the context is torch.uint8"),
        (lambda context: context[:1023], "the shape of the context is [1023]"),
        (lambda context: context[None], "the shape of the context is [1, 1024]"),
        (lambda context: context.repeat(2)[::2], "the stride of the context is 2"),
        (without_storage, "the size of the context's storage is 0"),
    ],
)
def test_the_context_must_be_1024_plain_bytes(alter, message):
    worker = ready_worker(ATTENTION)
    for function in (afd.attention_worker_scheduler_, afd.read_context):
        with pytest.raises(RuntimeError, match=re.escape(message)):
            function(alter(worker.context))


def test_a_longer_context_at_an_odd_address_works():
    worker = ready_worker(FFN)
    odd = torch.cat([worker.context[:1], worker.context, worker.context[:5]])[1:]
    result = afd.ffn_worker_scheduler_(odd, sync_group_size=4, timeout_s=0)
    assert raw(result) == worker.model.schedule(False, 4) + raw(worker.context[:5])


@pytest.mark.parametrize("timeout_s", [-1.0, float("nan")])
def test_a_timeout_must_be_a_duration(timeout_s):
    with pytest.raises(ValueError, match=f"timeout_s is {timeout_s}, but it must be None or"):
        afd.ffn_worker_scheduler_(ready_worker(FFN).context, timeout_s=timeout_s)


@both_sides
@fuzz
@given(random=st.randoms(use_true_random=True), in_place=st.booleans(), has_mode=st.booleans())
def test_random_bytes_are_refused(side, random, in_place, has_mode):
    context = torch.frombuffer(bytearray(random.randbytes(1024)), dtype=torch.int8)
    if has_mode:
        context.view(torch.int32)[:8] = torch.tensor([*Sizes(side)[1:], side])
    before = raw(context)
    with pytest.raises(RuntimeError, match=", but "):
        SCHEDULERS[side, in_place](context, timeout_s=0)
    assert raw(context) == before
    assert afd.read_context(context).session_num == int.from_bytes(before[:4], "little")


# The bytes that only the holder sets.
FIXED = {
    ATTENTION: [*range(32), *range(256, 288)],
    FFN: [*range(32), *range(384, 416), *range(512, 576)],
}


@both_sides
@fuzz
@given(data=st.data(), in_place=st.booleans())
def test_a_damaged_context_is_refused_unless_the_damage_is_a_valid_state(side, data, in_place):
    worker = ready_worker(side)
    cursor = range(POLLING_INDEX, POLLING_INDEX + 8) if side == FFN else range(288, 292)
    offsets = st.sampled_from(FIXED[side]) | st.sampled_from(cursor) | st.integers(0, 1023)
    flips = data.draw(st.dictionaries(offsets, st.integers(1, 255), min_size=1, max_size=4))
    for offset, bits in flips.items():
        worker.context.view(torch.uint8)[offset] ^= bits
        worker.model.context[offset] ^= bits
    position = int.from_bytes(worker.model.context[cursor.start : cursor.stop], "little")
    if flips.keys() & set(FIXED[side]) or position >= 3:
        with pytest.raises(RuntimeError, match=", but "):
            SCHEDULERS[side, in_place](worker.context, timeout_s=0)
    elif expected := worker.model.schedule(in_place):
        assert raw(SCHEDULERS[side, in_place](worker.context, timeout_s=0)) == expected
    else:
        with pytest.raises(TimeoutError):
            SCHEDULERS[side, in_place](worker.context, timeout_s=0)
    worker.check()


@both_sides
@both_forms
def test_a_context_that_outlives_its_holder_and_window_is_refused(side, in_place):
    # Large enough to be unmapped when it is freed, so that a stray read would crash.
    context = Worker(Sizes(side), window=torch.empty(64 << 20, dtype=torch.int8)).context
    with pytest.raises(RuntimeError, match="has outlived its holder"):
        SCHEDULERS[side, in_place](context, timeout_s=0)


@pytest.mark.parametrize(
    "free", [lambda w: w.untyped_storage().resize_(0), torch.Tensor.share_memory_]
)
def test_a_window_that_was_freed_under_its_holder_is_refused(free):
    worker = ready_worker(FFN)
    free(worker.window)
    with pytest.raises(RuntimeError, match="has been freed or moved"):
        afd.ffn_worker_scheduler_(worker.context, timeout_s=0)


def large_window():
    """Freeing it unmaps it, so a wait that went on reading would crash."""
    return torch.zeros(64 << 20, dtype=torch.int8)


@pytest.fixture(
    params=sorted({False, storage.CAN_LEND_POINTER}), ids=["refusing", "lending"].__getitem__
)
def lends(request, monkeypatch):
    """Both kinds of pin, where this release of torch allows both."""
    monkeypatch.setattr(storage, "CAN_LEND_POINTER", request.param)
    return request.param


def assert_moving_is_safe(worker, waiting, lends):
    assert_waiting(waiting)
    if lends:
        worker.window.share_memory_()
        with pytest.raises(RuntimeError, match="has been freed or moved"):
            waiting.result(GIVE_UP_S)
        return
    for move in (torch.Tensor.share_memory_, ForkingPickler.dumps):
        with pytest.raises(RuntimeError, match="cannot move to shared memory while a wait"):
            move(worker.window.view(-1))
    assert_waiting(waiting)
    worker.holder.stop_schedule()
    waiting.exception(GIVE_UP_S)
    assert worker.window.share_memory_().is_shared()


@both_sides
def test_moving_a_window_during_a_wait_ends_it_or_is_refused(side, lends):
    worker = Worker(Sizes(side), window=large_window())
    assert_moving_is_safe(worker, started(SCHEDULERS[side, True], worker.context), lends)


@both_sides
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(
    "resize", [lambda w: w.untyped_storage().resize_(0), lambda w: w.resize_(2 * len(w))]
)
def test_a_window_cannot_be_resized_during_a_wait(side, is_shared, resize, lends):
    window = large_window().share_memory_() if is_shared else large_window()
    worker = Worker(Sizes(side), window=window)
    waiting = started(SCHEDULERS[side, True], worker.context)
    assert_waiting(waiting)
    with pytest.raises(RuntimeError, match="not resizable"):
        resize(window.view(-1))
    assert window.is_shared() == is_shared
    worker.holder.stop_schedule()
    waiting.result(GIVE_UP_S)


def test_two_waits_on_one_window_give_it_back_whole(lends):
    window = large_window()
    workers = [Worker(Sizes(FFN), window=window) for _ in range(2)]
    waits = [started(SCHEDULERS[FFN, True], worker.context) for worker in workers]
    for waiting in waits:
        assert_waiting(waiting)
    for worker, waiting in zip(workers, waits, strict=True):
        assert not window.untyped_storage().resizable()
        worker.holder.stop_schedule()
        waiting.result(GIVE_UP_S)
    del workers, worker, waits, waiting
    assert window.untyped_storage().resizable() == lends
    assert window.fill_(1).all()


def test_a_data_op_holds_its_window_too(lends):
    worker = Worker(Sizes(ATTENTION), window=large_window())
    scales = torch.ones(worker.sizes.micro_batch_size, worker.sizes.selected_expert_num - 1)
    layer = torch.zeros(1, dtype=torch.int32)
    waiting = started(
        lambda: afd.attention_worker_combine(worker.context, scales, layer, 16, need_schedule=1)
    )
    assert_moving_is_safe(worker, waiting, lends)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_a_tensor_without_memory_is_neither_a_window_nor_a_context():
    fake = FakeTensorMode().from_tensor(torch.zeros(1024, dtype=torch.int8))
    with pytest.raises(RuntimeError, match="the address of ffn_window is 0"):
        afd.create_schedule_context_holder(*Sizes(FFN), ffn_window=fake)
    with pytest.raises(RuntimeError, match="the address of the context is 0"):
        afd.read_context(fake)


def test_a_wait_keeps_the_window_alive_when_the_holder_is_dropped():
    worker = Worker(Sizes(FFN), window=torch.empty(64 << 20, dtype=torch.int8))
    context = worker.context
    waiting = started(afd.ffn_worker_scheduler_, context, timeout_s=0.2)
    wait([waiting], timeout=0.05)
    del worker
    # On a very busy machine the call may start only now, and is then refused.
    assert re.search("lacks sessions|outlived its holder", str(waiting.exception(GIVE_UP_S)))


@both_sides
def test_a_context_from_another_process_is_refused(side):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(GIVE_UP_S)
            # The parent has no mapping at this address, and no holder.
            window = torch.frombuffer(mmap.mmap(-1, 4096), dtype=torch.int8)
            os.write(writer, raw(Worker(Sizes(side), window=window).context))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        context = torch.frombuffer(bytearray(pipe.read()), dtype=torch.int8)
    os.waitpid(child, 0)
    with pytest.raises(RuntimeError, match="comes from another process"):
        SCHEDULERS[side, True](context, timeout_s=0)
