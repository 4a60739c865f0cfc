"""The suites of `bench attention` for varlen_attn and dropout, at small sizes."""

import pytest
import torch

from torch_npu_ext.bench.attention import dropout, ragged
from torch_npu_ext.bench.attention.problem import Setup, WrongResult
from torch_npu_ext.bench.attention.suites import Case

CASES = [
    (Case("pages16", Setup(3, 4, 90, 16, kv_heads=2, queries=1), "paged", rounds=1), "contiguous"),
    (Case("causal", Setup(3, 2, 40, 16), "packed", rounds=1), "one_by_one"),
]


@pytest.mark.parametrize(("case", "ours_again"), CASES)
def test_each_peer_is_checked_and_timed(case, ours_again):
    measured = case.measure()
    assert [each.implementation for each in measured] == ["npu_ext", ours_again, "sdpa"]
    assert all(each.error < 1e-5 and each.timing.median_ms > 0 for each in measured)


@pytest.mark.parametrize("case", [case for case, _ in CASES])
def test_a_wrong_result_is_not_timed(case, monkeypatch):
    real = ragged.varlen_attn
    monkeypatch.setattr(ragged, "varlen_attn", lambda *a, **k: real(*a, **k, scale=torch.pi))
    with pytest.raises(WrongResult, match="npu_ext is off"):
        case.measure()


def test_dropout_is_not_timed_if_backward_drops_other_weights(monkeypatch):
    case, real = Case("causal", Setup(1, 2, 40, 16), "dropout", rounds=1), dropout.flex_attention
    assert [each.implementation for each in case.measure()] == ["npu_ext", "sdpa", "no_dropout"]

    def forgetful(*args, **kwargs):
        first, second = real(*args, **kwargs), real(*args, **kwargs)
        return first.detach() + second - second.detach()

    monkeypatch.setattr(dropout, "flex_attention", forgetful)
    with pytest.raises(WrongResult, match=r"npu_ext is off .* with dropout"):
        case.measure()
