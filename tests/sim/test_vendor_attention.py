"""The vendor's fused attention ops, against float64 attention written out in full."""

import re

import pytest
import torch
import torch.nn.functional as F
from vendor_oracle import TOLERANCES, TRIANGLE, assert_near, moved, reference

from torch_npu_ext import sim

ops = torch.ops.npu
FLOAT_MAX = torch.finfo(torch.float32).max
PREFIX_TRIANGLE = torch.cat([TRIANGLE, (torch.arange(2048) >= 1024).expand(1024, -1)])
B, N, SQ, SKV, D = 2, 4, 5, 9, 16
I, J = torch.arange(SQ)[:, None], torch.arange(SKV)  # noqa: E741
OFFSET = SKV - SQ
IN_PREFIX = (J <= I + OFFSET) | (torch.tensor([5, 8]).view(B, 1, 1, 1) > J)

# name: (what is visible, atten_mask, sparse_mode, pre and next tokens, prefix)
SPARSE_CASES = {
    "default band": ((I - J <= 1) & (J - I <= 2), "full", 0, (1, 2), None),
    "all mask": ((I + J) % 3 != 0, "full", 1, (0, 0), None),
    "top left": (J <= I, TRIANGLE, 2, (0, 3), None),
    "bottom right": (J <= I + OFFSET, TRIANGLE, 3, (0, 3), None),
    "band": ((J >= I + OFFSET - 2) & (J <= I + OFFSET + 1), TRIANGLE, 4, (2, 1), None),
    "top left window": ((J <= I) & (I - J <= 2), TRIANGLE, 4, (2 + OFFSET, -OFFSET), None),
    "prefix": (IN_PREFIX, "full", 5, (0, 0), [5, 8]),
    "compressed prefix": (IN_PREFIX, PREFIX_TRIANGLE, 6, (0, 0), [5, 8]),
}
INFER_CASES = [name for name in SPARSE_CASES if "prefix" not in name]


def make_qkv(q_len=SQ, kv_len=SKV, kv_heads=2, dv=D, dtype=torch.float16):
    shapes = ((B, N, q_len, D), (B, kv_heads, kv_len, D), (B, kv_heads, kv_len, dv))
    return [torch.randn(shape).to(dtype) for shape in shapes]


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def hide_nothing(*shape):
    return torch.zeros(shape, dtype=torch.bool)


def reference_gradients(qkv, dy, **settings):
    leaves = [x.double().requires_grad_() for x in qkv]
    return torch.autograd.grad(reference(*leaves, **settings)[0], leaves, dy.double())


def arrange(bnsd, layout):
    if layout == "BNSD":
        return bnsd
    bsnd = bnsd.transpose(1, 2)
    arranged = {"BSND": bsnd, "BSH": bsnd.flatten(2), "SBH": bsnd.flatten(2).transpose(0, 1)}
    return arranged[layout].contiguous()


def fusion(npu, q, k, v, op=ops.npu_fusion_attention, **settings):
    arguments = {"query": q, "key": k, "value": v, "head_num": N, "input_layout": "BNSD"}
    return op(**moved(npu, arguments | settings))


def infer(npu, q, k, v, op=ops.npu_fused_infer_attention_score, **settings):
    arguments = {"query": q, "key": k, "value": v, "input_layout": "BNSD"}
    arguments |= {"num_heads": N, "num_key_value_heads": 2, "softmax_lse_flag": True}
    return [result.cpu() for result in op(**moved(npu, arguments | settings))]


def assert_trains_like_reference(npu, qkv, expected, layout="BNSD", **settings):
    dtype = qkv[0].dtype
    leaves = [arrange(x, layout).to(npu).requires_grad_() for x in qkv]
    out, row_max, row_sum, *_ = fusion(npu, *leaves, input_layout=layout, **settings)
    expected_out, expected_lse = reference(*qkv, **expected)
    assert out.dtype == dtype
    assert_near(out, arrange(expected_out, layout), dtype)
    assert_near(row_max + row_sum.log(), expected_lse.expand(-1, -1, -1, 8), dtype)
    dy = torch.randn(expected_out.shape).to(dtype)
    gradients = torch.autograd.grad(out, leaves, arrange(dy, layout).to(npu))
    for actual, wanted in zip(gradients, reference_gradients(qkv, dy, **expected), strict=True):
        assert_near(actual, arrange(wanted, layout), dtype)


