"""The routes that varlen_attn takes on the NPU, and what they ask of the simulated device."""

import random

import pytest
import torch
from harness import (
    GE,
    GE_DYNAMIC,
    NPU,
    NPU_INDUCTOR,
    assert_close,
    in_modes,
    make_qkv,
    may_take_portable,
    routes_taken,
)
from oracle import reference
from varlen_oracle import CAUSAL, attention, check, expected, packed, paged

import torch_npu_ext as ext
from torch_npu_ext import sim
from torch_npu_ext.ops.attention import trials
from torch_npu_ext.sim.vendor import paged_attention

pytestmark = pytest.mark.simulator
HALF = {"dtype": torch.float16}
MIXED, DECODING = [(1, 150), (40, 170), (3, 9)], [(1, 150), (2, 170), (1, 9)]


def pages(lengths, **sizes):
    return paged(lengths, unused=0, **HALF, **sizes)


def strided(b, h, i, j):
    return (i >= j) & (j % 3 != 1)


def soft_cap(score, b, h, i, j):
    return torch.tanh(score)


def attention_launches(counted):
    return sum(n for name, n in counted.launches.items() if "attention" in name.lower())


@may_take_portable
@pytest.mark.parametrize(
    ("make", "lengths", "options", "eager", "inductor", "torchair"),
    [
        (pages, MIXED, {}, "fused_paged", "fused_paged", "fused_paged"),
        (pages, MIXED, {"window_size": (9, 0)}, "fused_paged", "fused_paged", "fused_paged"),
        (
            pages,
            DECODING,
            {"window_size": CAUSAL},
            "fused_paged",
            "fused_paged_mask",
            "fused_paged",
        ),
        (pages, DECODING, {"mask_mod": strided}, *["fused_paged_mask"] * 2, "fused_padded"),
        (pages, MIXED, {"mask_mod": strided}, *["fused_padded"] * 3),
        (pages, DECODING, {"score_mod": soft_cap}, *["portable"] * 3),
        (packed, MIXED, {"window_size": CAUSAL}, *["fused_documents"] * 2, "fused_padded"),
        (packed, MIXED, {"mask_mod": strided}, *["fused_padded"] * 3),
    ],
)
def test_the_route_in_each_mode(npu, make, lengths, options, eager, inductor, torchair):
    batch = pages(lengths) if make is pages else packed(lengths, **HALF)
    for mode, route in ((NPU, eager), (NPU_INDUCTOR, inductor), (GE, torchair)):
        assert mode.explain(**batch.arguments, **options).exact_route == route
    with routes_taken() as taken:
        check(attention(NPU), batch, **options)
    assert taken.forward == [eager]


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        (MIXED, {"window_size": CAUSAL}),
        (MIXED, {"window_size": (9, 0)}),
        (DECODING, {"mask_mod": strided}),
    ],
)
def test_a_later_layer_is_one_launch_with_no_read_and_no_copy_of_the_cache(npu, lengths, options):
    arguments = pages(lengths, pages=2000).on(npu)
    key, value = arguments["key"], arguments["value"]
    rows, slots = key[0, :2].clone(), torch.tensor([3, 9], device=npu)
    for _ in range(2):
        with sim.counters() as counted:
            ext.write_kv_cache(rows, rows, key, value, slots)
            ext.varlen_attn(**arguments, **options)
    assert attention_launches(counted) == counted.launches["npu::npu_scatter_pa_kv_cache"] == 1
    assert counted.host_reads == 0
    assert counted.peak_bytes < key.nbytes / 50
    total = 4 * sum(queries * keys for queries, keys in lengths)
    assert counted.score_pairs == round(ext.explain(**arguments, **options).computed_share * total)


def test_packed_training_is_one_launch_each_way(npu):
    arguments = packed([100, 30, 7], **HALF).on(npu)
    for _ in range(2):
        with sim.counters() as counted:
            out = ext.varlen_attn(**arguments, window_size=CAUSAL)
            torch.autograd.grad(out, arguments["query"], out)
    assert (attention_launches(counted), counted.host_reads) == (2, 0)


