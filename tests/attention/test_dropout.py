"""dropout_p. Values that are the identity show which weights a seed drops, on any route."""

import functools
import itertools

import pytest
import torch
import varlen_oracle
from harness import (
    AOT,
    AOT_DYNAMIC,
    CPP,
    GE,
    GE_DYNAMIC,
    INDUCTOR,
    NPU,
    NPU_INDUCTOR,
    NPU_PORTABLE,
    PORTABLE,
    as_a_950,
    assert_close,
    assert_same_gradients,
    causal,
    every_route,
    in_modes,
    make_qkv,
    may_take_portable,
    moved,
    routes_taken,
)
from oracle import reference
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import torch_npu_ext as ext
from torch_npu_ext import sim

pytestmark = may_take_portable
P = 0.3
HALF = torch.float16
GE_FUSED = GE._replace(route="fused_band", dtype=HALF)


def identity_like(value, length):
    eye = torch.eye(length, dtype=value.dtype).expand(*value.shape[:2], -1, -1)
    return eye.clone().requires_grad_(value.requires_grad)


def check_dropout(attend, qkv, score_mod=None, mask_mod=None, learned=(), with_lse=True):
    """Each call is seeded alike, and compiled anew, since a GE graph keeps a generator's state."""

    def seeded(*inputs):
        torch.compiler.reset()
        torch.manual_seed(7)
        return attend(*inputs, score_mod, mask_mod=mask_mod, dropout_p=P, **options)

    (query, key, value), options = qkv, {"return_lse": True, "enable_gqa": True}
    identity = identity_like(value, key.shape[2])
    is_kept = seeded(query * 0, key, identity)[0] != 0
    is_visible = reference(query * 0, key, identity, None, mask_mod)[0] != 0
    share, spread = is_kept[is_visible].double().mean(), (P * (1 - P) / is_visible.sum()) ** 0.5
    assert abs(share - (1 - P)) < 4 * spread
    results = seeded(*qkv)
    right = reference(*qkv, score_mod, mask_mod, dropout=is_kept.double() / (1 - P))
    assert_close(results[0], right[0])
    assert_close(results[1], right[1], query.dtype)
    count = 1 + with_lse
    assert_same_gradients(results[:count], right[:count], [*qkv, *learned], query.dtype)
    return is_kept


def kept(attend, batch=2, heads=2, queries=40, keys=64, dtype=torch.float32, p=P):
    query, key, value = make_qkv(queries, keys, batch=batch, heads=heads, dtype=dtype, grad=False)
    return attend(query * 0, key, identity_like(value, keys), dropout_p=p) != 0


@every_route
@pytest.mark.parametrize("queries", [2, 150])
def test_values_and_gradients_are_those_of_the_dropped_weights(mode, queries):
    qkv = make_qkv(queries, 150, batch=2, heads=4, kv_heads=2)
    check_dropout(mode.attention(), qkv, mask_mod=lambda b, h, i, j: j <= i + 150 - queries)


@in_modes(CPP, PORTABLE, NPU)
def test_a_learned_bias_gets_its_gradient(mode):
    dtype = torch.float64 if mode.device == "cpu" else torch.float32
    table, qkv = torch.randn(2, 40, dtype=dtype, requires_grad=True), make_qkv(40, dtype=dtype)
    check_dropout(mode.attention(), qkv, lambda s, b, h, i, j: s + table[h, j], learned=[table])


@in_modes(PORTABLE, NPU_PORTABLE, AOT)
def test_a_mod_outside_the_closed_set_drops_too(mode):
    def python_mod(s, b, h, i, j):
        return s + torch.stack([i, j]).sort().values[1] / 300

    check_dropout(mode.attention(), make_qkv(140), python_mod, causal)


@in_modes(AOT, AOT_DYNAMIC, INDUCTOR, NPU_INDUCTOR, GE, GE_DYNAMIC, GE_FUSED)
@pytest.mark.long_with("dynamic")
def test_a_graph_drops_the_same_weights_in_backward(mode):
    qkv = make_qkv(48, batch=2, depth=48, dtype=mode.dtype)
    check_dropout(mode.attention(), qkv, mask_mod=causal)


@in_modes(CPP, NPU, NPU_PORTABLE, AOT, INDUCTOR, NPU_INDUCTOR, GE, GE_FUSED)
def test_each_call_draws_anew_even_within_one_graph(mode):
    options = {"dropout_p": P, "kernel_options": {"route": mode.route}}
    twice = mode.compile(lambda *qkv: [ext.flex_attention(*qkv, **options) for _ in range(2)])
    query, key, value = make_qkv(32, dtype=mode.dtype)
    inputs = (query * 0, key, identity_like(value, 32))
    for first, second in itertools.combinations([*twice(*inputs), *twice(*inputs)], 2):
        agreement = ((first != 0) == (second != 0)).double().mean()
        assert abs(agreement - (P * P + (1 - P) ** 2)) < 0.05


