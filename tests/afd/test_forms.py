"""A call that repeats the form of an earlier one is treated as if it were the first."""

import contextlib
import gc
import weakref

import afd_oracle as oracle
import pytest
import torch
from afd_harness import (
    ATTENTION,
    FFN,
    GIVE_UP_S,
    SCHEDULERS,
    Sizes,
    Worker,
    assert_waiting,
    both_forms,
    both_sides,
    started,
)
from afd_ranks import eventually
from afd_sides import AttentionSide, Cluster, FfnSide, int32
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode

from torch_npu_ext import afd
from torch_npu_ext.afd_runtime.cpu import forms
from torch_npu_ext.afd_runtime.transport import group as groups
from torch_npu_ext.meta.afd.receives import Combine


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def send_tokens(cluster, **changes):
    """Sends, compares every window with the oracle, and frees the records for the next send."""
    afd.attention_to_ffn(**(arguments := cluster.tokens(**changes)), timeout_s=0)
    cluster.expect_tokens(arguments)
    for rank in cluster.ffn:
        cluster.windows[rank].window[:512].zero_()
    cluster.remember()


def send_results(cluster, **changes):
    afd.ffn_to_attention(**(arguments := cluster.results(**changes)), timeout_s=0)
    oracle.send_results(cluster.model, **arguments)
    eventually(cluster.matches)


both_sends = pytest.mark.parametrize("send", [send_tokens, send_results])


def combine(side, context=None, weights=None, **options):
    context = side.context if context is None else context
    weights = side.weights if weights is None else weights
    hidden = side.rows.shape[-1]
    return afd.attention_worker_combine(
        context, weights, int32([0]), hidden, token_dtype=1, **options
    )[0]


def batch(side, context=None):
    return afd.ffn_worker_batching(side.context if context is None else context, 7, side.shape)


both_receives = pytest.mark.parametrize(
    ("make", "receive"), [(AttentionSide, combine), (FfnSide, batch)], ids=["combine", "batching"]
)


@pytest.mark.parametrize("sync_flag", [0, 1])
def test_each_token_send_follows_its_own_routes_layer_mask_and_strides(stack, sync_flag):
    cluster, random = Cluster(stack, "shm", quant_mode=2), torch.Generator().manual_seed(0)

    def below(end, *shape):
        return torch.randint(end, shape, generator=random, dtype=torch.int32)

    for step in range(24):
        ranks = cluster.ffn[0] + below(1 + step % 3, 2, 5)
        x = torch.randn(1, 3, 2 * cluster.hidden, generator=random).half()
        send_tokens(
            cluster,
            session=step // 12,
            micro_batch=step % 2,
            x=x[..., ::2] if step % 5 else x[..., : cluster.hidden].clone(),
            layer_id=below(2, 1),
            expert_ids=below(4, 1, 3, 2),
            expert_rank_table=torch.stack([torch.ones_like(ranks), ranks, below(9, 2, 5)], -1),
            scales=torch.rand(2, 5, cluster.hidden, generator=random),
            active_mask=below(3, 1, 3) > 0,
            sync_flag=sync_flag,
        )


def test_a_rank_outside_the_signalled_ones_is_signalled_only_when_it_gets_a_row(stack):
    cluster = Cluster(stack, "shm")
    cluster.attention = [0]  # so that ranks 1 to 3 can be signalled, and rank 4 is left out
    cluster.holders[1] = cluster.create_holder(1)
    eventually(lambda: cluster.windows[0]._group.peers[1].holder.schedule_mode == FFN)
    cluster.ffn = [1, 2, 3, 4]
    cluster.remember()
    for rank in (2, 4, 2, 2, 4):
        send_tokens(cluster, expert_rank_table=int32([[[1, rank, expert] for expert in range(5)]]))