def sparse_settings(case, tokens="tockens"):
    visible, mask, mode, (before, after), prefix = SPARSE_CASES[case]
    settings = {"atten_mask": ~visible if isinstance(mask, str) else mask, "sparse_mode": mode}
    settings |= {f"pre_{tokens}": before, f"next_{tokens}": after}
    return visible, settings | ({"prefix": prefix} if prefix else {})


def mask_with_empty_row(q_len=SQ):
    mask = hide_nothing(1, 1, q_len, SKV)
    mask[:, :, 0] = True
    return mask


@pytest.mark.parametrize("op", [ops.npu_fusion_attention, ops.npu_fusion_attention_v3])
@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH", "SBH"])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_fusion_trains_with_grouped_heads_and_a_narrow_value(npu, op, layout, dtype):
    qkv = make_qkv(dv=8, dtype=dtype)
    assert_trains_like_reference(npu, qkv, {"scale": 0.3}, layout, op=op, scale=0.3)


@pytest.mark.parametrize("case", SPARSE_CASES)
def test_fusion_sparse_modes(npu, case):
    visible, settings = sparse_settings(case)
    qkv = make_qkv(dtype=torch.float32)
    assert_trains_like_reference(npu, qkv, {"visible": visible}, **settings)


@pytest.mark.parametrize("leading", [(), (1, 1), (B, 1), (B, N)])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.uint8])
def test_fusion_hides_where_the_mask_is_set(npu, leading, mask_dtype):
    visible = (torch.rand(*leading, SQ, SKV) > 0.5) | (J == 0)
    qkv, mask = make_qkv(dtype=torch.float32), (~visible).to(mask_dtype)
    assert_trains_like_reference(npu, qkv, {"visible": visible}, atten_mask=mask)


@pytest.mark.parametrize("shape", [(B, N, SQ, SKV), (1, N, SQ, SKV), (B, N, 1, SKV)])
def test_fusion_scales_its_bias(npu, shape):
    qkv, pse = make_qkv(dtype=torch.float32), torch.randn(shape)
    assert_trains_like_reference(npu, qkv, {"bias": pse * 0.3, "scale": 0.3}, pse=pse, scale=0.3)


def test_fusion_is_right_when_the_rows_take_several_chunks(npu):
    visible = torch.ones(600, 1000, dtype=torch.bool).tril(400)
    qkv = make_qkv(600, 1000, dtype=torch.float32)
    expected = {"visible": visible, "scale": 0.25}
    assert_trains_like_reference(npu, qkv, expected, atten_mask=TRIANGLE, sparse_mode=3, scale=0.25)


def test_fusion_ignores_the_mode_without_a_mask(npu):
    qkv = make_qkv()
    out = fusion(npu, *qkv, sparse_mode=4, pre_tockens=0, next_tockens=0)[0]
    assert_near(out, reference(*qkv)[0])


def test_fusion_sink_takes_weight_and_has_a_gradient(npu):
    inputs = [*make_qkv(dtype=torch.float32), torch.randn(N)]
    leaves = [x.to(npu).requires_grad_() for x in inputs]
    exact = [x.double().requires_grad_() for x in inputs]
    out = fusion(npu, *leaves[:3], sink=leaves[3], scale=0.3)[0]
    expected = reference(*exact[:3], sink=exact[3], scale=0.3)[0]
    assert_near(out, expected, torch.float32)
    out.square().sum().backward()
    expected.square().sum().backward()
    for leaf, wanted in zip(leaves, exact, strict=True):
        assert_near(leaf.grad, wanted.grad, torch.float32)


@pytest.mark.parametrize(
    ("q_len", "settings"),
    [
        (SQ, {"atten_mask": mask_with_empty_row(), "inner_precise": 2}),
        (SKV + 1, {"atten_mask": TRIANGLE, "sparse_mode": 3}),
    ],
    ids=["asked for", "revealed by the band"],
)
def test_fusion_corrects_an_empty_row(npu, q_len, settings):
    out, row_max, row_sum = (x.cpu() for x in fusion(npu, *make_qkv(q_len), **settings)[:3])
    assert (out[:, :, 0] == 0).all()
    assert (row_max[:, :, 0] == -FLOAT_MAX).all()
    assert (row_sum[:, :, 0] == FLOAT_MAX).all()


