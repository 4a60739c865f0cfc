"""The simulated aclgraph: what it records, what it freezes and what it forbids."""

import pytest
import torch
import torch_npu
from harness import assert_close, make_qkv
from oracle import reference

from torch_npu_ext import sim

pytestmark = pytest.mark.simulator


def test_captured_work_runs_only_when_it_is_replayed(npu):
    x, graph, factor = torch.ones(3, device=npu), torch.npu.NPUGraph(), torch.tensor(2.0)
    with torch.npu.graph(graph), sim.counters() as counted:
        x += 1
        y = torch.add(x * factor, x[:1].clone(), out=torch.empty_like(x))
    assert not counted.launches
    assert x.tolist() == [1, 1, 1]
    factor += 5  # The capture has frozen it.
    with sim.counters() as counted:
        graph.replay()
        graph.replay()
    assert (x.tolist(), y.tolist()) == ([3] * 3, [9] * 3)
    assert (counted.graph_runs, counted.launches["aten::mul"]) == (2, 2)


def test_a_result_is_garbage_before_the_first_replay(npu):
    x = torch.ones(3, device=npu)
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        y = x * 2
    assert y.cpu().isnan().all()
    graph.replay()
    assert y.tolist() == [2, 2, 2]


def test_a_random_op_draws_at_each_replay(npu):
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        drawn = torch.rand(8, device=npu)
    graph.replay()
    first = drawn.tolist()
    graph.replay()
    assert drawn.tolist() != first


def test_a_replay_draws_from_the_generators_state_at_that_time(npu):
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        words = torch.randint(2**31, (2,), device=npu)
    drawn = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        graph.replay()
        drawn.append(words.tolist())
    assert drawn[0] == drawn[2] != drawn[1]


def test_a_copy_from_pinned_memory_is_repeated(npu):
    source, x = torch.ones(2).pin_memory(), torch.zeros(2, device=npu)
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        x.copy_(source, non_blocking=True)
    source += 4
    graph.replay()
    assert x.tolist() == [5, 5]


def on_default_stream(x):
    with torch.npu.stream(torch.npu.default_stream()):
        x + 1


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([0, 1])],
        lambda x: x.copy_(torch.ones(3)),
        lambda x: x.copy_(torch.ones(3), non_blocking=True),
        lambda x: torch.tensor([1.0, 2.0], device=x.device),
        lambda x: torch.npu.current_stream().synchronize(),
        lambda x: torch.npu.synchronize(),
        on_default_stream,
    ],
)
def test_what_the_device_forbids_in_a_capture_raises(npu, action):
    x = torch.ones(3, device=npu)
    with (
        torch.npu.graph(torch.npu.NPUGraph()),
        pytest.raises(RuntimeError, match="aclgraph capture"),
    ):
        action(x)
    assert (x + 1).tolist() == [2, 2, 2]


@pytest.mark.parametrize("replays_first", [False, True])
def test_an_update_gives_the_inference_op_new_lengths(npu, replays_first):
    qkv = make_qkv(1, 50, dtype=torch.float16, grad=False)
    there, graph = [tensor.to(npu) for tensor in qkv], torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        out, _ = torch_npu.npu_fused_infer_attention_score(
            *there, num_heads=2, scale=0.25, input_layout="BNSD", actual_seq_lengths_kv=[50]
        )
        doubled = out * 2
    for length in (7, 31):
        if replays_first:
            graph.replay()
            with pytest.raises(RuntimeError, match="waits for an event"):
                doubled.cpu()
        graph.update([{"actual_seq_lengths_kv": [length]}])
        if not replays_first:
            graph.replay()
        right = reference(qkv[0], *(tensor[:, :, :length] for tensor in qkv[1:]))[0]
        assert_close(doubled.cpu(), 2 * right)