def test_each_result_send_follows_its_own_count_and_table(stack):
    cluster = Cluster(stack, "shm")
    for count, table in [(1, [0, 1]), (3, [0, 1]), (3, [1, 0]), (0, [1, 0]), (2, [1, 1])]:
        send_results(cluster, actual_token_num=torch.tensor([count]), attn_rank_table=int32(table))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(1, 3, 40)}, "the dtype of x"),
        ({"layer_id": int32([0, 0])}, "the shape of layer_id"),
        ({"layer_id": int32([1])}, "layer_id is 1"),
        ({"expert_ids": int32([[[0, 4]] * 3])}, r"expert_ids\[0, 0, 1\] is 4"),
        ({"active_mask": torch.ones(1, 3)}, "the dtype of active_mask"),
        ({"attn_token_info_table_shape": [2, 3, 4]}, "attn_token_info_table_shape is"),
        ({"world_size": 6}, "the group has 5 ranks"),
        ({"timeout_s": -1}, "timeout_s is -1.0"),
    ],
)
def test_a_bad_call_is_refused_between_good_ones(stack, changes, message):
    cluster = Cluster(stack, "shm")
    send_tokens(cluster)
    with pytest.raises((RuntimeError, ValueError), match=message):
        afd.attention_to_ffn(**cluster.tokens(**changes))
    send_tokens(cluster)


def test_a_repeated_send_waits_for_the_previous_message(stack):
    cluster = Cluster(stack, "shm")
    afd.attention_to_ffn(**(arguments := cluster.tokens()))
    cluster.expect_tokens(arguments)
    with pytest.raises(TimeoutError, match="have not taken the previous message"):
        afd.attention_to_ffn(**cluster.tokens(), timeout_s=0)
    cluster.check_nothing_was_sent()


@pytest.mark.parametrize(("send", "sender", "rank"), [(send_tokens, 0, 2), (send_results, 2, 0)])
def test_a_receiver_is_checked_again_when_it_has_a_new_holder(stack, send, sender, rank):
    cluster = Cluster(stack, "shm")
    send(cluster)
    cluster.batch = 2
    cluster.holders[rank] = cluster.create_holder(rank)
    eventually(lambda: cluster.windows[sender]._group.peers[rank].holder.micro_batch_size == 2)
    cluster.batch = 3
    cluster.remember()
    with pytest.raises(RuntimeError, match=f"the holder of rank {rank} has"):
        send(cluster)
    cluster.check_nothing_was_sent()


@pytest.mark.parametrize(("send", "sender", "rank"), [(send_tokens, 0, 2), (send_results, 2, 0)])
def test_a_send_notices_that_its_receiver_and_then_its_own_rank_has_closed(
    stack, send, sender, rank
):
    cluster = Cluster(stack, "shm")
    send(cluster)
    cluster.windows[rank].close()
    eventually(lambda: cluster.windows[sender]._group.peers[rank].has_closed)
    with pytest.raises(RuntimeError, match=f"rank {rank} has closed"):
        send(cluster)
    cluster.windows[sender].close()
    with pytest.raises(RuntimeError, match="still open"):
        send(cluster)
    assert cluster.matches()


@both_sends
def test_a_send_finds_another_group_of_the_same_name(stack, monkeypatch, send):
    first, second = Cluster(stack, "shm"), Cluster(stack, "shm")
    send(first)
    for old, new in zip(first.windows, second.windows, strict=True):
        monkeypatch.setitem(groups._open, old.name, new._group)
        monkeypatch.setattr(new._group, "name", old.name)
    send(second)
    assert first.matches()


@both_sends
def test_a_send_keeps_no_closed_window_mapped(send):
    with contextlib.ExitStack() as stack:
        send(cluster := Cluster(stack, "shm"))
        peers = [weakref.ref(peer) for w in cluster.windows for peer in w._group.peers]
    del cluster
    eventually(lambda: gc.collect() >= 0 and not any(peer() for peer in peers))


def test_batching_serves_each_holder_its_own_rows():
    sides, kept = [FfnSide(seed=seed) for seed in range(2)], []
    for step in range(4):
        side = sides[step % 2]
        arrivals = side.arrive(step % 3, step // 2)
        afd.ffn_worker_scheduler_(side.context, timeout_s=0)
        kept.append((side, batch(side), arrivals))
    for side, outputs, arrivals in kept:  # No call has written to the outputs of another.
        side.check_batch(outputs, arrivals, 0)


def test_combine_serves_each_holder_its_own_rows():
    first, second = AttentionSide(), AttentionSide()
    expected = combine(first)
    second.window[512:].zero_()
    assert not combine(second, weights=torch.ones(5, 4)).any()
    oracle.assert_same_bits(combine(first), expected)


def test_a_receive_checks_each_holder_against_its_form():
    side, shorter = AttentionSide(), Worker(Sizes(ATTENTION, 2, 3, 5, 5))
    combine(side)
    with pytest.raises(RuntimeError, match="the size of the window"):
        combine(side, shorter.context)
    batch(side := FfnSide())
    shorter = Worker(side.sizes)
    with pytest.raises(RuntimeError, match="the size of the window"):
        batch(side, shorter.context)


def moved(side):
    side.window.share_memory_()
    return side.context


def rewritten(side):
    side.damage(8, 1)
    return side.context


def orphaned(side):
    del side.holder
    return side.context


def emptied(side):
    (copy := side.context.clone()).untyped_storage().resize_(0)
    return copy


@both_receives
@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (moved, "has been freed or moved"),
        (rewritten, "the holder of this window set it to"),
        (orphaned, "has outlived its holder"),
        (emptied, "the size of the context's storage is 0"),
        (lambda side: side.context.repeat(2)[::2], "the stride of the context is 2"),
    ],
)
def test_a_receive_looks_at_its_context_and_window_anew(make, receive, alter, message):
    receive(side := make())
    with pytest.raises(RuntimeError, match=message):
        receive(side, alter(side))