def test_fusion_trains_past_a_corrected_row_that_gets_no_gradient(npu):
    qkv = make_qkv(dtype=torch.float32)
    leaves = [x.to(npu).requires_grad_() for x in qkv]
    out = fusion(npu, *leaves, atten_mask=mask_with_empty_row(), inner_precise=2)[0]
    dy = torch.randn(out.shape) * (I > 0)
    gradients = torch.autograd.grad(out, leaves, dy.to(npu))
    for actual, wanted in zip(gradients, reference_gradients(qkv, dy), strict=True):
        assert_near(actual, wanted, torch.float32)


@pytest.mark.simulator
def test_a_gradient_into_an_empty_row_is_poison(npu):
    q, k, v = (x.to(npu).requires_grad_() for x in make_qkv())
    fusion(npu, q, k, v, atten_mask=mask_with_empty_row(), inner_precise=2)[0].sum().backward()
    assert torch.equal(q.grad.cpu().isnan(), (I == 0).expand(q.shape))
    assert k.grad.cpu().isnan().all()
    assert v.grad.cpu().isnan().all()


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"atten_mask": mask_with_empty_row()}, [0]),
        ({"pse": half(1, N, SQ, SKV).masked_fill((I == 3) & (J == 1), -torch.inf)}, [3]),
        ({"atten_mask": J > I, "pre_tockens": 2, "next_tockens": 0}, [3, 4]),
        ({"atten_mask": ~TRIANGLE, "sparse_mode": 2}, range(SQ)),
        ({"atten_mask": PREFIX_TRIANGLE.tril(), "sparse_mode": 6, "prefix": [5, 5]}, range(SQ)),
        ({"atten_mask": ~IN_PREFIX[[0, 0]], "sparse_mode": 5, "prefix": [7, 7]}, [0, 1]),
    ],
    ids=["empty", "infinite bias", "beyond tokens", "triangle", "prefix triangle", "prefix"],
)
def test_fusion_poisons_the_rows_that_the_device_leaves_open(npu, settings, rows):
    for result in fusion(npu, *make_qkv(), **settings)[:3]:
        expected = torch.isin(I, torch.tensor(rows)).expand(result.shape)
        assert torch.equal(result.cpu().isnan(), expected)


@pytest.mark.simulator
def test_the_bias_gradient_and_the_statistics_with_a_sink_are_poison(npu):
    pse = half(1, N, SQ, SKV).to(npu).requires_grad_()
    out, row_max, row_sum, *_ = fusion(npu, *make_qkv(), pse=pse, sink=torch.zeros(N))
    out.sum().backward()
    assert all(x.cpu().isnan().all() for x in (pse.grad, row_max, row_sum))


def test_the_backward_trusts_the_statistics_that_it_is_given(npu):
    qkv = make_qkv(dtype=torch.float32)
    out, row_max, row_sum, *_ = fusion(npu, *qkv)
    dy = torch.randn(out.shape)
    saved = {"attention_in": out, "softmax_max": row_max, "softmax_sum": row_sum * 2}
    gradients = fusion(npu, *qkv, op=ops.npu_fusion_attention_grad, dy=dy, **saved)
    for actual, wanted in zip(gradients[:3], reference_gradients(qkv, dy), strict=True):
        assert_near(actual, wanted / 2, torch.float32)


@pytest.mark.simulator
def test_the_backward_needs_all_eight_columns_of_a_statistic(npu):
    qkv = make_qkv()
    out, row_max, row_sum, *_ = fusion(npu, *qkv)
    row_max[..., 1:].zero_()
    saved = {"attention_in": out, "softmax_max": row_max, "softmax_sum": row_sum}
    dq = fusion(npu, *qkv, op=ops.npu_fusion_attention_grad, dy=out, **saved)[0]
    assert dq.cpu().isnan().all()


