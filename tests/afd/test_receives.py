"""Batching and combine, on the CPU and on the NPU, with the test playing the peers."""

import afd_oracle as oracle
import pytest
import torch
from afd_harness import (
    EMPTY,
    FFN,
    GIVE_UP_S,
    MICRO_BATCH_ID,
    OUT_NUM,
    POLLING_INDEX,
    Sizes,
    Worker,
    assert_waiting,
    changed,
    finished,
    raw,
    started,
)
from afd_sides import TOKEN_DTYPES, AttentionSide, FfnSide
from harness import AOT, GE, INDUCTOR, NPU, Mode, in_modes

from torch_npu_ext import afd

EAGER = Mode()
both_schedules = pytest.mark.parametrize("need_schedule", [0, 1])


def device_of(mode, request):
    return request.getfixturevalue("npu") if mode.device == "npu" else "cpu"


@pytest.mark.quick
@in_modes(EAGER, NPU, GE)
@both_schedules
@pytest.mark.parametrize("token_dtype", [0, 1, 2])
def test_batching_sorts_stably_and_copies_every_bit(mode, need_schedule, token_dtype, request):
    side = FfnSide(device_of(mode, request), seed=token_dtype)
    options = {"token_dtype": token_dtype, "need_schedule": need_schedule, "layer_num": 2}

    @mode.compile_in_place
    def batch(context):
        if not need_schedule:
            afd.ffn_worker_scheduler_(context)
        return afd.ffn_worker_batching(context, 7, side.shape, **options)

    for step, choices in enumerate([(0, 1, 3, 6, 10**6, EMPTY), range(7), [EMPTY]]):
        senders = [(s, step % 2) for s in range(3)] if need_schedule else [(0, 1), (2, 0)]
        arrivals = [row for sender in senders for row in side.arrive(*sender, choices)]
        before = raw(side.context)
        side.check_batch(finished(batch, side.context), arrivals, token_dtype)
        advance = {POLLING_INDEX: (step + 1) % 2} if need_schedule else {OUT_NUM: 2}
        assert raw(side.context) == changed(before, advance)
        for sender in senders:
            reset = EMPTY if need_schedule else 0x7F7F7F7F
            assert side.info[sender].tolist() == [0, 5, *[reset] * 12]


@pytest.mark.quick
@in_modes(EAGER, NPU, GE)
@both_schedules
@pytest.mark.parametrize("token_dtype", [0, 1])
def test_combine_adds_in_order_and_rounds_once(mode, need_schedule, token_dtype, request):
    side = AttentionSide(device_of(mode, request), dtype=TOKEN_DTYPES[token_dtype])
    options = {"token_dtype": token_dtype, "need_schedule": need_schedule}

    @mode.compile_in_place
    def combine(context, *arguments):
        if not need_schedule:
            afd.attention_worker_scheduler_(context)
        return afd.attention_worker_combine(context, *arguments, **options)

    for micro_batch in (0, 1, 2, 0):
        side.send(micro_batch)
        y, next_layer = finished(combine, *side.arguments)
        oracle.assert_same_bits(y, oracle.combined(side.rows[micro_batch], side.weights))
        assert (next_layer.tolist(), next_layer.dtype) == ([42], torch.int32)
        side.model.schedule(in_place=True)
        side.check()


@pytest.mark.parametrize(("hidden", "routed"), [(1, 1), (7, 70), (64, 2), (7168, 8)])
def test_combine_at_other_sizes_and_without_the_padding(hidden, routed):
    side = AttentionSide(hidden=hidden, routed=routed)
    context, weights, *others = side.arguments
    expected = oracle.combined(side.rows[2], weights)
    for tokens in (5, 2):
        strided = weights[:tokens].T.contiguous().T
        y, _ = afd.attention_worker_combine(context, strided, *others, token_dtype=1)
        oracle.assert_same_bits(y, expected[:tokens])
    side.check()


def test_autocast_widens_the_weights():
    side = AttentionSide()
    context, weights, *others = side.arguments
    with torch.autocast("cpu", torch.bfloat16):
        y, _ = afd.attention_worker_combine(context, weights.bfloat16(), *others, token_dtype=1)
    oracle.assert_same_bits(y, oracle.combined(side.rows[2], weights.bfloat16().float()))


def test_waits_time_out_unchanged_and_then_end_by_arrival_or_by_a_stop():
    ffn, attention = FfnSide(), AttentionSide()

    def batch(**options):
        return afd.ffn_worker_batching(ffn.context, 7, ffn.shape, need_schedule=1, **options)

    def combine(**options):
        return afd.attention_worker_combine(
            *attention.arguments, token_dtype=1, need_schedule=1, **options
        )

    arrivals = ffn.arrive(0, 0) + ffn.arrive(1, 0)
    attention.send(0, range(24))
    with pytest.raises(TimeoutError, match=r"micro-batch 0 lacks sessions 2. Nothing"):
        batch(timeout_s=0)
    with pytest.raises(TimeoutError, match=r"micro-batch 0 lacks \(token, slot\) \(4, 4\)\."):
        combine(timeout_s=0)
    attention.check()
    batching, combining = started(batch), started(combine)
    assert_waiting(batching)
    assert_waiting(combining)
    ffn.info[2, 0, 2:] = EMPTY
    ffn.info[2, 0, 0] = 1
    attention.info[0, 24] = 1
    ffn.check_batch(batching.result(GIVE_UP_S), arrivals, 0)
    expected = oracle.combined(attention.rows[0], attention.weights)
    oracle.assert_same_bits(combining.result(GIVE_UP_S)[0], expected)

    for side, call in ((ffn, batch), (attention, combine)):
        waiting = started(call)
        assert_waiting(waiting)
        side.stop()
        with pytest.raises(RuntimeError, match="stopped before the micro-batch had arrived"):
            waiting.result(GIVE_UP_S)
    attention.send(1, flag=1)
    oracle.assert_same_bits(combine()[0], oracle.combined(attention.rows[1], attention.weights))


