"""Config and the two workers, with threads for ranks. Results must equal the oracle bit for bit."""

import contextlib
import dataclasses
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import afd_oracle as oracle
import pytest
import torch
from afd_harness import GIVE_UP_S, assert_waiting, started
from afd_ranks import both_transports, eventually, in_threads, start_threads

from torch_npu_ext import afd
from torch_npu_ext.afd import on_device, worker

SMALL = afd.Config(hidden_size=96, experts=7, top_k=2, batch_size=4, layers=3, micro_batches=2)


def changed(**fields):
    return dataclasses.replace(SMALL, **fields)


@pytest.fixture(params=["direct", "through the ops"])
def engine(request, monkeypatch):
    """The second is what runs on an NPU."""
    if request.param != "direct":
        monkeypatch.setitem(worker.ENGINES, "cpu", on_device.ENGINE)


@dataclasses.dataclass
class Cluster:
    attention: list
    ffn: list
    serving: list


@contextlib.contextmanager
def cluster(config, experts=oracle.scaling_experts, transport=None, **options):
    def create(rank, group):
        if rank < config.attention_ranks:
            return afd.AttentionWorker(config, group, transport=transport, **options)

        def own_experts(x, counts, layer):
            assert set(counts) <= set(config.experts_of(rank))
            assert list(counts) == sorted(counts)
            assert x.dtype == config.dtype
            return experts(x, counts, layer)

        return afd.FfnWorker(config, own_experts, group, transport=transport)

    workers = in_threads(config.attention_ranks + config.ffn_ranks, create)
    attention, ffn = workers[: config.attention_ranks], workers[config.attention_ranks :]
    with contextlib.ExitStack() as stack:
        for each in reversed(workers):
            stack.enter_context(each)
        yield Cluster(attention, ffn, [started(each.serve) for each in ffn])


def batch_of(tokens, config=SMALL, seed=0):
    return oracle.random_batch(config, tokens, torch.Generator().manual_seed(seed))


def check(config, batch, result):
    oracle.assert_same_bits(result, oracle.moe_layer(config, *batch))


@both_transports
@pytest.mark.parametrize(
    "fields",
    [
        {"micro_batches": 1, "shared_expert": True, "hidden_size": 1, "top_k": 7, "layers": 1},
        {"ffn_ranks": 3, "micro_batches": 3, "top_k": 1, "hidden_size": 1100},
        {"attention_ranks": 3, "ffn_ranks": 2, "shared_expert": True, "quantize": True},
        {"attention_ranks": 2, "ffn_ranks": 3, "shared_expert": True, "dtype": torch.float16},
        {"attention_ranks": 2, "quantize": True, "dtype": torch.float16, "hidden_size": 1056},
    ],
    ids=lambda fields: "-".join(f"{name}={value}" for name, value in fields.items()),
)
def test_changing_batches_of_mixed_layers_come_back_exactly(engine, transport, fields):
    config, draw = changed(**fields), random.Random(0)
    with cluster(config, transport=transport) as ranks:
        under_way = []
        for step in range(30):
            batch = batch_of(draw.randint(0, config.batch_size), config, step)
            given = [tensor.clone() for tensor in batch[:3]]
            under_way.append((batch, draw.choice(ranks.attention).submit(*given, batch[3])))
            for tensor in given:
                tensor.fill_(1)
            if draw.random() < 0.2:
                batch, pending = draw.choice(under_way)
                check(config, batch, pending.result())
        for attention in ranks.attention:
            attention.close()
        assert [serving.result(GIVE_UP_S) for serving in ranks.serving] == [None] * len(ranks.ffn)
    for batch, pending in under_way:
        check(config, batch, pending.result())