def test_v3_keeps_its_dropout_state_on_the_host(npu):
    results = fusion(npu, *make_qkv(), op=ops.npu_fusion_attention_v3)
    assert [x.device.type for x in results] == ["npu"] * 4 + ["cpu"] * 2


@pytest.mark.simulator
@pytest.mark.parametrize("case", SPARSE_CASES)
def test_each_launch_counts_the_pairs_inside_the_band(npu, case):
    visible, settings = sparse_settings(case)
    pairs = (visible | (case == "all mask")).expand(B, N, SQ, SKV).sum()
    q, k, v = make_qkv()
    with sim.counters() as counted:
        fusion(npu, q.requires_grad_(), k, v, **settings)[0].sum().backward()
    assert counted.score_pairs == 2 * pairs
    assert counted.launches["npu::npu_fusion_attention"] == 1
    assert counted.launches["npu::npu_fusion_attention_grad"] == 1
    if case in INFER_CASES:
        with sim.counters() as counted:
            infer(npu, q.detach(), k, v, **sparse_settings(case, "tokens")[1])
        assert counted.score_pairs == pairs


def prefixed(prefix, **changes):
    return {"atten_mask": PREFIX_TRIANGLE, "sparse_mode": 6, "prefix": prefix} | changes


def operands(q_shape, kv_shape):
    return {"query": half(*q_shape), "key": half(*kv_shape), "value": half(*kv_shape)}


FUSION_LIMITS = {
    "the dtype of query is torch.int32": {"query": half(B, N, SQ, D).int()},
    "the dtype of key is torch.float32": {"key": half(B, 2, SKV, D).float()},
    "the dtype of value is torch.bfloat16": {"value": half(B, 2, SKV, D).bfloat16()},
    "the dtype of pse is torch.float32": {"pse": torch.zeros(B, N, SQ, SKV)},
    "the dtype of atten_mask is torch.int8": {"atten_mask": half(SQ, SKV).to(torch.int8)},
    "the dtype of sink is torch.float16": {"sink": half(N)},
    "input_layout is BNSD_BSND": {"input_layout": "BNSD_BSND"},
    "the shape of query is [2, 4, 5, 16], but BSH has 3 dimensions": {"input_layout": "BSH"},
    "the shape of query is [2, 4, 5, 16], but N must be 2": {"head_num": 2},
    "the shape of query is [2, 5, 6], but H must split into 4 heads": {
        "input_layout": "BSH",
        "query": half(B, SQ, 6),
    },
    "head_num is 257, but it must be from 1 to 256": {"head_num": 257},
    "the head count of key is 3, but it must divide head_num, 4": {"key": half(B, 3, SKV, D)},
    "the batch size of key is 1, but it must be 2": {"key": half(1, 2, SKV, D)},
    "the batch size of value is 1, but it must be 2": {"value": half(1, 2, SKV, D)},
    "the length of query is 0": {"query": half(B, N, 0, D)},
    "the length of key is 1048577": operands((1, N, 1, 1), (1, 1, 2**20 + 1, 1)),
    "the length of value is 3, but it must be 9": {"value": half(B, 2, 3, D)},
    "the head size of query is 513, but it must be from 1 to 512": {"query": half(B, N, SQ, 513)},
    "the head size of key is 8, but it must be 16": {"key": half(B, 2, SKV, 8)},
    "the head size of value is 32, but it must be from 1 to 16": {"value": half(B, 2, SKV, 32)},
    "the shape of pse is [2, 1, 5, 9]": {"pse": half(B, 1, SQ, SKV)},
    "the shape of pse is [1, 4, 1, 9]": {"pse": half(1, N, 1, SKV)},
    "the shape of sink is [1]": {"sink": torch.zeros(1)},
    "the shape of atten_mask in sparse_mode 0 is [1, 4, 5, 9]": {
        "atten_mask": hide_nothing(1, N, SQ, SKV)
    },
    "the shape of atten_mask in sparse_mode 0 is [2, 1, 1, 9]": {
        "atten_mask": hide_nothing(B, 1, 1, SKV)
    },
    "the shape of atten_mask in sparse_mode 2 is [5, 9], but it must be [2048, 2048]": {
        "atten_mask": J > I,
        "sparse_mode": 2,
    },
    "the shape of atten_mask in sparse_mode 5 is [5, 9]": prefixed(
        [5, 5], atten_mask=J > I, sparse_mode=5
    ),
    "the shape of atten_mask in sparse_mode 6 is [2048, 2048]": prefixed(
        [5, 5], atten_mask=TRIANGLE
    ),
    "sparse_mode is 7": {"sparse_mode": 7},
    "inner_precise is 3": {"inner_precise": 3},
    "keep_prob is 0.0": {"keep_prob": 0.0},
    "pre_tockens is 1, but the band from there to -2 next tokens": {
        "atten_mask": TRIANGLE,
        "sparse_mode": 4,
        "pre_tockens": 1,
        "next_tockens": -2,
    },
    "pre_tockens is -5, but in sparse_mode 0 it must be above -Sq": {
        "atten_mask": J > I,
        "pre_tockens": -SQ,
    },
    "prefix is None, but it must hold 2 lengths": prefixed(None),
    "prefix[1] is 3, but it must be from 4 to 9": prefixed([4, 3]),
    "prefix is [5, 5], but only sparse_mode 5 and 6": prefixed([5, 5], sparse_mode=3),
    "the batch size in a prefix mode is 33": prefixed([1] * 33)
    | operands((33, N, 1, 1), (33, 1, 1, 1)),
}