@both_schedules
@pytest.mark.parametrize(
    ("expert", "arguments", "message"),
    [
        (7, (7, [3, 4, 3, 50]), "expert id of session 2, token 3, slot 2 is 7, but .* 0 to 6"),
        (-1, (7, [3, 4, 3, 50]), "expert id of session 2, token 3, slot 2 is -1"),
        (0, (7, [1, 35, 1, 50]), "the number of rows that arrived is 36, but .* 0 to 35"),
        (0, (7, [3, 4, 3, 257]), "attn_to_ffn_token_size is 512, but a row .* takes 514"),
        (0, (7, [3, 4, 3]), r"max_out_shape is \[3, 4, 3\]"),
        (0, (0, [3, 4, 3, 50]), "expert_num is 0"),
    ],
)
def test_refused_batching_loses_nothing(need_schedule, expert, arguments, message):
    side = FfnSide()
    for session in range(3):
        side.arrive(session, 0, range(7))
    side.info[2, 0, -1] = expert
    if not need_schedule:
        afd.ffn_worker_scheduler_(side.context)
    before = raw(side.context), raw(side.window)
    with pytest.raises(RuntimeError, match=f"ffn_worker_batching: .*{message}"):
        afd.ffn_worker_batching(side.context, *arguments, need_schedule=need_schedule)
    assert (raw(side.context), raw(side.window)) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"expert_scales": torch.ones(5, 5)}, r"is \[5, 5\], but it must be \[5, 4\]"),
        ({"expert_scales": torch.ones(6, 4)}, r"is \[6, 4\], but it must be \[5, 4\]"),
        ({"expert_scales": torch.ones(4, 4), "need_schedule": 1}, r"is \[4, 4\], but"),
        ({"expert_scales": torch.ones(0, 4)}, "must not be empty"),
        ({"expert_scales": torch.ones(5, 4).half()}, "the dtype of expert_scales"),
        ({"layer_id": torch.tensor([0])}, "the dtype of layer_id"),
        ({"hidden_size": 151}, "the size of the window is 23012, but its rows need 23162"),
        ({"hidden_size": 0}, "hidden_size is 0"),
        ({"token_dtype": 2}, "token_dtype is 2"),
        ({"need_schedule": 2}, "need_schedule is 2"),
    ],
)
def test_refused_combine_loses_nothing(changes, message):
    side = AttentionSide()
    side.send(0)
    names = ("schedule_context", "expert_scales", "layer_id", "hidden_size")
    with pytest.raises(RuntimeError, match=f"attention_worker_combine: .*{message}"):
        afd.attention_worker_combine(**dict(zip(names, side.arguments, strict=True)) | changes)
    side.check()


def test_a_damaged_or_foreign_context_is_refused():
    ffn, attention = FfnSide(), AttentionSide()
    with pytest.raises(RuntimeError, match="schedule_mode is 1, but it must be 0"):
        afd.ffn_worker_batching(attention.context, 7, ffn.shape)
    ffn.damage(OUT_NUM, 4)
    with pytest.raises(RuntimeError, match="out_num is 4, but it must be at most session_num, 3"):
        afd.ffn_worker_batching(ffn.context, 7, ffn.shape)
    attention.damage(MICRO_BATCH_ID, 3)
    with pytest.raises(RuntimeError, match="micro_batch_id is 3, but it must be below"):
        afd.attention_worker_combine(*attention.arguments)
    cramped = Worker(Sizes(FFN))
    with pytest.raises(RuntimeError, match="the size of the window is 576, but its rows need"):
        afd.ffn_worker_batching(cramped.context, 7, ffn.shape)


@in_modes(AOT, INDUCTOR, GE)
def test_identical_and_unused_waits_all_run(mode, request):
    side = AttentionSide(device_of(mode, request))
    for micro_batch in range(3):
        side.send(micro_batch)

    @mode.compile_in_place
    def thrice(*arguments):
        options = {"token_dtype": 1, "need_schedule": 1}
        sums = [afd.attention_worker_combine(*arguments, **options)[0] for _ in range(3)]
        return sums[1]

    y = finished(thrice, *side.arguments)
    oracle.assert_same_bits(y, oracle.combined(side.rows[1], side.weights))
    assert not side.info.cpu().any()


@pytest.mark.quick
@pytest.mark.compiles
def test_a_graph_may_not_advance_a_copy_of_the_context():
    side = AttentionSide()

    @AOT.compile
    def combine(context, *arguments):
        return afd.attention_worker_combine(context.clone(), *arguments, need_schedule=1)

    with pytest.raises(RuntimeError, match="the context must be an input or a module's buffer"):
        combine(*side.arguments)


def test_opcheck():
    ffn, attention = FfnSide(), AttentionSide()
    ffn.arrive(1, 1)
    afd.ffn_worker_scheduler_(ffn.context)
    ffn.window[512:] = attention.window[512:] = 1  # opcheck takes NaN as unequal
    for op, arguments, options in (
        (torch.ops.npu_ext.ffn_worker_batching, (ffn.context, 7, [3, 4, 3, 1]), {}),
        (torch.ops.npu_ext.attention_worker_combine, attention.arguments, {"token_dtype": 1}),
    ):
        assert set(torch.library.opcheck(op.default, arguments, options).values()) == {"SUCCESS"}