def test_an_edit_of_the_lengths_is_seen(npu):
    batch = pages(DECODING)
    arguments = batch.on(npu)
    ext.varlen_attn(**arguments)
    arguments["seqused_k"].sub_(5)
    shorter = batch._replace(lengths=[(queries, keys - 5) for queries, keys in DECODING])
    assert_close(ext.varlen_attn(**arguments).cpu(), expected(shorter)[0])


def test_other_mods_cost_only_each_requests_own_pages(npu):
    lengths = [(1, 4000), *[(1, 40 + n) for n in range(20)]]
    arguments = pages(lengths, pages=3000).on(npu)
    with sim.counters() as counted:
        ext.varlen_attn(**arguments, score_mod=lambda s, b, h, i, j: s + (j - i) / 64)
    assert 0 < counted.score_pairs < 2 * 4 * sum(keys for _, keys in lengths)
    assert counted.peak_bytes < arguments["key"].nbytes


@in_modes(GE, GE_DYNAMIC)
def test_one_graph_serves_64_steps_and_writes_the_cache_in_place(mode, npu):
    def step(rows, slots, **arguments):
        ext.write_kv_cache(rows, rows, arguments["key"], arguments["value"], slots)
        return ext.varlen_attn(**{**arguments, "max_q": 6, "max_k": 96}, window_size=(40, 0))

    rng, compiled = random.Random(0), mode.compile_in_place(step)
    with sim.counters() as counted:
        for _ in range(64):
            lengths = [(rng.choice([0, 1, 1, 3]), rng.randint(0, 96)) for _ in range(4)]
            padding = 12 - sum(queries for queries, _ in lengths)
            batch = pages(lengths, padding=padding, pages=2000, columns=6)
            arguments = batch.changed(max_q=None, max_k=None).on(npu)
            rows, page = torch.randn(2, 2, 64).half(), int(batch.arguments["block_table"].max())
            slots = torch.tensor([-1, 16 * page], device=npu)
            with sim.counters() as of_step:
                out = compiled(rows.to(npu), slots, **arguments)
            batch.qkv[1][page, 0] = batch.qkv[2][page, 0] = rows[1]
            assert_close(out.cpu(), expected(batch, window_size=(40, 0))[0])
            assert torch.equal(arguments["value"].cpu(), batch.qkv[2])
    assert (counted.graphs_compiled, counted.graph_runs) == (1, 64)
    assert (attention_launches(of_step), of_step.host_reads) == (1, 0)
    assert not of_step.launches["ge::TensorMove"]
    assert of_step.peak_bytes < batch.qkv[1].nbytes


@pytest.mark.parametrize("options", [{"window_size": CAUSAL}, {"mask_mod": strided}])
def test_a_paged_route_steps_aside_if_the_device_gives_other_numbers(npu, monkeypatch, options):
    real = paged_attention.Pages.of_sequence
    monkeypatch.setattr(trials, "_failures", {})
    monkeypatch.setattr(
        paged_attention.Pages, "of_sequence", lambda pages, _, length: real(pages, 1, length)
    )
    with routes_taken() as taken, pytest.warns(UserWarning, match="not taking fused_paged"):
        check(attention(NPU), pages(DECODING), **options)
    assert taken.forward == ["fused_padded"]


@in_modes(NPU, GE)
def test_flex_attention_does_not_copy_shared_keys_for_each_request(mode, npu):
    query = make_qkv(1, batch=32, heads=4, depth=64, grad=False, **HALF)[0]
    _, key, value = make_qkv(1, 4096, depth=64, grad=False, **HALF)

    def own_pages(b, h, i, j):
        return (j // 16 % 33 == b) & (b != 5)

    attend = mode.compile_in_place(ext.flex_attention)
    there = [tensor.to(npu) for tensor in (query, key, value)]
    with routes_taken() as taken, sim.counters() as counted:
        out = attend(*there, mask_mod=own_pages, enable_gqa=True)
    assert_close(out.cpu(), reference(query, key, value, mask_mod=own_pages)[0])
    assert (taken.forward, attention_launches(counted)) == (["fused_decode"], 1)
    assert counted.peak_bytes < 2 * key.nbytes
