"""The exchange on NPU tensors, between processes on the simulated server."""

import dataclasses
import itertools
import re
from pathlib import Path

import afd_oracle as oracle
import pytest
import torch
from afd_harness import GIVE_UP_S, assert_waiting, started
from afd_layer import Layer
from afd_ranks import in_threads
from afd_sends import HIDDEN, check_sends, results, tokens
from harness import GE, NPU, NPU_INDUCTOR, in_modes, moved
from npu_server import meet, on_server

from torch_npu_ext import afd, sim

pytestmark = pytest.mark.simulator

CONFIG = afd.Config(hidden_size=HIDDEN, experts=5, top_k=2, batch_size=3, layers=2)


@pytest.mark.processes
@in_modes(NPU, GE, NPU_INDUCTOR)
def test_the_sends_hand_every_argument_to_the_vendors_ops(mode):
    on_server(4, check_sends, mode, afd.attention_to_ffn, afd.ffn_to_attention)


def send_twice(rank, mode):
    def twice(first, second):
        for _ in range(2):
            afd.attention_to_ffn(**first)
            afd.ffn_to_attention(**second)

    with afd.open_windows(1 << 18, device="npu") as windows:
        afd.create_schedule_context_holder(1, 1, 1, 4, 5, 9, 0, 0, attention_window=windows.window)
        if rank == 0:  # Neither call has a row, so that neither waits.
            masked = tokens(group=windows.name, active_mask=torch.zeros(1, 3, dtype=torch.bool))
            nothing = results(group=windows.name, actual_token_num=torch.tensor([0]))
            with sim.counters() as counted:
                mode.compile(twice)(masked, nothing)
            assert counted.collectives == {"attention_to_ffn": 2, "ffn_to_attention": 2}
        meet("sent")


@pytest.mark.processes
@in_modes(GE, NPU_INDUCTOR)
def test_no_compiler_merges_equal_sends(mode):
    on_server(4, send_twice, mode)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (afd.attention_to_ffn, tokens(hidden=512), "hidden_size is 512, but the NPU takes 1024 to"),
        (afd.attention_to_ffn, tokens(layers=2), "layer count of expert_rank_table is 2, but"),
        (afd.attention_to_ffn, tokens(group="g" * 128), "group's name is 128, but the NPU takes"),
        (
            afd.attention_to_ffn,
            tokens(ffn_token_data_shape=[2, 5, 3, 3, HIDDEN + 64], quant_mode=2),
            "the NPU writes 1152 bytes for each int8 row",
        ),
        (afd.attention_to_ffn, tokens(timeout_s=1.0), "the NPU's kernel cannot time out"),
        (afd.ffn_to_attention, results(micro_batches=2), "micro_batches is 2, but the NPU takes"),
        (afd.ffn_to_attention, results(world_size=769), "ranks is 769, but the NPU takes 2 to 768"),
        (afd.ffn_to_attention, results(timeout_s=1.0), "the NPU's kernel cannot time out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_devices_limits_are_refused_by_name(op, arguments, message):
    with sim.counters() as counted, pytest.raises(RuntimeError, match=message):
        NPU.compile(op)(**arguments)
    assert not any(name.startswith("npu::") for name in counted.launches)


def one_side_of_a_layer(rank, mode, need_schedule):
    with afd.open_windows(1 << 15, device="npu") as windows:
        sides = [windows if side == rank else None for side in range(2)]
        layer = Layer(sides, need_schedule, HIDDEN, micro_batches=1)
        with sim.dump_graphs(f"graphs {rank}") as graphs:
            layer.check(mode.compile_in_place(layer))
        meet("checked")
    return [Path(graph).read_text() for graph in graphs]


@pytest.mark.processes
@in_modes(NPU, GE)
@pytest.mark.parametrize("need_schedule", [0, 1])
def test_each_side_of_a_layer_compiles_whole_and_an_edge_leads_from_step_to_step(
    mode, need_schedule
):
    graphs = on_server(2, one_side_of_a_layer, mode, need_schedule)
    sides = [
        ["AttentionToFFN", "AttentionWorkerScheduler", "AttentionWorkerCombine"],
        ["FfnWorkerScheduler", "FfnWorkerBatching", "FFNToAttention"],
    ]
    for (graph,), steps in zip(graphs, sides, strict=True) if mode.backend else ():
        lines = re.findall(r"^(\S+) = (\w*(?:Worker|FFN)\w*)\(.*?(?: after (.*))?$", graph, re.M)
        wanted = [step for step in steps if not (need_schedule and step.endswith("Scheduler"))]
        assert [op_type for _, op_type, _ in lines] == wanted
        for (previous, *_), (*_, after) in itertools.pairwise(lines):
            assert previous in after.split(", ")


def open_and_send(rank):
    with afd.open_windows([5000, 1 << 15, 100][rank], device="npu") as windows:
        assert (windows.window.device, len(windows.window)) == (torch.device("npu", rank), 1 << 15)
        if rank == 0:
            call = results(group=windows.name, world_size=3, actual_token_num=torch.tensor([0]))
            sending = started(NPU.compile(afd.ffn_to_attention), **call)
        for other in (1, 2):
            if rank == 0:
                assert_waiting(sending)
            meet(f"before holder {other}")
            if rank == other:
                sizes = (1, 1, 1, 4, 5, 9, 512, 512)
                afd.create_schedule_context_holder(*sizes, attention_window=windows.window)
        if rank == 0:
            sending.result(GIVE_UP_S)
        meet("sent")


@pytest.mark.processes
def test_windows_are_hccls_and_a_send_waits_for_every_holder():
    on_server(3, open_and_send)


def create_worker(config, rank, group=None, **options):
    if rank < config.attention_ranks:
        return afd.AttentionWorker(config, group, device="npu", **options)
    return afd.FfnWorker(config, oracle.scaling_experts, group, device="npu")


def work(rank, config):
    with create_worker(config, rank) as worker:
        if rank >= config.attention_ranks:
            return worker.serve()
        under_way = []
        for step in range(6):
            random = torch.Generator().manual_seed(10 * rank + step)
            batch = oracle.random_batch(config, 1 + step % 3, random)
            under_way.append((batch, worker.submit(*moved(batch, "npu"))))
        for batch, pending in under_way:
            oracle.assert_same_bits(pending.result().cpu(), oracle.moe_layer(config, *batch))


@pytest.mark.quick
@pytest.mark.processes
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"attention_ranks": 2, "ffn_ranks": 2, "micro_batches": 3}
        | {"shared_expert": True, "quantize": True},
    ],
    ids=["plain", "overlapped-shared-int8"],
)
def test_the_workers_run_on_the_vendors_ops(fields):
    config = dataclasses.replace(CONFIG, **fields)
    on_server(config.attention_ranks + config.ffn_ranks, work, config)


def test_workers_and_check_npu_refuse_a_chip_and_a_cann_without_the_sends():
    reasons = [
        "the chip is an Ascend910B3, but only an Atlas A3 has the sends",
        "CANN is 8.5.0, but the sends came with 9.0",
    ]
    assert CONFIG.check_npu() == reasons
    with pytest.raises(ValueError, match=f"does not fit the NPU: {'; '.join(reasons)}"):
        in_threads(2, lambda *place: create_worker(CONFIG, *place))
