"""The forward kernel raises the base of a row's weights only when a score outgrows it."""

import pytest
import torch
from harness import CPP, assert_close, causal, check, make_qkv
from oracle import reference
from torch.nn.attention.flex_attention import AuxRequest


@pytest.mark.parametrize("rise", [0.0, 0.004, 0.02, 1.0, -1.0])
@pytest.mark.parametrize("queries", [1, 20])
def test_scores_that_drift_from_tile_to_tile(rise, queries):
    torch.set_num_threads(3)  # The keys are then split too.
    query, key, _ = qkv = make_qkv(queries, 1500)
    slopes = rise * (torch.arange(queries) % 3 != 1)  # Rows of one group outgrow it apart.

    def drifting(score, b, h, i, j):
        return score + slopes[i] * (j - 1400 * (slopes[i] > 0))

    check(CPP.attention(), qkv, drifting)
    _, aux = CPP.attention()(*qkv, drifting, return_aux=AuxRequest(max_scores=True))
    scores = query.double() @ key.double().mT / 4
    scores = drifting(scores, 0, 0, torch.arange(queries)[:, None], torch.arange(1500))
    assert_close(aux.max_scores, scores.amax(3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_later_tokens_do_not_change_a_rows_bits(dtype):
    qkv = make_qkv(400, dtype=dtype, grad=False)
    before = CPP.attention()(*qkv, mask_mod=causal)
    assert_close(before, reference(*qkv, None, causal)[0])
    for tensor in qkv:
        tensor[:, :, 393:] *= 20
    assert torch.equal(CPP.attention()(*qkv, mask_mod=causal)[:, :, :393], before[:, :, :393])
