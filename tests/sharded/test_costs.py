"""What a rank fetches, holds and computes under context parallel."""

import json
import math
import sys
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import AOT, GE, NPU, NPU_INDUCTOR, Mode, in_modes, make_qkv, moved, routes_taken, run
from oracle import over_all_pairs
from sharded_cases import MASKS, Case, spread
from sharded_ranks import mesh_of

import torch_npu_ext as ext
from torch_npu_ext import sim
from torch_npu_ext.parallel import link

pytestmark = pytest.mark.processes
HEADS, DEPTH, LENGTH, SHARD = 2, 16, 256, 64
ROW = HEADS * DEPTH


def problem(mask, mode, block=None, balanced=False):
    mask_mod = moved(MASKS[mask](Case("s", batch=1, length=LENGTH)), mode.device)
    options = {"mask_mod": mask_mod}
    if block:
        made = ext.create_block_mask(mask_mod, 1, HEADS, LENGTH, LENGTH, mode.device, block)
        options = {"block_mask": made}
    qkv = [spread(t, mesh_of(mode.device, 4), "s") for t in make_qkv(LENGTH, dtype=mode.dtype)]
    attend = mode.compile_in_place(
        lambda *qkv: ext.flex_attention(*qkv, **options, balanced=balanced)
    )
    return attend, qkv


def visible_pairs(mask, balanced=False):
    """Of this rank's queries, with the keys in the order in which they are stored."""
    visible = over_all_pairs(MASKS[mask](Case("s", batch=1, length=LENGTH)), (1, 1, LENGTH, LENGTH))
    order = ext.balanced_order(LENGTH, 4 if balanced else 1)
    return visible[0, 0][order.chunk(4)[dist.get_rank()]][:, order]


def keys_seen_elsewhere(mask, balanced=False):
    seen = visible_pairs(mask, balanced).any(0).view(4, SHARD)
    return int(seen.sum() - seen[dist.get_rank()].sum())


def rows_received(mask, block, balanced, mode):
    attend, qkv = problem(mask, mode, block, balanced)
    attend(*qkv)
    with torch.profiler.profile(record_shapes=True) as profile:
        attend(*qkv)
    calls = [e for e in profile.events() if e.name == "_c10d_functional::all_to_all_single"]
    received = sum(sum(call.concrete_inputs[1]) for call in calls)
    assert received == 2 * ROW * keys_seen_elsewhere(mask, balanced)
    return received // (2 * ROW)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("mask", "block", "balanced", "rows"),
    [
        ("causal", None, False, [0, 64, 128, 192]),
        ("causal", None, True, [192, 160, 128, 96]),
        ("window", None, False, [0, 8, 8, 8]),
        ("window", 128, False, [0, 8, 8, 8]),
        ("prefix", None, False, [0, 11, 11, 11]),
        ("documents", None, False, [0, 18, 13, 8]),
        ("documents", 128, False, [0, 18, 13, 8]),
        ("chunks", None, False, [0, 16, 32, 0]),
    ],
)
def test_a_rank_fetches_just_the_keys_that_its_queries_see(ranks, mask, block, balanced, rows):
    assert ranks(rows_received, mask, block, balanced, Mode()) == rows


@in_modes(AOT)
def test_a_graph_also_fetches_by_the_values_of_the_mask(ranks, mode):
    assert ranks(rows_received, "documents", None, False, mode) == [0, 18, 13, 8]


