"""Both workers in whole graphs on the CPU, with threads for ranks."""

import contextlib
import dataclasses
import gc
import threading

import afd_oracle as oracle
import pytest
import torch
from afd_graphs import batch_of, check, check_handing_over, check_overlap, graph_experts
from afd_harness import GIVE_UP_S, started
from afd_ranks import both_transports, eventually, in_threads, start_threads
from harness import AOT, AOT_DYNAMIC, INDUCTOR, INDUCTOR_DYNAMIC, in_modes

from torch_npu_ext import afd
from torch_npu_ext.afd import graph_ops
from torch_npu_ext.integrations.moe.attention_side import RemoteExperts

CONFIG = afd.Config(hidden_size=32, experts=5, top_k=2, batch_size=4, layers=12, micro_batches=2)


@contextlib.contextmanager
def served(config=CONFIG, experts=oracle.scaling_experts, compiler=None, **options):
    """The attention worker. Only the last FFN rank gets `experts` and `compiler`."""

    def create(rank, group):
        if rank == 0:
            return afd.AttentionWorker(config, group, **options)
        if rank < config.ffn_ranks:
            return afd.FfnWorker(config, oracle.scaling_experts, group)
        return afd.FfnWorker(config, experts, group, compiler=compiler)

    attention, *ffn = in_threads(1 + config.ffn_ranks, create)
    serving = [started(each.serve) for each in ffn]
    with attention:
        yield attention
    for each in serving:
        each.exception(GIVE_UP_S)


@pytest.mark.long_with("dynamic", "aot_eager")
@in_modes(AOT, INDUCTOR, AOT_DYNAMIC, INDUCTOR_DYNAMIC)
def test_micro_batches_overlap_in_one_graph_and_pass_between_graphs(mode):
    with served() as worker:
        check_overlap(CONFIG, worker, mode, [(3, 2, 4), (4, 3, 2) if mode.dynamic else (3, 2, 4)])
        check_handing_over(CONFIG, worker, mode)


@pytest.mark.quick
@pytest.mark.compiles
def test_one_graph_serves_every_layer_size_and_worker():
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    layer = torch.compile(
        lambda worker, *batch: worker(*batch), backend=counting, fullgraph=True, dynamic=True
    )
    for _ in range(2):
        with served() as worker:
            for number in range(2, CONFIG.layers):
                batch = (*batch_of(CONFIG, 3 + number % 2, number)[:3], number)
                check(CONFIG, batch, layer(worker, *batch))
            assert len(graphs) == 1
    with served() as worker:
        assert layer(worker, *batch_of(CONFIG, 0)).shape == (0, CONFIG.hidden_size)


@pytest.mark.long_with("inductor")
@in_modes(AOT, INDUCTOR)
def test_a_graph_raises_what_an_eager_call_would(mode):
    x, ids, weights, _ = batch_of(CONFIG, 3)

    def experts(x, counts, layer):
        if layer == 1:
            raise ValueError("no such weights")
        return oracle.scaling_experts(x, counts, layer)

    with served(experts=experts) as worker:
        layer = mode.compile(worker)
        with pytest.raises(ValueError, match="an expert id is 5, but it must be from 0 to 4"):
            layer(x, ids * 0 + 5, weights)
        mode.compile_in_place(lambda: worker.submit(x, ids, weights))()  # never redeemed
        check(CONFIG, (-x, ids, weights, 0), layer(-x, ids, weights))
        gc.collect()
        assert not graph_ops._pending
        with pytest.raises(RuntimeError, match="rank 1 failed with ValueError: no such weights"):
            layer(x, ids, weights, 1)


@pytest.mark.compiles
def test_a_compiled_wait_that_times_out_loses_neither_its_handler_nor_a_result():
    go_on, batch = threading.Event(), batch_of(CONFIG, 3)[:3]
    compiled = torch.compile(backend="aot_eager")

    def experts(x, counts, layer):
        assert layer == 0 or go_on.wait(GIVE_UP_S)
        return oracle.scaling_experts(x, counts, layer)

    @compiled
    def has_arrived(pending):
        try:
            pending.result()
        except TimeoutError:
            return False
        return True

    with served(experts=experts, timeout_s=0.05) as worker:
        submit = compiled(lambda layer: worker.submit(*batch, layer))
        first, second = submit(0), submit(1)
        both = compiled(lambda: (first.result(), second.result()))
        with pytest.raises(TimeoutError):
            both()
        assert not has_arrived(second)
        go_on.set()
        eventually(lambda: has_arrived(second))
        for layer, result in enumerate(both()):
            check(CONFIG, (*batch, layer), result)
        with pytest.raises(RuntimeError, match="timeout_s is set, but a wait inside a graph"):
            AOT.compile(lambda: worker(*batch))()