@pytest.mark.simulator
@pytest.mark.parametrize("message", FUSION_LIMITS)
def test_fusion_enforces_its_limits(npu, message):
    with pytest.raises(RuntimeError, match=re.escape(f"npu_fusion_attention: {message}")):
        fusion(npu, *make_qkv(), **FUSION_LIMITS[message])


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"softmax_max": None}, "softmax_max is None"),
        ({"attention_in": None}, "attention_in is None"),
        ({"softmax_sum": torch.ones(B, N, SQ, 1)}, "the shape of softmax_sum is [2, 4, 5, 1]"),
        ({"dy": torch.ones(B, N, SQ, D)}, "the dtype of dy is torch.float32"),
        ({"dy": half(B, N, 1, D)}, "the shape of dy as BNSD is [2, 4, 1, 16]"),
    ],
)
def test_the_backward_checks_what_was_saved(npu, changes, message):
    saved = dict.fromkeys(["dy", "attention_in"], half(B, N, SQ, D))
    saved |= dict.fromkeys(["softmax_max", "softmax_sum"], torch.ones(B, N, SQ, 8))
    with pytest.raises(RuntimeError, match=re.escape(f"npu_fusion_attention_grad: {message}")):
        fusion(npu, *make_qkv(), op=ops.npu_fusion_attention_grad, **saved | changes)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("call", "settings"),
    [
        (fusion, {"actual_seq_qlen": [5, 10]}),
        (fusion, {"padding_mask": half(SQ, SKV)}),
        (fusion, {"pse": half(1, N, 1024, SKV), "query": half(B, N, 1025, D)}),
        (infer, {"input_layout": "NTD"}),
        (infer, {"sparse_mode": 9}),
        (infer, {"key": half(B, 2, SKV, D).to(torch.int8)}),
        (infer, {"block_table": torch.zeros(B, 1, dtype=torch.int32)}),
        (infer, {"antiquant_mode": 1}),
        (infer, {"query_rope": half(B, N, SQ, D)}),
    ],
)
def test_a_feature_that_is_not_simulated_is_refused_by_name(npu, call, settings):
    argument = next(iter(settings))
    with pytest.raises(NotImplementedError, match=f"npu_fus.*does not implement {argument}="):
        call(npu, *make_qkv(), **settings)


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH", "BNSD_BSND"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bias_batch", [1, B])
def test_inference_adds_its_bias_after_the_scale(npu, layout, dtype, bias_batch):
    qkv, bias = make_qkv(dtype=dtype), torch.randn(bias_batch, N, SQ, SKV).to(dtype)
    arranged = [arrange(x, layout.split("_")[0]) for x in qkv]
    out, lse = infer(npu, *arranged, input_layout=layout, pse_shift=bias, scale=0.3)
    expected_out, expected_lse = reference(*qkv, bias=bias, scale=0.3)
    assert_near(out, arrange(expected_out, layout.split("_")[-1]), dtype)
    assert_near(lse, expected_lse, dtype)


