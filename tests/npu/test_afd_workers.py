"""The workers on the simulated server: in graphs, under the vendor's rules, and in a soak."""

import collections
import dataclasses
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import afd_oracle as oracle
import pytest
import torch
import torch.distributed as dist
from afd_graphs import batch_of, check, check_handing_over, check_overlap, graph_experts
from afd_sends import HIDDEN
from harness import GE, GE_DYNAMIC, NPU, NPU_INDUCTOR, ROOT, in_modes, moved
from npu_server import meet, on_server

from torch_npu_ext import afd, sim
from torch_npu_ext.ops.afd import exchange as ops
from torch_npu_ext.sim import hccl

pytestmark = [pytest.mark.simulator, pytest.mark.processes]

CONFIG = afd.Config(hidden_size=HIDDEN, experts=5, top_k=2, batch_size=4, layers=2, micro_batches=2)
WIDE = dataclasses.replace(CONFIG, attention_ranks=2, ffn_ranks=2, micro_batches=3)
OP_TIMEOUT_S = 0.2


def serve(config, experts=oracle.scaling_experts, group=None, device="npu", **options):
    afd.FfnWorker(config, experts, group, device=device, **options).serve()


def in_graphs(rank, mode, config):
    with sim.counters() as counted, sim.dump_graphs(f"graphs {rank}") as graphs:
        if rank >= config.attention_ranks:
            serve(config, graph_experts(config, rank, "npu"), compiler=mode.compile_in_place)
        else:
            with afd.AttentionWorker(config, device="npu") as worker:
                # The table of experts has 6 rows too, which must not fix the number of tokens.
                sizes = [(6, 7, 8), (8, 6, 7) if mode.dynamic else (6, 7, 8)]
                check_overlap(config, worker, mode, sizes)
    return dict(counted.launches), [Path(graph).read_text() for graph in graphs]


def check_order(graph):
    """GE keeps no order but that of the edges. Each step must follow from the one before."""
    before, steps = {}, []
    for name, op, rest in re.findall(r"^(\S+) = (\w+)(\(.*)$", graph, re.M):
        inputs = set(re.findall(r"[\w/.]+", rest)) & set(before)
        before[name] = inputs.union(*(before[each] for each in inputs))
        if op == "ScatterNdUpdate" or op.startswith("Attention"):
            assert not steps or steps[-1] in before[name], name
            steps.append(name)
    assert len(steps) == 16


@pytest.mark.long_with("dynamic", "inductor")
@in_modes(GE, GE_DYNAMIC, NPU_INDUCTOR)
def test_each_side_is_one_graph_of_the_vendors_ops(mode):
    config = dataclasses.replace(
        CONFIG, batch_size=9, shared_expert=mode.dynamic, quantize=mode.dynamic
    )
    (attention, graphs), (ffn, ffn_graphs) = on_server(2, in_graphs, mode, config)
    if mode.backend == "torchair":
        assert (len(graphs), len(ffn_graphs)) == (1, 1)
        check_order(graphs[0])
        for op in ("AttentionToFFN", "AttentionWorkerScheduler", "AttentionWorkerCombine"):
            assert attention[f"ge::{op}"] == 8
        steps = {ffn[f"ge::{op}"] for op in ("FfnWorkerScheduler", "FfnWorkerBatching")}
        assert steps == {ffn["ge::FFNToAttention"]}
        assert not [name for name in attention | ffn if name.startswith("npu::")]


def hand_over(rank, mode):
    if rank:
        return serve(CONFIG)
    with afd.AttentionWorker(CONFIG, device="npu") as worker:
        check_handing_over(CONFIG, worker, mode)
        layer = mode.compile(lambda *batch: worker(*batch))
        for tokens in (1, 0):
            check(CONFIG, batch_of(CONFIG, tokens), layer(*batch_of(CONFIG, tokens)))
        if mode == GE:
            submit = torch.compile(lambda *batch: worker.submit(*batch), backend="aot_eager")
            ticket = submit(*moved(batch_of(CONFIG, 3), "npu"))
            with pytest.raises(RuntimeError, match="Use one backend for both"):
                mode.compile(lambda: ticket.result())()
            check(CONFIG, batch_of(CONFIG, 3), ticket.result())