@pytest.mark.compiles
def test_handlers_in_a_compiled_function_get_the_workers_exceptions():
    x, ids, weights, _ = batch_of(CONFIG, 3)

    @torch.compile(backend="aot_eager")
    def layer(worker, ids):
        try:
            pending = worker.submit(x, ids, weights)
        except ValueError:
            return "bad id"
        return pending

    @torch.compile(backend="aot_eager")
    def take(pending):
        try:
            return pending.result()
        except RuntimeError:
            return "failed rank"

    with served(experts=lambda *_: None) as worker:
        assert layer(worker, ids + CONFIG.experts) == "bad id"
        assert take(AOT.compile_in_place(lambda: worker.submit(x, ids, weights))()) == "failed rank"


@pytest.mark.compiles
def test_one_graph_serves_a_split_model_for_any_number_of_micro_batches():
    graphs, experts = [], RemoteExperts(1, CONFIG.batch_size)

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    layer = torch.compile(experts, backend=counting, fullgraph=True, dynamic=True)
    with served() as experts.worker:
        for tokens in (6, 9, 16, 41):
            batch = batch_of(CONFIG, tokens)[:3]
            check(CONFIG, (*batch, 1), layer(*batch))
    assert len(graphs) == 1


@pytest.mark.compiles
def test_what_a_graph_cannot_do_is_refused_by_name_or_breaks_it():
    batch = x, ids, weights, _ = batch_of(CONFIG, 3)
    with served() as worker:
        with pytest.raises(RuntimeError, match=r"no gradient comes back"):
            AOT.compile(worker)(x.clone().requires_grad_(), ids, weights)
        pending = worker.submit(*batch)
        with pytest.raises(RuntimeError, match=r"result\(\) is in a graph, but its submit\(\)"):
            AOT.compile(lambda: pending.result())()
        check(CONFIG, batch, -torch.compile(lambda: -pending.result(), backend="aot_eager")())


@pytest.mark.long_with("inductor")
@pytest.mark.parametrize(
    "fields",
    [{}, {"ffn_ranks": 2, "shared_expert": True, "quantize": True, "micro_batches": 3}],
    ids=["plain", "int8"],
)
@in_modes(AOT, INDUCTOR)
def test_an_ffn_ranks_step_is_one_graph(mode, fields):
    config = dataclasses.replace(CONFIG, **fields)
    # Inductor would otherwise skip the rounding between the step's arithmetic and the experts'.
    options = {"emulate_precision_casts": True} if mode is INDUCTOR else None
    compiler = torch.compile(backend=mode.backend, fullgraph=True, options=options)
    with served(config, graph_experts(config, config.ffn_ranks), compiler) as worker:
        batches = [batch_of(config, 1 + seed % 4, seed) for seed in range(20)]
        for batch, pending in [(batch, worker.submit(*batch)) for batch in batches]:
            check(config, batch, pending.result())


@pytest.mark.compiles
def test_a_wrong_result_in_a_compiled_step_fails_both_sides():
    with (
        served(experts=lambda x, counts: x[1:], compiler=torch.compile(backend="eager")) as worker,
        pytest.raises(RuntimeError, match=r"rank 1 failed .* returned torch.bfloat16 \[23, 32\]"),
    ):
        worker(*batch_of(CONFIG, 3))


def test_a_compiler_that_is_not_callable_fails_both_sides():
    def create(rank, group):
        if rank == 0:
            return afd.AttentionWorker(CONFIG, group)
        return afd.FfnWorker(CONFIG, print, group, compiler="inductor")

    for future in start_threads(2, create):
        with pytest.raises((TypeError, RuntimeError), match="compiler is 'inductor', but it must"):
            future.result(GIVE_UP_S)


@both_transports
def test_a_step_serves_the_others_after_a_rank_has_closed_without_collecting(transport):
    config, batch = dataclasses.replace(CONFIG, attention_ranks=2), batch_of(CONFIG, 3)

    def create(rank, group):
        if rank < 2:
            return afd.AttentionWorker(config, group, transport=transport)
        experts = graph_experts(config, rank)
        return afd.FfnWorker(config, experts, group, transport=transport, compiler=lambda f: f)

    leaving, staying, ffn = in_threads(3, create)
    leaving.submit(*batch)
    leaving._group.close()  # as close() does in a signal handler
    eventually(lambda: ffn._group.peers[0].has_closed)
    serving = started(ffn.serve)
    with staying:
        check(config, batch, staying(*batch))
    serving.result(GIVE_UP_S)


@pytest.mark.compiles
def test_ffn_workers_do_not_share_a_recompile_limit():
    # Dynamo's settings are by thread in some releases, and the step has a thread of its own.
    limited = torch._dynamo.config.patch(recompile_limit=1)
    compiler, batch = torch.compile(backend="eager", fullgraph=True), batch_of(CONFIG, 3)
    for _ in range(2):
        with served(CONFIG, graph_experts(CONFIG, 1), lambda f: limited(compiler(f))) as worker:
            check(CONFIG, batch, worker(*batch))