@pytest.mark.parametrize("case", INFER_CASES)
def test_inference_sparse_modes(npu, case):
    visible, settings = sparse_settings(case, "tokens")
    qkv = make_qkv()
    assert_near(infer(npu, *qkv, **settings)[0], reference(*qkv, visible)[0])


@pytest.mark.parametrize(
    ("q_len", "shape"),
    [(SQ, (1, SQ, SKV)), (SQ, (1, 1, SQ, SKV)), (SQ, (B, 1, SQ, SKV)), (1, (B, SKV))],
)
def test_inference_mask_shapes(npu, q_len, shape):
    qkv, visible = make_qkv(q_len), (torch.rand(shape) > 0.5) | (J == 0)
    out, _ = infer(npu, *qkv, atten_mask=(~visible).to(torch.int8))
    assert_near(out, reference(*qkv, visible.view(-1, 1, q_len, SKV))[0])


def test_a_decode_step_ignores_the_mode_and_the_tokens(npu):
    qkv = make_qkv(q_len=1)
    band = {"sparse_mode": 4, "pre_tokens": 1, "next_tokens": 0}
    assert_near(infer(npu, *qkv, atten_mask=hide_nothing(B, SKV), **band)[0], reference(*qkv)[0])


def test_inference_aligns_the_causal_edge_with_the_actual_lengths(npu):
    q, k, v = make_qkv()
    lengths = {"actual_seq_lengths": [SQ, 3], "actual_seq_lengths_kv": [6, 4]}
    out, _ = infer(npu, q, k, v, atten_mask=TRIANGLE, sparse_mode=3, **lengths)
    expected, _ = reference(q, k, v, J <= I + 1)
    assert_near(out[0], expected[0])
    assert_near(out[1, :, :3], expected[1, :, :3])


def test_inference_without_keys_gives_zeros(npu):
    out, placeholder = infer(npu, *make_qkv(kv_len=0), softmax_lse_flag=False)
    assert torch.equal(out, half(B, N, SQ, D))
    assert placeholder.shape == (1,)


@pytest.mark.simulator
@pytest.mark.parametrize("q_len", [1, SQ])
def test_inference_poisons_an_uncorrected_empty_row(npu, q_len):
    mask = mask_with_empty_row(q_len).expand(B, 1, -1, -1).contiguous()
    for result in infer(npu, *make_qkv(q_len), atten_mask=mask):
        assert torch.equal(result.isnan(), (I[:q_len] == 0).expand(result.shape))


@pytest.mark.simulator
@pytest.mark.parametrize("inner_precise", [2, 3])
def test_inference_marks_a_corrected_row_but_does_not_promise_zeros(npu, inner_precise):
    settings = {"atten_mask": mask_with_empty_row(), "inner_precise": inner_precise}
    out, lse = infer(npu, *make_qkv(), **settings)
    assert torch.equal(lse.isposinf(), (I == 0).expand(lse.shape))
    assert out.isfinite().all()
    assert (out[:, :, 0] > 10).all()