@pytest.mark.long_with("dynamic", "inductor")
@in_modes(GE, GE_DYNAMIC, NPU_INDUCTOR)
def test_graphs_and_eager_calls_take_turns(mode):
    on_server(2, hand_over, mode)


def serve_as_the_manual_does(config):
    import torch_npu
    import torchair

    pairs = [(e, layer) for layer in range(config.layers) for e in range(config.experts)]
    identity = torch.eye(HIDDEN, dtype=config.dtype)
    weights = torch.stack([identity * oracle.expert_factor(*pair) for pair in pairs]).npu()
    manual = (ROOT / "docs" / "afd.md").read_text().partition("### In a graph")[2]
    names = {"torch": torch, "torch_npu": torch_npu, "torchair": torchair}
    names |= {"afd": afd, "config": config, "weights": weights}
    exec(manual.split("```python\n")[1].split("```")[0], names)


def run_layer_by_layer(rank):
    config = dataclasses.replace(CONFIG, layers=12, experts=2, micro_batches=3, batch_size=8)
    if rank:
        return serve_as_the_manual_does(config)
    with afd.AttentionWorker(config, device="npu") as worker, sim.counters() as counted:
        layer = torch.compile(lambda *batch: worker(*batch), backend="npu", fullgraph=True)
        compiled = []
        for number in 2 * list(range(config.layers)):
            batch = (*batch_of(config, 3 + number % 5, number)[:3], number)
            check(config, batch, layer(*moved(batch, "npu")))
            compiled.append(counted.graphs_compiled)
    assert compiled[-1] == compiled[6]


@pytest.mark.long
@pytest.mark.compiles
def test_a_few_graphs_serve_every_layer_size_and_micro_batch():
    on_server(2, run_layer_by_layer)


def fail_in_graphs(rank):
    config = dataclasses.replace(CONFIG, micro_batches=1)
    batch = x, ids, weights, _ = batch_of(config, 3)
    bad_id = "an expert id is 4294967297, but it must be from 0 to 4"
    if rank:
        serve(config)
        with pytest.raises(RuntimeError, match=f"rank 0 failed with ValueError: .*{bad_id}"):
            serve(config)
        worker = afd.FfnWorker(config, print, device="npu")
        while not worker._server._flags.cpu().any():
            time.sleep(0.001)
        os._exit(1)  # It holds the record, for which a second send would wait.

    with afd.AttentionWorker(config, device="npu", timeout_s=60) as worker:
        with pytest.raises(RuntimeError, match=r"timeout_s is set, but a wait inside a graph"):
            GE.compile(lambda *batch: worker(*batch))(*batch)
        breaking = torch.compile(lambda *batch: worker(*batch), backend="npu")
        check(config, batch, breaking(*moved(batch, "npu")))
    with (
        afd.AttentionWorker(config, device="npu") as worker,
        pytest.raises(ValueError, match=bad_id),
    ):
        GE.compile(lambda *batch: worker(*batch))(x, ids * 0 + 2**32 + 1, weights)
    with afd.AttentionWorker(config, device="npu") as worker:
        twice = GE.compile(lambda x, *others: worker(worker(x, *others), *others))
        for _ in range(2):
            with pytest.raises(RuntimeError, match="AttentionWorker: rank 1 has died"):
                twice(*batch)


@pytest.mark.compiles
def test_a_ge_graph_refuses_a_timeout_and_raises_for_a_bad_id_or_a_dead_rank():
    on_server(2, fail_in_graphs, dying=[1])


