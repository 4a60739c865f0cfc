"""The exchange on NPU tensors.

The simulator has neither HCCL nor the vendor's two sends. Here a mock hands out the windows, and
the oracle stands in for the sends. So these tests show what we ask of the device, not what it does.
"""

import contextlib
import dataclasses
import itertools
import random
import re
import types

import afd_oracle as oracle
import pytest
import torch
import torch.distributed as dist
from afd_harness import GIVE_UP_S, assert_waiting, finished, started
from afd_layer import Layer
from afd_ranks import in_threads
from harness import GE, NPU, NPU_INDUCTOR, in_modes

from torch_npu_ext import afd, sim
from torch_npu_ext.sim.ge import table
from torch_npu_ext.sim.launch import Kernel
from torch_npu_ext.sim.memory import on_host

pytestmark = pytest.mark.simulator

HIDDEN = 1024  # the least that the device takes
CONFIG = afd.Config(hidden_size=HIDDEN, experts=5, top_k=2, batch_size=3, layers=2)
GE_NAMES = {"attention_to_ffn": "AttentionToFFN", "ffn_to_attention": "FFNToAttention"}


class Fabric:
    """Plays HCCL and the sends. All ranks share a process, so each has a name of its own."""

    def __init__(self):
        self.windows, self.registered, self.calls = {}, {}, []

    def backend(self, group, device):
        rank = group.rank()

        def register(size, peers):
            self.registered[rank] = size, peers
            self.windows[rank] = torch.full([size], 77, dtype=torch.uint8, device=device)

        return types.SimpleNamespace(
            get_hccl_comm_name=lambda asked: f"communicator_{asked}",
            _window_register_and_exchange=register,
            _get_window_mem=lambda: self.windows[rank],
        )

    def send(self, op, arguments):
        self.calls.append((op, {name: comparable(value) for name, value in arguments.items()}))
        memory = {rank: on_host(window).numpy() for rank, window in self.windows.items()}
        if op == "attention_to_ffn" and memory:
            oracle.send_tokens(memory, int(arguments["group"][-1]), **arguments)
        elif memory:
            oracle.send_results(memory, **arguments)

    @contextlib.contextmanager
    def opened(self, sizes):
        def open_own(rank, group):
            return afd.open_windows(sizes[rank], group, device="npu")

        with contextlib.ExitStack() as stack:
            yield [*map(stack.enter_context, in_threads(len(sizes), open_own))]


def comparable(value):
    return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value


@pytest.fixture
def fabric(monkeypatch):
    fabric = Fabric()
    monkeypatch.setattr(dist.ProcessGroup, "_device_types", [torch.device("npu")])
    monkeypatch.setattr(dist.ProcessGroup, "_get_backend", lambda *call: fabric.backend(*call))
    with torch.library._scoped_library("npu", "IMPL") as library:
        for name, ge_name in GE_NAMES.items():

            def send(op=name, /, **arguments):
                fabric.send(op, arguments)
                return ()

            vendors = getattr(torch.ops.npu, f"npu_{name}").default
            library.impl(vendors, Kernel(vendors, send), "PrivateUse1", allow_override=True)
            parameters = frozenset(argument.name for argument in vendors._schema.arguments)
            monkeypatch.setitem(table.ROWS, ge_name, table.Row(send, parameters, (), False))
        yield fabric


def int32(*shape, first=0):
    return torch.arange(first, first + torch.Size(shape).numel(), dtype=torch.int32).view(shape)


