"""Our ops under torch.npu.graph and npugraph_ex."""

import os
import random
import sys
from importlib.util import find_spec

import pytest
import torch
from harness import assert_close, causal, make_qkv, routes_taken
from harness import run as run_command
from oracle import reference
from varlen_oracle import CAUSAL, expected, packed, paged

import torch_npu_ext as ext
from torch_npu_ext import sim
from torch_npu_ext.npu import memo
from torch_npu_ext.npu.targets import eager
from torch_npu_ext.ops.attention import trials

HALF = {"dtype": torch.float16}
pytestmark = pytest.mark.simulator


def by_hand(function, warms_up=True):
    """Captures at the first call. Later calls copy their tensors into those of the first."""
    kept = []

    def run(*tensors):
        if not kept:
            if warms_up:
                function(*tensors)
            graph = torch.npu.NPUGraph()
            with torch.npu.graph(graph):
                kept.extend([graph, tensors, function(*tensors)])
        graph, inputs, results = kept
        for tensor, values in zip(inputs, tensors, strict=True):
            if tensor is not values:
                tensor.detach().copy_(values)
        graph.replay()
        return results

    return run


def by_npugraph_ex(function):
    return torch.compile(function, backend="npugraph_ex", fullgraph=True, dynamic=False)


# After npugraph_ex has been used, torchair cannot be imported, so it gets a process of its own.
both_ways = pytest.mark.parametrize(
    "capture",
    [pytest.param(by_npugraph_ex, marks=pytest.mark.compiles)]
    if "WITH_NPUGRAPH_EX" in os.environ
    else [by_hand],
)


@pytest.mark.processes
def test_under_npugraph_ex():
    if find_spec("torch_npu.dynamo.npugraph_ex") is None:
        pytest.skip("this release of torch_npu has no npugraph_ex")
    command = (sys.executable, "-m", "pytest", "-q", "--tb=short", __file__, "-k", "by_npugraph_ex")
    assert "7 passed" in run_command(*command, WITH_NPUGRAPH_EX="1").stdout


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(trials, "_failures", {})
    monkeypatch.setattr(eager, "_compressed_masks", {})
    monkeypatch.setattr(memo, "_kept", {})
    monkeypatch.setattr(memo, "_in_aclgraphs", {})


def dilated(b, h, i, j):
    return (i - j) % 3 == 0


@both_ways
@pytest.mark.parametrize("mask_mod", [causal, dilated])
@torch.no_grad()
def test_a_replay_of_flex_attention_rebuilds_no_constant_mask(npu, capture, mask_mod):
    attend = capture(lambda *qkv: ext.flex_attention(*qkv, mask_mod=mask_mod))
    for _ in range(3):
        qkv = make_qkv(200, grad=False, **HALF)
        there = [tensor.to(npu) for tensor in qkv]
        with sim.counters() as counted:
            out = attend(*there)
        assert_close(out.cpu(), reference(*qkv, mask_mod=mask_mod)[0])
    assert (counted.graphs_compiled, counted.graph_runs) == (0, 1)
    assert counted.launches["npu::npu_fusion_attention_v3"] == 1
    assert not any("arange" in name for name in counted.launches)


@both_ways
@torch.no_grad()
def test_flex_attention_follows_lengths_that_change_between_replays(npu, capture):
    def within(lengths):
        return lambda b, h, i, j: j < lengths[b]

    attend = capture(lambda n, *qkv: ext.flex_attention(*qkv, mask_mod=within(n)))
    for step, lengths in enumerate(torch.tensor([[5, 90], [6, 91], [100, 0]])):
        qkv = make_qkv(1, 100, batch=2, grad=False, **HALF)
        with sim.counters() as counted:
            out = attend(*(tensor.to(npu) for tensor in (lengths, *qkv)))
        assert_close(out.cpu(), reference(*qkv, mask_mod=within(lengths))[0])
        assert step == 0 or (counted.graphs_compiled, counted.graph_runs) == (0, 1)