def share_between_threads(rank):
    if rank:
        return serve(CONFIG)

    def exchange(layer, seed=0):
        batch = (*batch_of(CONFIG, 3, seed)[:3], 0)
        check(CONFIG, batch, layer(*moved(batch, "npu")))

    with afd.AttentionWorker(CONFIG, device="npu") as worker, ThreadPoolExecutor(2) as threads:
        breaking = torch.compile(lambda *batch: worker(*batch), backend="npu")
        in_steps = torch.compile(lambda *batch: worker.submit(*batch).result(), backend="npu")
        for layer in (breaking, in_steps):  # torch may refuse a call while another thread compiles
            exchange(layer)
        list(threads.map(exchange, [breaking, in_steps] * 4, range(8)))
        # Two calls end at the micro-batch at which they began, so only the thread differs.
        whole = GE.compile_in_place(lambda *batch: (worker(*batch), worker(*batch))[1])
        exchange(whole)
        for layer in (whole, breaking, worker):
            with pytest.raises(RuntimeError, match="a second thread uses it, but in a GE graph"):
                threads.submit(exchange, layer).result()
        exchange(whole)


@pytest.mark.compiles
def test_threads_share_a_worker_under_torchair_but_a_whole_graph_refuses_the_second():
    on_server(2, share_between_threads)


def change_streams(rank):
    if rank:
        return serve(CONFIG)
    busy, batch = set(), batch_of(CONFIG, 3)
    synchronize = torch.npu.Stream.synchronize

    def launching(name):
        op = getattr(ops, name)

        def launch(*arguments, **options):
            busy.add(torch.npu.current_stream().stream_id)
            assert len(busy) == 1
            return op(*arguments, **options)

        return mock.patch.object(ops, name, launch)

    def finish(stream):
        synchronize(stream)
        busy.discard(stream.stream_id)

    with (
        afd.AttentionWorker(CONFIG, device="npu") as worker,
        launching("attention_to_ffn"),
        launching("attention_worker_combine"),
        mock.patch.object(torch.npu.Stream, "synchronize", finish),
        mock.patch.object(torch.Tensor, "record_stream") as record_stream,
    ):
        under_way = []
        for _ in range(3):  # The third collects the first.
            with torch.npu.stream(torch.npu.Stream()):
                under_way.append(worker.submit(*moved(batch, "npu")))
        for pending in under_way:
            with torch.npu.stream(torch.npu.Stream()):
                check(CONFIG, batch, pending.result())
    assert record_stream.call_count == 1


def test_a_step_is_over_before_one_on_another_stream_starts():
    """The simulator would not show the race, so this watches the launches."""
    on_server(2, change_streams)


def outlast_the_op_timeout(rank, mode):
    import torch_npu

    def slow(x, counts, layer):
        time.sleep(3 * OP_TIMEOUT_S)
        return oracle.scaling_experts(x, counts, layer)

    torch.zeros(1, device="npu")  # torch_npu sets its own timeout as it starts
    torch_npu.npu.set_op_timeout_ms(int(1000 * OP_TIMEOUT_S))
    config = dataclasses.replace(CONFIG, ffn_ranks=2)
    if rank == 1:
        return serve(config, slow)
    if rank == 2:
        return serve(config, graph_experts(config, rank, "npu"), compiler=mode.compile_in_place)
    with afd.AttentionWorker(config, device="npu") as worker:
        for batch in (batch_of(config, 4, seed) for seed in range(2)):
            time.sleep(3 * OP_TIMEOUT_S)
            check(config, batch, NPU.compile(worker)(*batch))
    # A bare scheduler shows that the timeout was in force.
    window = torch.zeros(4096, dtype=torch.int8, device="npu")
    holder = afd.create_schedule_context_holder(1, 1, 1, 1, 1, 1, 0, 0, attention_window=window)
    with pytest.raises(RuntimeError, match="the device ended this wait at its op timeout"):
        afd.attention_worker_scheduler_(holder.get_schedule_context_tensor())


@pytest.mark.long_with("torchair")
@in_modes(NPU, GE)
def test_both_sides_wait_for_longer_than_the_device_lets_an_op_run(mode):
    on_server(3, outlast_the_op_timeout, mode)