def tokens(hidden=HIDDEN, layers=1, **changes):
    """No two arguments are equal, and none has its default."""
    return {
        "x": torch.randn(1, 3, hidden).bfloat16(),
        "session_id": int32(1, first=1),
        "micro_batch_id": int32(1, first=2),
        "layer_id": int32(1),
        "expert_ids": int32(1, 3, 2),
        "expert_rank_table": int32(layers, 8, 5),
        "group": "a communicator",
        "world_size": 11,
        "ffn_token_info_table_shape": [4, 5, 11],
        "ffn_token_data_shape": [4, 5, 3, 3, hidden + 512],
        "attn_token_info_table_shape": [5, 3, 3],
        "moe_expert_num": 7,
        "scales": torch.rand(1, 8, hidden),
        "active_mask": torch.tensor([[True, True, False]]),
        "quant_mode": 2,
        "sync_flag": 1,
        "ffn_start_rank_id": 4,
        **changes,
    }


def results(micro_batches=1, **changes):
    indices = ("session_ids", "micro_batch_ids", "token_ids", "expert_offsets")
    return {
        "x": torch.randn(2, HIDDEN).half(),
        **{name: int32(2, first=number) for number, name in enumerate(indices)},
        "actual_token_num": torch.tensor([2]),
        "group": "a communicator",
        "world_size": 11,
        "token_info_table_shape": [micro_batches, 4, 5],
        "token_data_shape": [micro_batches, 4, 5, 2 * HIDDEN],
        "attn_rank_table": int32(3, first=7),
        **changes,
    }


@in_modes(NPU, GE, NPU_INDUCTOR)
@pytest.mark.parametrize("optional", ["given", "left out"])
def test_the_sends_hand_every_argument_to_the_vendors_ops(fabric, mode, optional):
    calls = [("attention_to_ffn", tokens()), ("ffn_to_attention", results())]
    expected = []
    for op, arguments in calls:
        defaults = {}
        if optional == "left out":
            schema = getattr(torch.ops.npu, f"npu_{op}").default._schema
            defaults = {a.name: a.default_value for a in schema.arguments if a.kwarg_only}
            for name in defaults:
                del arguments[name]
        expected.append((op, {name: comparable(v) for name, v in (arguments | defaults).items()}))

    def send_twice(first, second):
        for _ in range(2):  # equal calls, which a compiler might merge
            afd.attention_to_ffn(**first)
            afd.ffn_to_attention(**second)

    mode.compile(send_twice)(*(arguments for _, arguments in calls))
    assert fabric.calls == expected * 2