def test_a_training_step_is_captured_whole(npu):
    def step(*qkv):
        out = ext.flex_attention(*qkv, mask_mod=causal)
        return torch.autograd.grad(out.float().sum(), qkv)

    run = by_hand(step)
    for _ in range(2):
        qkv = make_qkv(40, **HALF)
        right = torch.autograd.grad(reference(*qkv, mask_mod=causal)[0].sum(), qkv)
        ours = run(*(tensor.detach().to(npu).requires_grad_() for tensor in qkv))
        for gradient, wanted in zip(ours, right, strict=True):
            assert_close(gradient.cpu(), wanted)


@both_ways
@pytest.mark.parametrize("most", [1, 3, 20])
@torch.no_grad()
def test_one_capture_serves_steps_whose_lengths_and_pages_change(npu, capture, most):
    caches = [torch.zeros(30, 16, 2, 64, device=npu, **HALF) for _ in range(2)]

    def step(rows, slots, query, offsets, lengths, table):
        ext.write_kv_cache(rows, rows, *caches, slots)
        return ext.varlen_attn(
            *(query, *caches, offsets, None, most, 96),
            window_size=(40, 0),
            enable_gqa=True,
            seqused_k=lengths,
            block_table=table,
        )

    rng, run = random.Random(0), capture(step)
    for number in range(6):
        lengths = [(rng.randint(0, most), rng.randint(1, 96)) for _ in range(4)]
        padding = 4 * most - sum(queries for queries, _ in lengths)
        batch = paged(lengths, padding=padding, pages=30, columns=6, unused=0, **HALF)
        for cache, values in zip(caches, batch.qkv[1:], strict=True):
            cache.copy_(values)
        rows, page = torch.randn(1, 2, 64).half(), int(batch.arguments["block_table"][0, 0])
        given = map(batch.arguments.get, ("query", "cu_seq_q", "seqused_k", "block_table"))
        given = [tensor.to(npu) for tensor in (rows, torch.tensor([16 * page]), *given)]
        with sim.counters() as counted:
            out = run(*given)
        batch.qkv[1][page, 0] = batch.qkv[2][page, 0] = rows[0]
        assert_close(out.cpu(), expected(batch, window_size=(40, 0))[0])
        assert torch.equal(caches[0].cpu(), batch.qkv[1])
        assert number == 0 or (counted.graphs_compiled, counted.graph_runs) == (0, 1)
    assert counted.host_reads == 0
    assert counted.launches["npu::npu_fused_infer_attention_score"] == (most <= 8)


@both_ways
@torch.no_grad()
def test_packed_sequences_change_between_replays(npu, capture):
    names = ("query", "key", "value", "cu_seq_q", "cu_seq_k")
    run = capture(lambda *t: ext.varlen_attn(*t, 30, 30, window_size=CAUSAL, enable_gqa=True))
    for lengths in ([10, 30], [25, 15]):
        batch = packed(lengths, grad=False, **HALF)
        out = run(*map(batch.on(npu).get, names))
        assert_close(out.cpu(), expected(batch, window_size=CAUSAL)[0])


@pytest.mark.parametrize(
    ("warms_up", "route"), [(True, "fused_paged_mask"), (False, "fused_padded")]
)
def test_a_capture_takes_the_masked_route_only_after_its_trial(npu, warms_up, route):
    batch = paged([(1, 40), (1, 7)], unused=0, **HALF)
    arguments = batch.on(npu)
    with routes_taken() as taken:
        out = by_hand(lambda: ext.varlen_attn(**arguments), warms_up)()
    assert taken.forward[-1] == route
    assert_close(out.cpu(), expected(batch)[0])


def test_an_eager_call_sees_the_lengths_that_a_replay_has_changed(npu):
    batch = paged([(1, 40), (1, 7)], unused=0, **HALF)
    arguments = batch.on(npu)

    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        arguments["seqused_k"].sub_(3)
    for lengths in ([(1, 40), (1, 7)], [(1, 37), (1, 4)]):
        right = expected(batch._replace(lengths=lengths))[0]
        assert_close(ext.varlen_attn(**arguments).cpu(), right)
        graph.replay()