def test_two_threads_wait_with_one_form():
    sides = [AttentionSide(), AttentionSide()]
    sides[1].weights *= 2
    waits = [started(combine, side, need_schedule=1) for side in sides]
    for waiting in waits:
        assert_waiting(waiting)
    for side, waiting in zip(sides, waits, strict=True):
        side.send(0)
        oracle.assert_same_bits(waiting.result(GIVE_UP_S), combine(side))


def test_a_form_is_prepared_once_and_only_so_many_are_kept():
    alive, made = weakref.WeakSet(), []

    class Prepared:
        op = "an op"

        def __init__(self, call):
            alive.add(self)
            made.append(call.hidden_size)

        def run(self, *args, **kwargs):
            pass

    cache, sizes = forms.Forms(Combine, Prepared), range(1, 3 * forms.MAX_FORMS)
    for hidden in sizes:
        for timeout_s in (None, 1.0, 2.0):
            tensors = (torch.zeros(1024, dtype=torch.int8), torch.ones(1, 1), int32([0]))
            cache.run((*tensors, hidden), {"timeout_s": timeout_s})
    assert made == list(sizes)
    assert len(alive) <= forms.MAX_FORMS


class Seeing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **(kwargs or {}))


def names_in_profile(function, *args):
    with torch.autograd.profiler.profile() as profile:
        function(*args)
    return {event.name for event in profile.function_events}


@both_sides
@both_forms
def test_a_mode_and_the_profiler_see_an_eager_scheduler(side, in_place):
    worker, scheduler = Worker(Sizes(side)), SCHEDULERS[side, in_place]
    worker.stop()
    with Seeing() as mode:
        scheduler(worker.context)
    assert mode.names == [name := f"npu_ext::{scheduler.__name__}"]
    assert name in names_in_profile(scheduler, worker.context)


@pytest.mark.parametrize("options", [{"sync_group_size": 1.0}, {"timeout_s": "1"}])
def test_the_schema_still_refuses_a_scheduler_argument_of_another_type(options):
    (worker := Worker(Sizes(FFN))).stop()
    with pytest.raises(RuntimeError, match="Expected a value of type"):
        afd.ffn_worker_scheduler_(worker.context, **options)


@pytest.mark.quick
@pytest.mark.compiles
def test_inductor_skips_the_dispatcher_and_keeps_the_forms_apart():
    def step(context, weights, layer):
        afd.attention_worker_scheduler_(context, timeout_s=0)
        return afd.attention_worker_combine(context, weights, layer, 150, token_dtype=1)[0]

    side, layer, compiled = AttentionSide(), int32([0]), torch.compile(step, fullgraph=True)

    def arguments(tokens):
        side.info.fill_(1)
        return side.context, side.weights[:tokens].clone(), layer

    _, (code,) = run_and_get_code(compiled, *arguments(5))
    assert code.count(".npu_ext_shortcut[") == 2
    for tokens in (5, 1, 3, 4, 5, 1):  # 5 and 1 have graphs of their own, and the rest share one.
        sums = compiled(*arguments(tokens))
        oracle.assert_same_bits(sums, combine(side)[:tokens])
    assert "npu_ext::attention_worker_combine" in names_in_profile(compiled, *arguments(5))
    with pytest.raises(RuntimeError, match="has outlived its holder"):
        compiled(orphaned(side), *arguments(5)[1:])