@in_modes(CPP, NPU, AOT, INDUCTOR)
@pytest.mark.parametrize(
    ("use_reentrant", "has_bias"), [(False, False), (True, False), (True, True)]
)
def test_a_checkpoint_repeats_the_bits(mode, use_reentrant, has_bias):
    def attend(table, *qkv):
        bias = table * 2  # In the first pass of a reentrant checkpoint, this needs no gradient.
        score_mod = (lambda s, b, h, i, j: s + bias[j]) if has_bias else None
        return ext.flex_attention(*qkv, score_mod, dropout_p=P).square()

    (query, key, value), table = make_qkv(32), torch.randn(32, requires_grad=True)
    identity = identity_like(value, 32)
    run = mode.compile(lambda *qkv: checkpoint(attend, *qkv, use_reentrant=use_reentrant))
    squares = run(table, query, key, identity)
    squares.sum().backward()
    weights = squares.detach().sqrt()
    assert (weights == 0).any()
    assert_close(identity.grad, weights.mT @ (2 * weights))


def test_the_bits_depend_on_neither_the_threads_nor_the_route():
    found = []
    for mode, threads in ((CPP, 1), (CPP, 2), (CPP, 5), (PORTABLE, 2)):
        torch.manual_seed(3)
        torch.set_num_threads(threads)
        found.append(kept(mode.attention(), queries=300, keys=400))
    assert all(torch.equal(found[0], other) for other in found[1:])


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_the_bits_are_independent_along_every_axis(p):
    bits = kept(CPP.attention(), batch=4, heads=4, queries=256, keys=256, p=p).double()
    noise = (bits - (1 - p)) / (p * (1 - p)) ** 0.5
    limit = 4.5 / noise.numel() ** 0.5
    assert noise.mean().abs() < limit
    steps = [(dim, step) for dim in (2, 3) for step in (1, 2, 3, 8, 16, 64)]
    for dim, step in [(0, 1), (1, 1), *steps]:
        assert (noise * noise.roll(step, dim)).mean().abs() < limit
    corners = noise * noise.roll(1, 2) * noise.roll(1, 3) * noise.roll((1, 1), (2, 3))
    assert corners.mean().abs() < limit
    # Too even a spread over the rows or the columns would be a fault as well.
    for dim in (2, 3):
        assert abs(noise.sum(dim).var() / 256 - 1) < 0.1


@in_modes(CPP, NPU)
def test_explain_and_a_probability_of_zero_draw_nothing(mode):
    qkv = moved(make_qkv(), mode.device)
    generator = torch if mode.device == "cpu" else torch.npu
    before = generator.get_rng_state()
    ext.explain(*qkv, dropout_p=P)
    ext.flex_attention(*qkv, dropout_p=0)
    assert torch.equal(generator.get_rng_state(), before)
    ext.flex_attention(*qkv, dropout_p=P)
    assert not torch.equal(generator.get_rng_state(), before)


@pytest.mark.compiles
def test_an_exported_program_draws_anew(tmp_path):
    class Attention(torch.nn.Module):
        def forward(self, *qkv):
            return ext.flex_attention(*qkv, dropout_p=P)

    qkv = tuple(make_qkv(grad=False))
    torch.export.save(torch.export.export(Attention(), qkv), tmp_path / "program.pt2")
    loaded = torch.export.load(tmp_path / "program.pt2").module()
    results = []
    for module in (Attention(), loaded):
        torch.manual_seed(1)
        results += [module(*qkv), module(*qkv)]
    assert torch.equal(torch.stack(results[:2]), torch.stack(results[2:]))
    assert not torch.equal(*results[2:])


def test_the_op_wants_a_seed():
    mods = '{"version": 1, "tensors": [], "ints": 0, "floats": 0, "score": null, "mask": null}'
    arguments = (*make_qkv(), mods, [], [], [], [], [], None, "auto", "", P)
    for seed in (None, torch.zeros(2), torch.zeros(1, dtype=torch.int64)):
        with pytest.raises(ValueError, match="dropout_seed must be two int64"):
            torch.ops.npu_ext.flex_attention(*arguments, seed)


def check_ragged(mode, batch, **options):
    def seeded(batch):
        torch.compiler.reset()
        torch.manual_seed(7)
        return varlen_oracle.attention(mode)(**batch.arguments, **options, dropout_p=P)

    (query, _, value), longest = batch.qkv, batch.arguments["max_k"]
    positions = torch.cat([torch.arange(keys) for _, keys in batch.lengths])
    identity = torch.eye(longest)[positions, None].repeat(1, value.shape[1], 1).to(value.dtype)
    is_kept = seeded(batch.changed(query=query * 0, value=identity.requires_grad_()))[0] != 0
    results = seeded(batch)
    right = varlen_oracle.expected(batch, **options, dropout=is_kept.double() / (1 - P))
    assert_close(results[0], right[0])
    assert_close(results[1], right[1], query.dtype)
    assert_same_gradients(results, right, batch.qkv, query.dtype)
    return is_kept