def time_out(rank):
    def held_back(x, counts, layer):
        meet("timed out")
        return oracle.scaling_experts(x, counts, layer)

    if rank:
        return serve(CONFIG, held_back)
    with afd.AttentionWorker(CONFIG, device="npu", timeout_s=0.01) as worker:
        pending = worker.submit(*moved(batch_of(CONFIG, 3), "npu"))
        with pytest.raises(TimeoutError, match=r"timeout_s=0\.01, micro-batch 0 lacks 9 of its"):
            pending.result()
        meet("timed out")
        worker._timeout_s = None
        check(CONFIG, batch_of(CONFIG, 3), pending.result())


def test_a_wait_times_out_and_can_be_repeated():
    on_server(2, time_out)


def share_the_server(rank):
    def exchange(group=None, device="npu"):
        def experts(x, counts, layer):
            assert x.device == card
            return oracle.scaling_experts(x, counts, layer)

        card = torch.device("npu", rank) if device == "npu" else torch.device(device)
        config = CONFIG if group else dataclasses.replace(CONFIG, ffn_ranks=2)
        if dist.get_rank(group):
            return serve(config, experts, group, device)
        with afd.AttentionWorker(config, group, device=device) as worker:
            result = worker(*moved(batch_of(config, 3), card))
            assert result.device == card
            check(config, batch_of(config, 3), result)

    def add_up():
        dist.all_reduce(total := torch.ones(1, device="npu"))
        assert total.item() == 3

    for device in ("npu", f"npu:{7 - rank}"):
        add_up()
        exchange(device=device)
        assert torch.npu.current_device() == rank
    pair = dist.new_group([1, 2], backend="gloo")
    if rank:
        exchange(pair)
    add_up()
    with pytest.raises((ValueError, RuntimeError), match="'npu:8', but this process sees 8 NPUs"):
        exchange(device="npu:8" if rank == 1 else "npu")
    with pytest.raises(RuntimeError, match="card"):
        exchange(device="npu:5")
    os.environ["HCCL_BUFFSIZE"] = "1"
    with afd.open_windows(3 << 20, device="npu") as first:
        assert hccl.Communicator("test", first.name).buffer_bytes == 3 << 20
    hccl.Communicator("test", first.name)  # A late send still finds it.
    with afd.open_windows(512, device="npu"), pytest.raises(RuntimeError, match="no HCCL comm"):
        hccl.Communicator("test", first.name)
    os.environ["HCCL_ZERO_COPY"] = str(int(rank == 2))
    assert len(CONFIG.check_npu()) == (rank == 2)
    with pytest.raises(RuntimeError, match="HCCL_ZERO_COPY is 1"):
        afd.open_windows(512, device="npu")


def test_set_ups_on_any_cards_and_groups_take_turns_with_the_users_collectives():
    on_server(3, share_the_server)


def soak(rank, config, exchanges):
    draw, rows = random.Random(rank), collections.Counter()

    def dawdle():
        if draw.random() < 0.1:
            time.sleep(draw.random() * 0.01)

    def experts(x, counts, layer):
        dawdle()
        rows.update({(layer, expert): count for expert, count in counts.items()})
        return oracle.scaling_experts(x, counts, layer)

    if rank >= config.attention_ranks:
        serve(config, experts)
        return rows
    with afd.AttentionWorker(config, device="npu") as worker:
        under_way = []
        for step in range(exchanges):
            batch = batch_of(config, draw.randint(0, config.batch_size), exchanges * rank + step)
            rows.update((batch[3], expert) for expert in batch[1].flatten().tolist())
            under_way.append((batch, worker.submit(*moved(batch, "npu"))))
            dawdle()
            while len(under_way) > (draw.randint(0, 5) if step + 1 < exchanges else 0):
                batch, pending = under_way.pop(draw.randrange(len(under_way)))
                check(config, batch, pending.result())
    return rows


@pytest.mark.parametrize("exchanges", [60, pytest.param(1000, marks=pytest.mark.long)])
def test_nothing_is_lost_repeated_or_misrouted(exchanges):
    first, second, *answered = on_server(4, soak, WIDE, exchanges)
    assert first + second == answered[0] + answered[1]
