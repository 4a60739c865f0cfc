"""A route that rests on an unconfirmed fact steps aside if the device disproves it."""

import itertools
import warnings

import pytest
import torch
from harness import NPU, causal, check, make_qkv, routes_taken

from torch_npu_ext import sim
from torch_npu_ext.ops.attention import trials
from torch_npu_ext.sim import randomness
from torch_npu_ext.sim.vendor.fusion_attention import FusionAttention
from torch_npu_ext.sim.vendor.packed_attention import PackedAttention

pytestmark = pytest.mark.simulator
DOCUMENTS = None, lambda b, h, i, j: (i // 20 == j // 20) & (i >= j)
ALIBI = lambda s, b, h, i, j: s + (j - i) / 8, causal


@pytest.fixture(autouse=True)
def _nothing_tried_yet(monkeypatch):
    monkeypatch.setattr(trials, "_failures", {})


def statistics_by_token(self, parts):
    return torch.cat([part.T for part in parts])[..., None].repeat(1, 1, 8)


def slopes_ignored(self, lengths):
    return [None] * len(lengths)


def refusal(*arguments, **options):
    raise RuntimeError("call aclnnFlashAttentionVarLenScore failed")


@pytest.mark.parametrize(
    ("mods", "fault", "words"),
    [
        (DOCUMENTS, (PackedAttention, "_as_statistic", statistics_by_token), "lse is wrong"),
        (DOCUMENTS, (PackedAttention, "_gradients", refusal), "VarLenScore failed"),
        (ALIBI, (FusionAttention, "_checked_slopes", slopes_ignored), "output is wrong"),
    ],
)
def test_a_wrong_op_gets_one_warning_and_the_next_route(mods, fault, words, monkeypatch):
    monkeypatch.setattr(*fault)
    with warnings.catch_warnings(record=True) as given, routes_taken() as taken:
        warnings.simplefilter("always")
        for _ in range(2):
            check(NPU.attention(), make_qkv(50), *mods)
    assert taken == (["fused_strips"] * 2, ["fused_strips"] * 2)
    (warning,) = given
    assert words in str(warning.message)


def test_a_forced_route_that_fails_its_trial_raises(monkeypatch):
    monkeypatch.setattr(FusionAttention, "_checked_slopes", slopes_ignored)
    with pytest.warns(UserWarning, match="trial"), pytest.raises(ValueError, match="trial"):
        check(NPU._replace(route="fused_alibi").attention(), make_qkv(50), *ALIBI)


def test_a_trial_runs_once_and_draws_no_random_number():
    qkv, counts, state = make_qkv(50, grad=False), [], torch.get_rng_state()
    for _ in range(2):
        with sim.counters() as counted:
            NPU.attention()(*qkv, ALIBI[0], mask_mod=ALIBI[1])
        counts.append(counted.launches["npu::npu_fusion_attention_v2"])
    assert counts == [2, 1]
    assert torch.get_rng_state().equal(state)


def test_no_trial_runs_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch.npu, "is_current_stream_capturing", lambda: True)
    with routes_taken() as taken:
        check(NPU.attention(), make_qkv(50), *ALIBI)
    assert taken.forward == ["fused_strips"]
    assert not trials._failures


def test_dropout_steps_aside_if_backward_draws_other_bits(monkeypatch):
    draws, real = itertools.count(), randomness.seed_from
    monkeypatch.setattr(randomness, "seed_from", lambda *words: real(*words, next(draws)))
    with warnings.catch_warnings(record=True) as given, routes_taken() as taken:
        warnings.simplefilter("always")
        NPU.attention()(*make_qkv(50), dropout_p=0.1).sum().backward()
    assert taken == (["portable"], ["portable"])
    assert all("value's gradient is wrong" in str(warning.message) for warning in given)
    assert given


def test_a_draw_by_another_thread_during_the_launch_raises(monkeypatch):
    qkv, real = make_qkv(50), randomness.take_state
    NPU.attention()(*qkv, dropout_p=0.1)
    monkeypatch.setattr(randomness, "take_state", lambda step: real(4) and real(step))
    with pytest.raises(RuntimeError, match="Let one thread at a time draw"):
        NPU.attention()(*qkv, dropout_p=0.1)