def held_at_most():
    """In rows of key or value: what is saved for backward, and the most that is fetched at once."""
    attend, qkv = problem(None, Mode())
    living, most, real = weakref.WeakSet(), [0], link.all_to_all

    def held(expected):
        """Gloo's own thread may be slow to let go of a finished message. What we hold stays."""
        for _ in range(500):
            if (rows := sum(storage.nbytes() for storage in living) // (4 * ROW)) <= expected:
                break
            time.sleep(0.01)
        return rows

    def noting(*arguments):
        living.add((received := real(*arguments)).untyped_storage())
        most[0] = max(most[0], held(expected=(2 if out is None else 3) * SHARD))
        return received

    saved, out = [], None
    with mock.patch.object(link, "all_to_all", noting):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            out = attend(*qkv)
        in_forward, left = most[0], held(expected=0)
        out.to_local().sum().backward()
    return sum(t.numel() for t in saved if t.dim() == 4) // ROW, in_forward, left, most[0]


@pytest.mark.quick
def test_a_rank_holds_one_other_shard_at_a_time_and_saves_none(ranks):
    for saved, in_forward, left, in_backward in ranks(held_at_most):
        assert saved == 4 * SHARD  # Its own query, key, value and output.
        assert (in_forward, left) == (2 * SHARD, 0)
        assert in_backward == 3 * SHARD  # Those two, and a gradient that comes back.


def counted_on_the_npu(mask, block, balanced, mode):
    attend, qkv = problem(mask, mode, block, balanced)
    with routes_taken() as taken:
        for _ in range(2):  # The first step compiles, and tries routes out.
            with sim.counters() as forward:
                out = attend(*qkv)
            with sim.counters() as backward:
                torch.autograd.grad(out, qkv, out.detach())
    assert {*taken.forward, *taken.backward} == {"fused_band"}
    assert forward.score_pairs == HEADS * int(visible_pairs(mask, balanced).sum())
    # Backward fetches the keys again, and returns their gradients.
    assert backward.collectives["all_to_all"] == 2 * forward.collectives["all_to_all"] > 0
    assert forward.host_reads == 0 or mode.backend is None
    return forward.score_pairs, forward.collective_bytes["all_to_all"] // (2 * 2 * ROW)


HALF = {"dtype": torch.float16}


@pytest.mark.simulator
@in_modes(*(mode._replace(**HALF) for mode in (NPU, GE, NPU_INDUCTOR)))
@pytest.mark.long_with("inductor")
def test_a_window_stays_a_band_on_the_npu(ranks, mode):
    assert [rows for _, rows in ranks(counted_on_the_npu, "window", 32, False, mode)] == [8] * 4


@pytest.mark.quick
@pytest.mark.simulator
@pytest.mark.npu
def test_balanced_ranks_compute_equal_shares_of_the_causal_pairs(ranks):
    even, uneven = (
        [pairs for pairs, _ in ranks(counted_on_the_npu, "causal", None, on, NPU._replace(**HALF))]
        for on in (True, False)
    )
    assert even == [HEADS * math.comb(LENGTH + 1, 2) // 4] * 4
    assert uneven[3] > 6 * uneven[0]


def routes_on_the_npu(mask, with_alibi):
    qkv = [spread(t, mesh_of("npu", 4), "s") for t in make_qkv(LENGTH, **HALF)]
    mask_mod = moved(MASKS[mask](Case("s", batch=1, length=LENGTH)), "npu")
    slopes = torch.tensor([0.5, 0.25], device="npu")
    score_mod = (lambda s, b, h, i, j: s + slopes[h] * (j - i)) if with_alibi else None
    with routes_taken() as taken:
        out = ext.flex_attention(*qkv, score_mod, mask_mod=mask_mod)
        torch.autograd.grad(out, qkv, out.detach())
    return {*taken.forward, *taken.backward}


@pytest.mark.npu
def test_documents_and_alibi_stay_fused_on_the_npu(ranks):
    assert set().union(*ranks(routes_on_the_npu, "documents", False)) == {
        *("fused_documents", "fused_band")
    }
    assert set().union(*ranks(routes_on_the_npu, "causal", True)) == {"fused_alibi", "fused_strips"}


def warned_under_ge(mode):
    attend, qkv = problem("documents", mode)
    with pytest.warns(UserWarning, match="cannot choose keys by the values"), torch.no_grad():
        attend(*qkv)


@pytest.mark.long
@in_modes(GE._replace(**HALF))
def test_torchair_says_when_it_fetches_more_than_is_seen(ranks, mode):
    ranks(warned_under_ge, mode)


@pytest.mark.long
def test_the_benchmark_reports_each_rank():
    options = "--variant window --ranks 2 --length 2048 --heads 4 --rounds 1 --format json"
    done = run(sys.executable, "-m", "torch_npu_ext", "bench", "parallel", *options.split())
    alone, first, second = json.loads(done.stdout)
    window = round(2 * 511 * 4 * 64 * 4 / 2**20, 2)
    assert [row["forward_received_mib"] for row in (alone, first, second)] == [0, 0, window]
    assert first["forward_sent_mib"] == first["backward_received_mib"] == window
    assert alone["speed_up"] == 1
    if sys.platform == "linux":
        assert 0 < first["step_peak_mib"] < alone["step_peak_mib"]
