"""The vendor's TND layout and its slopes, against float64 attention on each sequence alone."""

import itertools

import pytest
import torch
from vendor_oracle import TRIANGLE, assert_near, moved, reference

from torch_npu_ext import sim

ops = torch.ops.npu
N, D = 4, 16
QUERIES, KEYS = (2, 5, 3), (4, 5, 7)
SLOPES = torch.tensor([0.5, -0.25, 0.1, 0.0])
# For each sparse mode: whether query i sees key j of a sequence with `extra` more keys.
VISIBLE = {
    0: lambda i, j, extra: (i >= 0) & (j >= 0),
    2: lambda i, j, extra: j <= i,
    3: lambda i, j, extra: j <= i + extra,
    4: lambda i, j, extra: (j >= i + extra - 2) & (j <= i + extra + 1),
}


def ends(lengths):
    return list(itertools.accumulate(lengths))


def tokens(queries=QUERIES, keys=KEYS):
    shapes = (sum(queries), N, D), (sum(keys), 2, D), (sum(keys), 2, D)
    return [torch.randn(shape) for shape in shapes]


def packed(npu, qkv, queries=QUERIES, keys=KEYS, op=ops.npu_fusion_attention, **settings):
    arguments = {"actual_seq_qlen": ends(queries), "actual_seq_kvlen": ends(keys)} | settings
    return op(*(x.to(npu) for x in qkv), N, "TND", **moved(npu, arguments))


def one_by_one(qkv, queries=QUERIES, keys=KEYS, mode=0, slopes=None):
    """The output `[T, N, D]`, and each sequence's lse `[N, length]`."""
    outs, lses = [], []
    for parts in zip(qkv[0].split(queries), qkv[1].split(keys), qkv[2].split(keys), strict=True):
        i, j = torch.arange(len(parts[0]))[:, None], torch.arange(len(parts[1]))
        bias = 0.0 if slopes is None else -slopes[:, None, None] * (i - j).abs()
        visible = VISIBLE[mode](i, j, len(j) - len(i))
        out, lse = reference(*(x.transpose(0, 1)[None] for x in parts), visible, bias)
        outs.append(out[0].transpose(0, 1))
        lses.append(lse[0, :, :, 0])
    return torch.cat(outs), lses


def assert_trains_alike(attend, expect, qkv):
    leaves = [x.requires_grad_() for x in qkv]
    out, expected = attend(leaves).cpu(), expect(leaves)
    assert_near(out, expected, torch.float32)
    dy = torch.randn_like(out)
    right = torch.autograd.grad(expected, leaves, dy.double())
    for ours, theirs in zip(torch.autograd.grad(out, leaves, dy), right, strict=True):
        assert_near(ours, theirs.double(), torch.float32)


@pytest.mark.parametrize("mode", VISIBLE)
def test_each_sequence_attends_to_itself_in_its_own_positions(npu, mode):
    mask = {"atten_mask": TRIANGLE, "pre_tockens": 2, "next_tockens": 1} if mode else {}
    with sim.counters() as counted:
        assert_trains_alike(
            lambda qkv: packed(npu, qkv, sparse_mode=mode, **mask)[0],
            lambda qkv: one_by_one(qkv, mode=mode)[0],
            tokens(),
        )
    visible = sum(
        int(VISIBLE[mode](torch.arange(q)[:, None], torch.arange(k), k - q).sum())
        for q, k in zip(QUERIES, KEYS, strict=True)
    )
    assert counted.score_pairs == 2 * N * visible


@pytest.mark.parametrize(
    ("op", "layout", "is_by_token"),
    [
        ("npu_fusion_attention", "", False),
        ("npu_fusion_attention", "TND", True),
        ("npu_fusion_attention_v2", "TND", False),
    ],
)
def test_the_order_of_the_statistics(npu, op, layout, is_by_token):
    qkv = tokens()
    _, row_max, row_sum, *_ = packed(npu, qkv, op=getattr(ops, op), softmax_layout=layout)
    assert row_max.shape == (sum(QUERIES), N, 8)
    expected = [(lse.T if is_by_token else lse).flatten() for lse in one_by_one(qkv)[1]]
    assert_near((row_max + row_sum.log())[..., 0].flatten(), torch.cat(expected))