@in_modes(CPP, PORTABLE, NPU, NPU._replace(route="fused_padded"), NPU_PORTABLE, INDUCTOR, GE)
def test_packed_sequences_each_get_bits_of_their_own(mode):
    batch = varlen_oracle.packed([30, 30, (5, 60), 140], dtype=mode.dtype)
    is_kept = check_ragged(mode, batch, window_size=varlen_oracle.CAUSAL)
    corners = [is_kept[start + 20 : start + 30, :, :20] for start in (0, 30, 65)]
    for first, second in itertools.combinations(corners, 2):
        assert 0.5 < (first == second).double().mean() < 0.66


ids, slopes = torch.arange(200) // 70, torch.tensor([0.05, 0.025])
ON_THE_NPU = {
    "fused_band": (None, causal),
    "fused_documents": (None, lambda b, h, i, j: (ids[i] == ids[j]) & (i >= j) & (j > 3)),
    "fused_alibi": (lambda s, b, h, i, j: s - slopes[h] * (i - j), causal),
    "fused_gathered": (None, lambda b, h, i, j: (i // 128 == j // 128) & ((i + j) % 3 > 0)),
    "fused_strips": (lambda s, b, h, i, j: s + slopes[h] * (j % 3), causal),
}


@pytest.mark.npu
@pytest.mark.parametrize("route", ON_THE_NPU)
@pytest.mark.parametrize("with_lse", [False, True])
def test_each_fused_route_uses_the_vendors_dropout(route, with_lse):
    attend, qkv = NPU._replace(route=route).attention(), make_qkv(200, batch=2, dtype=HALF)
    check_dropout(attend, qkv, *ON_THE_NPU[route], with_lse=with_lse)


@pytest.mark.npu
def test_bits_beyond_the_budget_go_in_strips_that_share_none(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_EXT_BUDGET_MIB", "0.01")
    with routes_taken() as taken:
        is_kept = check_dropout(NPU.attention(), make_qkv(256, dtype=HALF))
    assert {*taken.forward, *taken.backward} == {"fused_strips"}
    assert (is_kept[:, :, :128] == is_kept[:, :, 128:]).double().mean() < 0.6


@pytest.mark.npu
def test_the_bits_are_those_of_the_vendors_op_called_by_hand(npu):
    qkv = moved(make_qkv(50, dtype=HALF), npu)
    results = []
    for attend in (
        lambda: ext.flex_attention(*qkv, dropout_p=P),
        lambda: torch.ops.npu.npu_fusion_attention(*qkv, 2, "BNSD", scale=0.25, keep_prob=1 - P)[0],
    ):
        torch.manual_seed(2**63 + 5)
        results.append(torch.stack([attend(), attend()]).cpu())
    assert torch.equal(*results)


@pytest.mark.npu
def test_routes_without_dropout_decline(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_EXT_TRITON", "1")
    qkv = make_qkv(1, 64, dtype=HALF, grad=False)
    explained = NPU.explain(*qkv, lambda s, b, h, i, j: s.tanh(), dropout_p=P)
    lacking = [declined.route for declined in explained.declined if declined.cause == "dropout"]
    assert (explained.route, lacking) == ("portable", ["fused_decode", "triton"])


@pytest.mark.npu
def test_an_aclgraph_draws_anew_at_each_replay(npu):
    query, key, value = moved(make_qkv(32, dtype=HALF, grad=False), npu)
    inputs = (query * 0, key, identity_like(value.cpu(), 32).to(npu))
    graph = torch.npu.NPUGraph()
    with pytest.warns(UserWarning, match="seed from the host"), torch.npu.graph(graph):
        out = ext.flex_attention(*inputs, dropout_p=P)
    replays = []
    for _ in range(2):
        graph.replay()
        replays.append(out.cpu())
        assert_close(replays[-1], (replays[-1] != 0) / 32 / (1 - P))
    assert 0.5 < ((replays[0] != 0) == (replays[1] != 0)).double().mean() < 0.66


@pytest.mark.npu
@pytest.mark.simulator
def test_the_950_which_draws_inside_its_kernel_drops_alike_both_ways():
    with as_a_950(), routes_taken() as taken:
        check_dropout(NPU.attention(), make_qkv(50, dtype=HALF), mask_mod=causal)
    assert taken.backward == ["fused_band"]


@in_modes(CPP, NPU)
def test_a_graph_traced_on_real_tensors_draws_anew(mode):
    qkv = moved(make_qkv(grad=False), mode.device)
    ext.flex_attention(*qkv, dropout_p=P)  # The route's trial is no part of the graph.
    graph = make_fx(lambda *inputs: ext.flex_attention(*inputs, dropout_p=P))(*qkv)
    assert not torch.equal(graph(*qkv), graph(*qkv))


@pytest.mark.npu
@pytest.mark.simulator
def test_the_bits_of_packed_sequences_keep_to_the_budget_too(monkeypatch):
    batch = varlen_oracle.packed([256], heads=32, dtype=HALF, grad=False)
    attend = functools.partial(varlen_oracle.attention(NPU), **batch.arguments, dropout_p=P)
    attend()
    # The mask fits in this, and a bit for each pair of each head does not.
    monkeypatch.setenv("TORCH_NPU_EXT_BUDGET_MIB", "0.2")
    with sim.counters() as counted:
        attend()
    assert counted.launches["npu::npu_fusion_attention"] == 2