DECODE = {"query": half(B, N, 1, D)}
INFER_LIMITS = {
    "the dtype of query is torch.float32": {"query": torch.zeros(B, N, SQ, D)},
    "the dtype of key is torch.bfloat16": {"key": half(B, 2, SKV, D).bfloat16()},
    "the dtype of pse_shift is torch.float32": {"pse_shift": torch.zeros(B, N, SQ, SKV)},
    "the dtype of atten_mask is torch.float16": {"atten_mask": half(SQ, SKV)},
    "input_layout is SBH": {"input_layout": "SBH"},
    "input_layout with Sq = 1 is BNSD_BSND": DECODE | {"input_layout": "BNSD_BSND"},
    "num_heads is 257": {"num_heads": 257},
    "num_key_value_heads is 3, but it must divide": {"num_key_value_heads": 3},
    "num_key_value_heads is 2, but it must divide the 130 query heads into groups of at most 64": {
        "num_heads": 130
    },
    "the shape of key is [2, 2, 9, 16], but N must be 4": {"num_key_value_heads": 0},
    "the shape of value is [2, 2, 9, 8]": {"value": half(B, 2, SKV, 8)},
    "the batch size of key is 1": operands((B, N, SQ, D), (1, 2, SKV, D)),
    "the batch size of query is 65537": operands((65537, N, 1, 1), (65537, 2, 1, 1)),
    "the head size of key is 32": operands((B, N, SQ, D), (B, 2, SKV, 32)),
    "the head size of query is 528": operands((B, N, SQ, 528), (B, 2, SKV, 528)),
    "the head size of query is 8, but it must be a multiple of 16": operands(
        (B, N, SQ, 8), (B, 2, SKV, 8)
    ),
    "the length of key is 262145": operands((1, N, 1, 1), (1, 2, 262145, 1)),
    "N * D in BSND is 65536": operands((1, 2, 128, 512), (1, 2, 2, 512))
    | {"input_layout": "BSND", "num_heads": 128},
    "the shape of pse_shift is [2, 4, 1, 9]": {"pse_shift": half(B, N, 1, SKV)},
    "the shape of atten_mask in sparse_mode 0 is [2, 4, 5, 9]": {
        "atten_mask": hide_nothing(B, N, SQ, SKV)
    },
    "the shape of atten_mask in sparse_mode 3 is [5, 9]": {"atten_mask": J > I, "sparse_mode": 3},
    "the shape of atten_mask with Sq = 1 is [2048, 2048]": DECODE
    | {"atten_mask": TRIANGLE, "sparse_mode": 3},
    "atten_mask is None, but sparse_mode 3 needs one": {"sparse_mode": 3},
    "sparse_mode is 5": {"sparse_mode": 5},
    "inner_precise is 4": {"inner_precise": 4},
    "inner_precise with Sq = 1 is 2": DECODE | {"inner_precise": 2},
    "actual_seq_lengths_kv is [9, 10]": {"actual_seq_lengths_kv": [9, 10]},
}


@pytest.mark.simulator
@pytest.mark.parametrize("message", INFER_LIMITS)
def test_inference_enforces_its_limits(npu, message):
    with pytest.raises(RuntimeError, match=re.escape(f"infer_attention_score: {message}")):
        infer(npu, *make_qkv(), **INFER_LIMITS[message])


@pytest.mark.simulator
def test_inference_refuses_a_strided_view(npu):
    q, k, v = make_qkv()
    with pytest.raises(RuntimeError, match=r"key is a view .* it must be contiguous"):
        infer(npu, q, arrange(k, "BSND").to(npu).transpose(1, 2), v)


@pytest.mark.simulator
def test_inference_v2_reports_its_own_argument_names(npu):
    q, k, v = (x.to(npu) for x in make_qkv())
    with pytest.raises(RuntimeError, match="score_v2: num_query_heads is 0"):
        ops.npu_fused_infer_attention_score_v2(q, k, v, num_query_heads=0)
    with pytest.raises(NotImplementedError, match="does not implement learnable_sink="):
        ops.npu_fused_infer_attention_score_v2(q, k, v, learnable_sink=q.new_zeros(N))
    with pytest.raises(NotImplementedError, match="does not implement out_dtype=0"):
        ops.npu_fused_infer_attention_score_v2(q, k, v, out_dtype=0)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("q_len", [1, SQ])
@pytest.mark.parametrize(
    "masking",
    [{}, {"is_causal": True}, {"attn_mask": (I + J) % 3 != 1}],
    ids=["full", "causal", "mask"],
)
def test_the_vendors_sdpa_runs_on_the_fused_ops(npu, training, q_len, masking):
    masking = {name: x[:q_len] if torch.is_tensor(x) else x for name, x in masking.items()}
    qkv = make_qkv(q_len, kv_heads=N)
    # Models hand SDPA transposed views of their projections.
    views = [arrange(x, "BSND").to(npu).requires_grad_(training).transpose(1, 2) for x in qkv]
    with torch.set_grad_enabled(training):
        out = F.scaled_dot_product_attention(*views, **moved(npu, masking))
    assert_near(out, F.scaled_dot_product_attention(*(x.double() for x in qkv), **masking))