def test_slopes_count_the_distance_inside_each_sequence(npu):
    options = {"op": ops.npu_fusion_attention_v2, "pse": SLOPES, "pse_type": 2}
    assert_trains_alike(
        lambda qkv: packed(npu, qkv, KEYS, KEYS, **options)[0],
        lambda qkv: one_by_one(qkv, KEYS, KEYS, slopes=SLOPES)[0],
        tokens(KEYS, KEYS),
    )


@pytest.mark.parametrize(("pse_type", "power"), [(2, 1), (3, 0.5)])
def test_slopes_for_each_batch_entry_are_added_after_the_scale(npu, pse_type, power):
    slopes = torch.stack([SLOPES, SLOPES.flip(0)])
    bias = -slopes[..., None, None] * (torch.arange(6)[:, None] - torch.arange(6)).abs() ** power
    options = {"pse": slopes.to(npu), "pse_type": pse_type, "scale": 0.25}
    assert_trains_alike(
        lambda qkv: ops.npu_fusion_attention_v2(*(x.to(npu) for x in qkv), N, "BNSD", **options)[0],
        lambda qkv: reference(*qkv, bias=bias, scale=0.25)[0],
        [torch.randn(2, N, 6, D) for _ in range(3)],
    )


def test_nothing_writes_the_rows_after_the_last_end(npu):
    out = packed(npu, tokens(), QUERIES[:2], KEYS[:2])[0].cpu()
    assert out[:7].isfinite().all()
    assert out[7:].isnan().all()


WITH_SLOPES = {"op": ops.npu_fusion_attention_v2, "pse": SLOPES, "pse_type": 2}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"actual_seq_qlen": [2, 1, 10]}, "must not fall"),
        ({"actual_seq_kvlen": [4, 9, 17]}, "pass the 16 tokens"),
        ({"actual_seq_kvlen": [4, 16]}, "length of actual_seq_kvlen"),
        ({"actual_seq_qlen": [10] * 1025, "actual_seq_kvlen": [16] * 1025}, "1024"),
        ({"sparse_mode": 5}, "lacks that mode"),
        ({"sparse_mode": 3, "atten_mask": TRIANGLE, "keys": (1, 8, 7)}, "must reach one"),
        ({"sparse_mode": 4, "atten_mask": TRIANGLE, "pre_tockens": -1}, "negative"),
        (WITH_SLOPES, "with slopes it must be that of query"),
        (WITH_SLOPES | {"queries": (0, 10), "keys": (0, 10)}, "a sequence is empty"),
        (WITH_SLOPES | {"pse": SLOPES.half(), "keys": QUERIES}, "float32"),
        (WITH_SLOPES | {"pse": None}, "without a pse"),
    ],
)
def test_the_documented_limits_are_refused(npu, settings, cause):
    with pytest.raises(RuntimeError, match=cause):
        packed(npu, tokens(), **settings)


def test_the_capturable_op_takes_its_lengths_only_from_the_host(npu):
    qkv = tokens()

    def attend(device):
        lengths = {"actual_seq_qlen": ends(QUERIES), "actual_seq_kvlen": ends(KEYS)}
        lengths = {name: torch.tensor(each).to(device) for name, each in lengths.items()}
        return ops.npu_fusion_attention_v3(*(x.to(npu) for x in qkv), N, "TND", **lengths)[0]

    assert_near(attend("cpu"), one_by_one(qkv)[0])
    with pytest.raises(RuntimeError, match="actual_seq_qlen"):
        attend(npu)