def test_layers_that_arrive_together_are_computed_apart(engine):
    config, calls, go_on = changed(attention_ranks=2, shared_expert=True), [], threading.Event()

    def experts(x, counts, layer):
        calls.append((layer, len(x)))
        go_on.wait(GIVE_UP_S)
        return x.copy_(oracle.scaling_experts(x, counts, layer))

    with cluster(config, experts) as ranks:
        batches = [
            (*batch_of(n, config, n)[:3], layer) for n, layer in ((1, 1), (2, 2), (3, 0), (4, 2))
        ]
        pending = [ranks.attention[0].submit(*batches[0])]
        eventually(lambda: calls)
        pending += [ranks.attention[n // 2].submit(*batches[n]) for n in (1, 2, 3)]
        go_on.set()
        for batch, each in zip(batches, pending, strict=True):
            check(config, batch, each.result())
    assert calls == [(1, 3), (0, 9), (2, 18)]


def test_any_float_dtype_index_type_and_stride_is_taken(engine):
    with cluster(SMALL) as ranks, torch.inference_mode():
        x, ids, weights, layer = batch_of(3)
        for dtype, index in ((torch.float32, torch.uint8), (torch.float64, torch.int32)):
            batch = [
                tensor.T.contiguous().T for tensor in (x.to(dtype), ids.to(index), weights.half())
            ]
            check(SMALL, (*batch, layer), ranks.attention[0](*batch, layer))


def test_threads_share_a_worker_and_one_sends_while_another_waits(engine):
    both_sent = threading.Event()

    def experts(x, counts, layer):
        assert both_sent.wait(GIVE_UP_S)
        return oracle.scaling_experts(x, counts, layer)

    with cluster(SMALL, experts) as ranks, ThreadPoolExecutor(4) as threads:
        attention, batches = ranks.attention[0], [batch_of(n % 5, seed=n) for n in range(1, 60)]
        first = started(attention, *batches[0])
        assert_waiting(first)
        second = attention.submit(*batches[1])
        both_sent.set()
        results = threads.map(lambda batch: attention(*batch), batches[2:], timeout=GIVE_UP_S)
        for batch, result in zip(
            batches, [first.result(GIVE_UP_S), second.result(), *results], strict=True
        ):
            check(SMALL, batch, result)
        assert attention.waited_s > 0
        assert ranks.ffn[0].waited_s > 0


def test_a_wait_that_timed_out_can_be_repeated(engine):
    go_on = threading.Event()

    def experts(x, counts, layer):
        go_on.wait(GIVE_UP_S)
        return oracle.scaling_experts(x, counts, layer)

    with cluster(changed(micro_batches=1), experts, timeout_s=0.01) as ranks:
        pending = ranks.attention[0].submit(*batch_of(2))
        for call in (pending.result, lambda: ranks.attention[0].submit(*batch_of(1))):
            with pytest.raises(TimeoutError, match=r"after timeout_s=0\.01, micro-batch 0 lacks"):
                call()
        go_on.set()
        eventually(lambda: not started(pending.result).exception(GIVE_UP_S))
        check(SMALL, batch_of(2), pending.result())


@pytest.mark.compiles
def test_a_compiled_model_can_call_the_worker():
    with cluster(SMALL) as ranks:
        x, *others = batch_of(3)
        layer = torch.compile(lambda x: -ranks.attention[0](-x, *others), backend="eager")
        check(SMALL, (x, *others), layer(x))


def test_bad_batches_are_refused_and_the_worker_carries_on(engine):
    x, ids, weights, _ = batch = batch_of(3)
    with cluster(SMALL) as ranks:
        for message, arguments in {
            "an expert id is 7, but it must be from 0 to 6": (x, ids * 0 + 7, weights),
            "an expert id is -1": (x, ids * 0 - 1, weights),
            "an expert id is 4294967297": (x, ids * 0 + 2**32 + 1, weights),
            "the number of tokens is 5, but batch_size is 4": batch_of(5),
            "layer is 3, but it must be from 0 to 2": (x, ids, weights, 3),
            "layer is -1": (x, ids, weights, -1),
            r"the shape of x is \[1, 3, 96\]": (x[None], ids, weights),
            r"the shape of x is \[\]": (x[0, 0], ids, weights),
            r"the shape of weights is \[2, 2\]": (x, ids, weights[:2]),
            "the dtype of expert_ids": (x, weights, weights),
            "the dtype of x": (x.int(), ids, weights),
            "the device of x is meta": (x.to("meta"), ids, weights),
            r"Use torch\.no_grad": (x.clone().requires_grad_(), ids, weights),
            "weights is sparse": (x, ids, weights.to_sparse()),
            "expert_ids is a list": (x, ids.tolist(), weights),
        }.items():
            with pytest.raises((ValueError, TypeError), match=message):
                ranks.attention[0](*arguments)
        check(SMALL, batch, ranks.attention[0](*batch))


@pytest.mark.parametrize(
    ("experts", "found"),
    [
        (lambda x, counts, layer: None, "a NoneType"),
        (lambda x, counts, layer: x[1:], r"torch.bfloat16 \[5, 96\] on cpu"),
        (lambda x, counts, layer: x.int(), "torch.int32"),
    ],
)
def test_a_wrong_result_of_the_experts_fails_both_sides(experts, found):
    with cluster(SMALL, experts) as ranks:
        with pytest.raises(
            RuntimeError, match=f"rank 1 failed with ValueError: .* returned {found}"
        ):
            ranks.attention[0](*batch_of(3))
        with pytest.raises(ValueError, match=r"must return floating point \[6, 96\] on cpu"):
            ranks.serving[0].result(GIVE_UP_S)


def test_closing_an_ffn_worker_ends_its_serving_and_is_named_to_senders(engine):
    with cluster(changed(ffn_ranks=2)) as ranks:
        check(SMALL, batch_of(4), ranks.attention[0](*batch_of(4)))
        with pytest.raises(RuntimeError, match=r"serve\(\) is already running"):
            ranks.ffn[0].serve()
        ranks.ffn[0].close()
        assert ranks.serving[0].result(GIVE_UP_S) is None
        with pytest.raises(RuntimeError, match="rank 1 has closed its windows"):
            ranks.attention[0](*batch_of(4))
        ranks.attention[0].close()
        assert ranks.serving[1].result(GIVE_UP_S) is None
        with pytest.raises(RuntimeError, match="this rank has closed its windows"):
            ranks.attention[0](*batch_of(4))


@pytest.mark.parametrize(
    ("second_rank", "message"),
    [
        (lambda group: afd.AttentionWorker(SMALL, group), "this is rank 1, .* Create an FfnWorker"),
        (
            lambda group: afd.FfnWorker(SMALL, None, group),
            "experts is None, but it must be callable",
        ),
        (
            lambda group: afd.FfnWorker({}, print, group),
            "config is {}, but it must be an afd.Config",
        ),
    ],
)
def test_a_mistake_in_one_worker_fails_both(second_rank, message):
    def create(rank, group):
        return second_rank(group) if rank else afd.AttentionWorker(SMALL, group)

    for future in start_threads(2, create):
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            future.result(GIVE_UP_S)


def test_the_process_group_must_have_the_configs_ranks():
    (future,) = start_threads(1, lambda rank, group: afd.AttentionWorker(SMALL, group))
    with pytest.raises(ValueError, match="ffn_ranks is 1, but the process group has 1 ranks"):
        future.result(GIVE_UP_S)


def test_each_expert_has_one_rank_and_the_shared_one_is_where_it_is_used():
    config = changed(attention_ranks=2, ffn_ranks=3, shared_expert=True)
    assert [config.experts_of(rank) for rank in range(5)] == [
        (),
        (),
        (0, 1, 7),
        (2, 3, 7),
        (4, 5, 6),
    ]
    with pytest.raises(ValueError, match="rank is 5, but there are 5 ranks"):
        config.experts_of(5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_size": 0}, "hidden_size is 0, but it must be from 1"),
        ({"layers": 2.0}, "layers is 2.0, but it must be of type int"),
        ({"shared_expert": 2}, "shared_expert is 2, but it must be of type bool"),
        ({"dtype": torch.float32}, "tokens travel as torch.float16 or torch.bfloat16"),
        ({"top_k": 8}, "top_k is 8, but there are only 7 experts"),
        ({"ffn_ranks": 8}, "ffn_ranks is 8, but there are only 7 experts"),
        ({"quantize": True, "hidden_size": 100}, "quantize needs a multiple of 32"),
        ({"layers": 150_000}, "layers is 150000, but an FFN rank can hold 1000000"),
        ({"experts": 200, "top_k": 200, "batch_size": 2**24}, r"must be below 2\*\*31"),
    ],
)
def test_a_bad_config_is_refused(fields, message):
    with pytest.raises((ValueError, TypeError), match=f"Config: .*{message}"):
        changed(**fields)


def test_check_npu_names_each_limit_that_is_broken(monkeypatch):
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)
    deepseek = afd.Config(
        hidden_size=7168, experts=256, top_k=8, batch_size=30, layers=58, shared_expert=True,
        attention_ranks=48, ffn_ranks=16,
    )  # fmt: skip
    assert deepseek.check_npu() == []
    assert SMALL.check_npu() == ["hidden_size is 96, but the NPU takes 1024 to 8192"]
    for fields, start in [
        ({"top_k": 17, "attention_ranks": 1}, "top_k is 17"),
        ({"experts": 1025}, "experts is 1025"),
        ({"batch_size": 513, "attention_ranks": 1}, "batch_size is 513"),
        ({"micro_batches": 18, "attention_ranks": 1}, "micro_batches times batch_size is 540"),
        ({"attention_ranks": 753, "batch_size": 1}, "ranks is 769"),
        ({"ffn_ranks": 1}, "layers times experts on one FFN rank is 14906"),
        ({"attention_ranks": 55}, "a window takes 212949504 bytes, but HCCL_BUFFSIZE is 200 MB"),
    ]:
        (broken,) = dataclasses.replace(deepseek, **fields).check_npu()
        assert broken.startswith(start)
    monkeypatch.setenv("HCCL_BUFFSIZE", "204")
    assert dataclasses.replace(deepseek, attention_ranks=55).check_npu() == []
