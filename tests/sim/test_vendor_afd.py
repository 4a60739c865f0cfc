"""The vendor's attention/FFN ops on contexts from its own holder, against hand-built bytes."""

import re
import struct
import threading
import time
from concurrent.futures import Future, wait
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch_npu._afd
import torchair

from torch_npu_ext.sim.memory import device_bytes
from torch_npu_ext.sim.vendor import waiting as vendors_wait

ops = torch.ops.npu
A, M, BS, S, H = 4, 3, 2, 3, 32
EXPERTS, STRIDE, DATA_START = 6, 512, 512
EMPTY, TAKEN = 0x7FFFFFFF, 0x7F7F7F7F
RUN_FLAG, MICRO_BATCH_ID, POLLING_INDEX, OUT_NUM = 128, 288, 416, 576
GIVE_UP_S = 60


class Worker:
    """A holder and its window. `info` and `data` are views, through which a test plays the peer."""

    def __init__(self, npu, mode):
        side, info_shape = [("ffn", (A, M, 2 + BS * S)), ("attention", (M, BS, S))][mode]
        row_shape = (A, M, BS * S, STRIDE) if side == "ffn" else (M, BS, S, 2 * H)
        size = DATA_START + int(np.prod(row_shape))
        self.window = torch.zeros(size, dtype=torch.int8, device=npu)
        window = {f"{side}_window": self.window.data_ptr(), f"{side}_window_size": size}
        self.holder = torch_npu._afd.create_schedule_context_holder(
            mode, A, M, BS, S, EXPERTS, STRIDE, STRIDE, **window
        )
        self.context = self.holder.get_schedule_context_tensor()
        self.info = self.window[: 4 * np.prod(info_shape)].view(torch.int32).view(info_shape)
        self.data = self.window[DATA_START:].view(row_shape)

    def send(self, session, micro_batch, ids=(0,) * (BS * S), layer=0):
        self.info[session, micro_batch, 1:].copy_(torch.tensor([layer, *ids], dtype=torch.int32))
        self.info[session, micro_batch, 0].fill_(1)

    def damage(self, offset, value):
        self.context.view(torch.int32)[offset // 4].fill_(value)

    def workspace(self, offset, count):
        (address,) = struct.unpack_from("<Q", raw(self.context), offset)
        return device_bytes(address, 4 * count).view(torch.int32).tolist()


@pytest.fixture
def ffn(npu):
    return Worker(npu, mode=0)


@pytest.fixture
def attention(npu):
    return Worker(npu, mode=1)


@pytest.fixture(params=["eager", pytest.param("graph", marks=pytest.mark.compiles)])
def run(request):
    def call(function, *inputs):
        if request.param == "graph":
            backend = torchair.get_npu_backend()
            function = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
        return finished(lambda: function(*inputs))

    return call


def raw(tensor):
    return tensor.cpu().numpy().tobytes()


def changed(context_bytes, fields):
    expected = bytearray(context_bytes)
    for offset, value in fields.items():
        struct.pack_into("<I", expected, offset, value)
    return bytes(expected)


def started(function):
    """Runs it in a daemon thread, so that a wait which never ends cannot hang the test run."""
    future = Future()

    def work():
        try:
            future.set_result(function())
        except (RuntimeError, AssertionError) as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def finished(function):
    return started(function).result(GIVE_UP_S)


def assert_waiting(future):
    assert not wait([future], timeout=0.05).done


def batch(context, token_dtype=0, need_schedule=0, **changes):
    arguments = {"expert_num": EXPERTS, "max_out_shape": [A, BS, S, H]} | changes
    return ops.npu_ffn_worker_batching(
        context, token_dtype=token_dtype, need_schedule=need_schedule, **arguments
    )


def combine(context, **changes):
    arguments = {"expert_scales": torch.ones(BS, S - 1, device=context.device), "hidden_size": H}
    arguments["layer_id"] = torch.zeros(1, dtype=torch.int32, device=context.device)
    return ops.npu_attention_worker_combine(context, **arguments | changes)


@pytest.mark.parametrize("in_place", [True, False])
def test_the_attention_scheduler_consumes_the_next_micro_batch(attention, run, in_place):
    op = ops.attention_worker_scheduler_ if in_place else ops.attention_worker_scheduler
    attention.info[:2].fill_(1)
    before = raw(attention.context)
    result = run(lambda context: op(context), attention.context)
    advanced = changed(before, {MICRO_BATCH_ID: 0})
    assert raw(result) == advanced
    assert raw(attention.context) == (advanced if in_place else before)
    assert attention.info.cpu().sum((1, 2)).tolist() == [0, BS * S, 0]


@pytest.mark.simulator
@pytest.mark.parametrize("in_place", [True, False])
def test_the_ffn_scheduler_takes_every_session_in_step(ffn, run, in_place):
    op = ops.ffn_worker_scheduler_ if in_place else ops.ffn_worker_scheduler
    ids = torch.arange(A * BS * S).view(A, -1)
    for session in range(A):
        ffn.send(session, 0, ids[session].tolist(), layer=10 + session)
    before, expected_info = raw(ffn.context), ffn.info.cpu()
    result = run(lambda context: op(context, sync_group_size=A), ffn.context)
    advanced = changed(before, {POLLING_INDEX: 1, OUT_NUM: A})
    assert raw(result) == advanced
    assert raw(ffn.context) == (advanced if in_place else before)
    expected_info[:, 0, 0], expected_info[:, 0, 2:] = 0, TAKEN
    assert torch.equal(ffn.info.cpu(), expected_info)
    assert ffn.workspace(512, A) == [10, 11, 12, 13]
    assert ffn.workspace(528, A) == [0, 1, 2, 3]
    assert ffn.workspace(544, A) == [0, 0, 0, 0]
    assert ffn.workspace(560, ids.numel()) == ids.flatten().tolist()


@pytest.mark.simulator
def test_each_complete_group_gives_its_lowest_micro_batch(ffn):
    for session, micro_batch in [(0, 0), (0, 2), (1, 2), (2, 1), (3, 1), (2, 2), (3, 2)]:
        ffn.send(session, micro_batch)
    before = raw(ffn.context)
    finished(lambda: ops.ffn_worker_scheduler_(ffn.context, sync_group_size=2))
    assert raw(ffn.context) == changed(before, {OUT_NUM: 4})
    assert (ffn.workspace(528, A), ffn.workspace(544, A)) == ([0, 1, 2, 3], [2, 2, 1, 1])
    finished(lambda: ops.ffn_worker_scheduler_(ffn.context, sync_group_size=2))
    assert raw(ffn.context) == changed(before, {OUT_NUM: 2})
    assert (ffn.workspace(528, A), ffn.workspace(544, A)) == ([2, 3, 2, 3], [2, 2, 1, 1])
    assert ffn.info.cpu()[..., 0].nonzero().tolist() == [[0, 0]]


@pytest.mark.simulator
def test_a_scheduler_waits_until_every_flag_is_exactly_one(attention):
    attention.info[0].fill_(1)
    attention.info[0, 1, 2].fill_(2)
    waiting = started(lambda: ops.attention_worker_scheduler_(attention.context))
    assert_waiting(waiting)
    attention.info[0, 1, 2].fill_(1)
    assert waiting.result(GIVE_UP_S) is attention.context
    assert not attention.info.cpu().any()


@pytest.mark.simulator
@pytest.mark.parametrize("group_size", [None, 2, A], ids=["attention", "groups", "in step"])
def test_a_stop_ends_the_wait_of_an_in_place_scheduler(attention, ffn, group_size):
    worker = ffn if group_size else attention
    before = raw(worker.context)
    if group_size:
        waiting = started(
            lambda: ops.ffn_worker_scheduler_(ffn.context, sync_group_size=group_size)
        )
    else:
        waiting = started(lambda: ops.attention_worker_scheduler_(attention.context))
    assert_waiting(waiting)
    worker.holder.stop_schedule()
    assert raw(waiting.result(GIVE_UP_S)) == changed(before, {RUN_FLAG: 0})


def test_a_stopped_scheduler_takes_nothing_even_if_it_is_ready(attention, ffn):
    attention.info.fill_(1)
    ffn.send(0, 0)
    ffn.damage(OUT_NUM, 3)
    for worker, op in [
        (attention, ops.attention_worker_scheduler),
        (ffn, ops.ffn_worker_scheduler),
    ]:
        worker.holder.stop_schedule()
        context, window = raw(worker.context), raw(worker.window)
        assert raw(op(worker.context)) == changed(context, {OUT_NUM: 0})
        assert raw(worker.window) == window


@pytest.mark.simulator
def test_a_functional_scheduler_polls_a_copy_and_misses_a_stop(attention, monkeypatch):
    # The first sleep shows that the copy has been made.
    polling = threading.Event()

    def sleep(seconds):
        polling.set()
        time.sleep(seconds)

    monkeypatch.setattr(
        vendors_wait, "time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic)
    )
    waiting = started(lambda: ops.attention_worker_scheduler(attention.context))
    assert polling.wait(GIVE_UP_S)
    before = raw(attention.context)
    attention.holder.stop_schedule()
    assert_waiting(waiting)
    attention.info[0].fill_(1)
    assert raw(waiting.result(GIVE_UP_S)) == changed(before, {MICRO_BATCH_ID: 0})


@pytest.mark.simulator
@pytest.mark.parametrize("need_schedule", [0, 1])
@pytest.mark.parametrize(
    ("token_dtype", "dtype"), list(enumerate([torch.float16, torch.bfloat16, torch.int8]))
)
def test_batching_sorts_the_rows_by_expert(ffn, run, need_schedule, token_dtype, dtype):
    data = torch.randint(-128, 128, ffn.data.shape, dtype=torch.int8)
    ffn.data.copy_(data)
    ids = [[5, EMPTY, 0, 0, 5, 2], [EMPTY] * 6, [2, 1_000_000, 5, TAKEN, 0, 0], [2] * 6]
    for session in range(A):
        ffn.send(session, 1, ids[session])
    ffn.damage(POLLING_INDEX, 1)
    if not need_schedule:
        finished(lambda: ops.ffn_worker_scheduler_(ffn.context, sync_group_size=A))
    before, expected_info = raw(ffn.context), ffn.info.cpu()

    results = run(lambda context: batch(context, token_dtype, need_schedule), ffn.context)
    y, groups, *origins, scales, count = (result.cpu() for result in results)

    arrived = sorted((e, s, i) for s in range(A) for i, e in enumerate(ids[s]) if e < EXPERTS)
    n = len(arrived)
    rows = torch.stack([data[s, 1, i] for _, s, i in arrived])
    assert (count.tolist(), y.dtype, y.shape) == ([n], dtype, (A * BS * S, H))
    assert torch.equal(y[:n].view(torch.int8), rows[:, : H * dtype.itemsize])
    assert groups[:4].tolist() == [[0, 4], [2, 8], [5, 3], [0, 0]]
    origins = torch.stack(origins, dim=1)
    assert origins[:n].tolist() == [[s, 1, i // S, i % S] for _, s, i in arrived]
    assert (origins[n:] == 0x5A5A5A5A).all()
    assert (groups[4:] == 0x5A5A5A5A5A5A5A5A).all()
    if dtype == torch.int8:
        assert raw(scales[:n]) == raw(rows[:, H : H + 4])
        assert scales[n:].isnan().all()
    else:
        assert scales.isnan().all()
        assert y[n:].isnan().all()
    if need_schedule:
        before = changed(before, {POLLING_INDEX: 2})
        expected_info[:, 1, 0], expected_info[:, 1, 2:] = 0, EMPTY
    assert raw(ffn.context) == before
    assert torch.equal(ffn.info.cpu(), expected_info)


@pytest.mark.simulator
def test_batching_of_nothing_leaves_a_garbage_expert_with_no_rows(ffn):
    _, groups, *_, count = batch(ffn.context)
    assert count.item() == 0
    assert groups[0].tolist() == [0x5A5A5A5A5A5A5A5A, 0]


@pytest.mark.simulator
def test_batching_and_combine_add_the_flags_up_and_ignore_a_stop(attention, ffn):
    attention.holder.stop_schedule()
    ffn.holder.stop_schedule()
    batching = started(lambda: batch(ffn.context, need_schedule=1))
    combining = started(lambda: combine(attention.context, need_schedule=1))
    assert_waiting(batching)
    assert_waiting(combining)
    ffn.info[0, 0, 0].fill_(A)
    attention.info[0, 0, 0].fill_(BS * S)
    assert batching.result(GIVE_UP_S)[1][0].tolist() == [0, 0]
    combining.result(GIVE_UP_S)


def fill_with_results(attention, dtype, micro_batch):
    """Returns the scales, and the sum that they give in the documented order."""
    rows, scales = (torch.randn(M, BS, S, H) * 100).to(dtype), torch.rand(BS, S - 1)
    attention.data.copy_(rows.view(torch.int8))
    values, weights = rows[micro_batch].float().numpy(), scales.numpy()
    total = values[:, 0] * weights[:, :1] + values[:, 1] * weights[:, 1:] + values[:, 2]
    return scales.to(attention.context.device), torch.from_numpy(total).to(dtype)


@pytest.mark.parametrize(("token_dtype", "dtype"), [(0, torch.float16), (1, torch.bfloat16)])
def test_combine_sums_the_last_completed_micro_batch(npu, attention, run, token_dtype, dtype):
    scales, expected = fill_with_results(attention, dtype, micro_batch=M - 1)
    attention.info.fill_(1)
    before = raw(attention.context), raw(attention.window)
    y, next_layer = run(
        lambda *inputs: ops.npu_attention_worker_combine(*inputs, H, token_dtype=token_dtype),
        attention.context,
        scales,
        torch.tensor([60], dtype=torch.int32, device=npu),
    )
    assert torch.equal(y.cpu(), expected)
    assert (next_layer.tolist(), next_layer.dtype) == ([61], torch.int32)
    assert (raw(attention.context), raw(attention.window)) == before


def test_combine_adds_in_order_with_the_shared_expert_last(npu, attention):
    rows = torch.tensor([2.0**30, -(2.0**30), 1.0]).view(S, 1).expand(M, BS, S, H)
    attention.data.copy_(rows.bfloat16().view(torch.int8))
    assert (combine(attention.context, token_dtype=1)[0].cpu() == 1).all()


def test_combine_can_do_the_schedulers_work(attention):
    scales, expected = fill_with_results(attention, torch.float16, micro_batch=0)
    attention.info.fill_(1)
    before = raw(attention.context)
    y, _ = finished(lambda: combine(attention.context, expert_scales=scales, need_schedule=1))
    assert torch.equal(y.cpu(), expected)
    assert raw(attention.context) == changed(before, {MICRO_BATCH_ID: 0})
    assert attention.info.cpu().sum((1, 2)).tolist() == [0, BS * S, BS * S]


@pytest.mark.compiles
def test_torchair_drops_need_schedule_from_combine(npu, attention):
    scales, stale = fill_with_results(attention, torch.float16, micro_batch=M - 1)
    attention.info.fill_(1)
    compiled = torch.compile(
        lambda *inputs: ops.npu_attention_worker_combine(*inputs, H, need_schedule=1),
        backend=torchair.get_npu_backend(),
    )
    y, _ = compiled(attention.context, scales, torch.zeros(1, dtype=torch.int32, device=npu))
    assert torch.equal(y.cpu(), stale)
    assert attention.info.cpu().all()


CALLS = {
    "attention_worker_scheduler_": (1, ops.attention_worker_scheduler_),
    "ffn_worker_scheduler_": (0, ops.ffn_worker_scheduler_),
    "npu_ffn_worker_batching": (0, batch),
    "npu_attention_worker_combine": (1, combine),
}
# op: {message: changes}. An integer key is the offset of a 32-bit word in the context.
LIMITS = {
    "attention_worker_scheduler_": {
        "schedule_mode is 0, but it must be 1": {28: 0},
        "micro_batch_num is 0": {4: 0},
        "micro_batch_size is 0": {8: 0},
        "selected_expert_num is 0": {12: 0},
        "attention.token_info_buf is 0": {256: 0, 260: 0},
        "attention.token_data_buf is 0": {272: 0, 276: 0},
        "attention.token_info_buf_size is 71, but it must be at least 72": {264: 71},
        "micro_batch_id is 3, but it must be from 0 to 2": {MICRO_BATCH_ID: M},
    },
    "ffn_worker_scheduler_": {
        "schedule_mode is 1, but it must be 0": {28: 1},
        "session_num is 0": {0: 0},
        "ffn.token_info_buf_size is 383, but it must be at least 384": {392: 383},
        "ffn.token_data_buf is 0": {400: 0, 404: 0},
        "layer_ids_buf is 0": {512: 0, 516: 0},
        "session_ids_buf_size is 15": {536: 15},
        "micro_batch_ids_buf_size is 15": {552: 15},
        "expert_ids_buf_size is 95": {568: 95},
        "polling_index is 3": {POLLING_INDEX: M},
        "sync_group_size is 0": {"sync_group_size": 0, OUT_NUM: 2},
        "sync_group_size is 3, but it must be a positive divisor": {"sync_group_size": 3},
        "sync_group_size is 8": {"sync_group_size": 8},
        "execute_mode is 1, but it must be 0": {"execute_mode": 1, OUT_NUM: 2},
    },
    "npu_ffn_worker_batching": {
        "expert_num is 8193": {"expert_num": 8193},
        "max_out_shape is [4, 0, 3, 32]": {"max_out_shape": [A, 0, S, H]},
        "max_out_shape[0] is 1025": {"max_out_shape": [1025, BS, S, H]},
        "max_out_shape[2] is 65": {"max_out_shape": [A, BS, 65, H]},
        "token_dtype is 3": {"token_dtype": 3},
        "need_schedule is 2": {"need_schedule": 2},
        "layer_num is 7, but it must be from 0 to 6": {"layer_num": EXPERTS + 1},
        "micro_batch_num is 65": {4: 65},
        "polling_index is 3": {"need_schedule": 1, POLLING_INDEX: M},
        "out_num is 5": {OUT_NUM: A + 1},
        "the word at byte 640 of the context is 1": {640: 1},
    },
    "npu_attention_worker_combine": {
        "the dtype of expert_scales is torch.float16": {"expert_scales": torch.ones(BS, 2).half()},
        "the rank of expert_scales is 1": {"expert_scales": torch.ones(BS)},
        "the expert count of expert_scales is 65": {"expert_scales": torch.ones(BS, 65)},
        "the dtype of layer_id is torch.int64": {"layer_id": torch.tensor([0])},
        "the shape of layer_id is [2]": {"layer_id": torch.zeros(2, dtype=torch.int32)},
        "hidden_size is 0": {"hidden_size": 0},
        "token_dtype is 2, but it must be 0 or 1": {"token_dtype": 2},
        "need_schedule is 2": {"need_schedule": 2},
    },
}


@pytest.mark.simulator
@pytest.mark.parametrize(("op", "message"), [(op, m) for op in LIMITS for m in LIMITS[op]])
def test_a_broken_limit_raises_and_changes_nothing_even_when_stopped(npu, op, message):
    mode, call = CALLS[op]
    worker, arguments = Worker(npu, mode), {}
    worker.holder.stop_schedule()
    for name, value in LIMITS[op][message].items():
        if isinstance(name, int):
            worker.damage(name, value)
        else:
            arguments[name] = value.to(npu) if torch.is_tensor(value) else value
    before = raw(worker.context), raw(worker.window)
    with pytest.raises(RuntimeError, match=re.escape(f"{op}: {message}")):
        finished(lambda: call(worker.context, **arguments))
    assert (raw(worker.context), raw(worker.window)) == before


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda context: context.view(torch.uint8), "the dtype of the context is torch.uint8"),
        (lambda context: context[:1023], "the shape of the context is [1023]"),
        (lambda context: context[None], "the shape of the context is [1, 1024]"),
        (lambda context: context.repeat(2)[::2], "it must be contiguous"),
    ],
)
def test_the_context_must_be_1024_plain_bytes(attention, alter, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        finished(lambda: ops.attention_worker_scheduler(alter(attention.context)))


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("expert", "changes", "message"),
    [
        (-1, {}, "an expert id is -1"),
        (EXPERTS, {}, "an expert id is 6, but it must be from 0 to 5"),
        (0, {"max_out_shape": [1, 1, S, H]}, "max_out_shape is [1, 1, 3, 32], but 6 rows"),
    ],
)
def test_batching_refuses_what_would_corrupt_memory_on_the_device(ffn, expert, changes, message):
    ffn.send(0, 0, [expert] * (BS * S))
    finished(lambda: ops.ffn_worker_scheduler_(ffn.context))
    with pytest.raises(RuntimeError, match=re.escape(message)):
        batch(ffn.context, **changes)


@pytest.mark.simulator
def test_an_address_outside_the_device_raises(attention):
    attention.damage(260, 1 << 20)  # The upper half of the token info's address.
    with pytest.raises(RuntimeError, match="has no memory"):
        finished(lambda: ops.attention_worker_scheduler_(attention.context))