@in_modes(NPU, GE)
def test_the_simulator_itself_refuses_the_sends(mode):
    with pytest.raises(NotImplementedError, match=r"npu_attention_to_ffn|AttentionToFFN"):
        mode.compile(afd.attention_to_ffn)(**tokens())


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (afd.attention_to_ffn, tokens(hidden=512), "hidden_size is 512, but the NPU takes 1024 to"),
        (afd.attention_to_ffn, tokens(layers=2), "layer count of expert_rank_table is 2, but"),
        (afd.attention_to_ffn, tokens(group="g" * 128), "group's name is 128, but the NPU takes"),
        (
            afd.attention_to_ffn,
            tokens(ffn_token_data_shape=[4, 5, 3, 3, HIDDEN + 64]),
            "the NPU writes 1152 bytes for each int8 row",
        ),
        (afd.attention_to_ffn, tokens(timeout_s=1.0), "the NPU's kernel cannot time out"),
        (afd.ffn_to_attention, results(micro_batches=2), "micro_batches is 2, but the NPU takes"),
        (afd.ffn_to_attention, results(world_size=769), "ranks is 769, but the NPU takes 2 to 768"),
        (afd.ffn_to_attention, results(timeout_s=1.0), "the NPU's kernel cannot time out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_devices_limits_are_refused_by_name(fabric, op, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        NPU.compile(op)(**arguments)
    assert not fabric.calls


@in_modes(NPU, GE)
@pytest.mark.parametrize("need_schedule", [0, 1])
def test_a_layer_compiles_whole_and_an_edge_leads_from_each_step_to_the_next(
    fabric, mode, need_schedule, tmp_path
):
    with fabric.opened([1 << 15] * 2) as everyones, sim.dump_graphs(tmp_path) as graphs:
        layer = Layer(everyones, need_schedule, HIDDEN, micro_batches=1)
        finished(layer.check, mode.compile_in_place(layer))
    if mode.backend:
        (graph,) = graphs
        lines = re.findall(
            r"^(\S+) = (\w*(?:Worker|FFN)\w*)\(.*?(?: after (.*))?$", graph.read_text(), re.M
        )
        steps = ["AttentionToFFN", "FfnWorkerBatching", "FFNToAttention", "AttentionWorkerCombine"]
        if not need_schedule:
            steps[1:1], steps[4:4] = ["FfnWorkerScheduler"], ["AttentionWorkerScheduler"]
        assert [op_type for _, op_type, _ in lines] == steps
        for (previous, *_), (*_, after) in itertools.pairwise(lines):
            assert previous in after.split(", ")


def test_windows_are_hccls_and_a_send_waits_for_every_holder(fabric):
    with fabric.opened([5000, 1 << 15, 100]) as everyones:
        assert [windows.name for windows in everyones] == [f"communicator_{r}" for r in range(3)]
        assert fabric.registered == {
            0: (1 << 15, [1, 2]),
            1: (1 << 15, [0, 2]),
            2: (1 << 15, [0, 1]),
        }
        windows = [windows.window for windows in everyones]
        assert [w.data_ptr() for w in windows] == [fabric.windows[r].data_ptr() for r in range(3)]

        nothing = results(group="communicator_0", actual_token_num=torch.tensor([0]))
        sending, holders = started(NPU.compile(afd.ffn_to_attention), **nothing), []
        for window in windows[1:]:
            assert_waiting(sending)
            sizes = (1, 1, 1, 4, 5, 9, 512, 512)
            holders.append(afd.create_schedule_context_holder(*sizes, attention_window=window))
        sending.result(GIVE_UP_S)
        assert len(fabric.calls) == 1


def test_a_process_group_without_hccl_is_refused():
    with pytest.raises(RuntimeError, match="the process group has no HCCL backend"):
        in_threads(2, lambda rank, group: afd.open_windows(512, group, device="npu"))


def create_worker(config, rank, group, **options):
    if rank < config.attention_ranks:
        return afd.AttentionWorker(config, group, device="npu", **options)
    return afd.FfnWorker(config, oracle.scaling_experts, group, device="npu")


@pytest.mark.parametrize(
    "fields",
    [{}, {"attention_ranks": 2, "ffn_ranks": 2, "shared_expert": True, "quantize": True}],
    ids=["plain", "shared-int8"],
)
def test_the_workers_run_on_the_vendors_ops(fabric, fields):
    config, draw = dataclasses.replace(CONFIG, **fields), random.Random(0)
    ranks = config.attention_ranks + config.ffn_ranks
    workers = in_threads(ranks, lambda *place: create_worker(config, *place))
    attention = workers[: config.attention_ranks]
    with contextlib.ExitStack() as stack:
        for worker in reversed(workers):
            stack.enter_context(worker)
        serving = [started(worker.serve) for worker in workers[config.attention_ranks :]]
        for step in range(6):
            batch = oracle.random_batch(config, 1 + step % 3, torch.Generator().manual_seed(step))
            result = finished(NPU.compile(draw.choice(attention)), *batch)
            oracle.assert_same_bits(result, oracle.moe_layer(config, *batch))
        for worker in attention:
            worker.close()
        assert [each.result(GIVE_UP_S) for each in serving] == [None] * config.ffn_ranks


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"micro_batches": 2}, {}, "does not fit the NPU: micro_batches is 2, but the NPU takes"),
        ({}, {"timeout_s": 1}, "timeout_s is 1, but it must be None"),
    ],
)
def test_workers_refuse_what_the_device_cannot_do(fabric, fields, options, message):
    config = dataclasses.replace(CONFIG, **fields)
    with pytest.raises(ValueError, match=message):
        in_threads(2, lambda *place: create_worker(config, *place, **options))
    assert not fabric.registered
