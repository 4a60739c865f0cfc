"""The fused attention ops as GE ops, compiled by the real torchair."""

import pytest
import torch
import torchair
import vendor_oracle
from torch import Tensor
from torchair._ge_concrete_graph import ge_apis as ge

from torch_npu_ext import sim

ops = torch.ops.npu
B, N, SQ, SKV, D = 2, 4, 5, 9, 16
SCALE = 0.25
VISIBLE = torch.ones(SQ, SKV, dtype=torch.bool).tril(SKV - SQ)
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


@torch.library.custom_op("vendor_test::attention_step", mutates_args=())
def attention_step(
    q: Tensor, k: Tensor, v: Tensor, dy: Tensor, bias: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The bundled converters drop the bias and miscount the gradients, so this has its own."""
    raise RuntimeError("attention_step exists only as a GE graph.")


@attention_step.register_fake
def _(q, k, v, dy, bias, mask):
    return tuple(torch.empty_like(x) for x in (dy, q, k, v, bias))


@torchair.register_fx_node_ge_converter(torch.ops.vendor_test.attention_step.default)
def _(q, k, v, dy, bias, mask, meta_outputs=None):
    unfed = ["drop_mask", "padding_mask", "prefix", "actual_seq_qlen", "actual_seq_kvlen"]
    shared = dict.fromkeys([*unfed, "q_start_idx", "kv_start_idx"])
    shared |= {"head_num": N, "input_layout": "BNSD", "scale_value": SCALE}
    shared |= {"atten_mask": mask, "sparse_mode": 3}
    row_max, row_sum, _, out = ge.FlashAttentionScore(q, k, v, real_shift=bias, **shared)
    saved = {"softmax_max": row_max, "softmax_sum": row_sum, "softmax_in": None}
    return out, *ge.FlashAttentionScoreGrad(
        q, k, v, dy, pse_shift=bias, attention_in=out, **saved, **shared
    )


@torch.library.custom_op("vendor_test::dropout_step", mutates_args=())
def dropout_step(
    q: Tensor, k: Tensor, v: Tensor, dy: Tensor, state: Tensor, keep_prob: float, bits: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gives the output, three gradients and the mask. With no `bits`, it feeds no mask."""
    raise RuntimeError("dropout_step exists only as a GE graph.")


@dropout_step.register_fake
def _(q, k, v, dy, state, keep_prob, bits):
    mask = q.new_empty((bits + 127) // 128 * 16, dtype=torch.uint8)
    return *(torch.empty_like(x) for x in (dy, q, k, v)), mask


@torchair.register_fx_node_ge_converter(torch.ops.vendor_test.dropout_step.default)
def _(q, k, v, dy, state, keep_prob, bits, meta_outputs=None):
    zero = ge.Const(0, dtype=torchair.ge.DataType.DT_INT64)
    seed, offset = ge.Unpack(state, num=2, axis=0)
    prob = ge.Cast(keep_prob, dst_type=q.dtype)
    mask = ge.StatelessDropOutGenMask([bits], prob, seed, zero, ge.Pack([zero, offset], N=2))
    unfed = ["atten_mask", "padding_mask", "prefix", "actual_seq_qlen", "actual_seq_kvlen"]
    shared = dict.fromkeys([*unfed, "q_start_idx", "kv_start_idx"])
    shared |= {"head_num": N, "input_layout": "BNSD", "scale_value": SCALE}
    shared |= {"drop_mask": mask if bits else None, "keep_prob": keep_prob}
    row_max, row_sum, _, out = ge.FlashAttentionScore(q, k, v, real_shift=None, **shared)
    saved = {"softmax_max": row_max, "softmax_sum": row_sum, "softmax_in": None}
    *gradients, _ = ge.FlashAttentionScoreGrad(
        q, k, v, dy, pse_shift=None, attention_in=out, **saved, **shared
    )
    return out, *gradients, mask


def make_inputs():
    """q, k, v and a bias."""
    shapes = ((B, N, SQ, D), (B, 2, SKV, D), (B, 2, SKV, D), (1, N, SQ, SKV))
    return [torch.randn(shape).half() for shape in shapes]


def reference(q, k, v, bias=0.0, visible=VISIBLE):
    k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
    scores = (q.double() @ k.mT * SCALE + bias).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True)


def assert_near(actual, expected):
    torch.testing.assert_close(actual.cpu().double(), expected, atol=5e-3, rtol=5e-3)


def graph_mode(function, dynamic=False):
    backend = torchair.get_npu_backend()
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)


def fusion(q, k, v, mask, pse=None):
    return ops.npu_fusion_attention(q, k, v, N, "BNSD", pse=pse, atten_mask=mask, scale=SCALE)[:3]


@pytest.mark.compiles
def test_the_bundled_converter_runs_the_forward_but_drops_its_bias(npu):
    q, k, v, bias = make_inputs()
    out, row_max, row_sum = graph_mode(fusion)(*(x.to(npu) for x in (q, k, v, ~VISIBLE, bias)))
    expected_out, expected_lse = reference(q, k, v)
    assert_near(out, expected_out)
    assert_near(row_max + row_sum.log(), expected_lse.expand(-1, -1, -1, 8))


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.simulator
def test_float32_is_refused_in_a_graph(npu):
    q, k, v, _ = (x.float().to(npu) for x in make_inputs())
    with pytest.raises(RuntimeError, match=r"FlashAttentionScore.*query"):
        graph_mode(fusion)(q, k, v, (~VISIBLE).to(npu))


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.simulator
def test_forward_and_backward_with_a_bias(npu):
    *qkv, bias = make_inputs()
    dy = torch.randn(B, N, SQ, D).half()
    with sim.counters() as counted:
        out, *gradients, dbias = graph_mode(lambda *inputs: attention_step(*inputs))(
            *(x.to(npu) for x in (*qkv, dy, bias, TRIANGLE))
        )
    leaves = [x.double().requires_grad_() for x in qkv]
    expected, _ = reference(*leaves, bias * SCALE)
    assert_near(out, expected)
    expected.backward(dy.double())
    for gradient, leaf in zip(gradients, leaves, strict=True):
        assert_near(gradient, leaf.grad)
    assert dbias.cpu().isnan().all()
    assert counted.launches["ge::FlashAttentionScore"] == 1
    assert counted.launches["ge::FlashAttentionScoreGrad"] == 1
    assert counted.score_pairs == 2 * B * N * VISIBLE.sum()


@pytest.mark.compiles
@pytest.mark.simulator
def test_dropout_follows_a_seed_and_an_offset_given_at_run_time(npu):
    *qkv, _ = make_inputs()
    dy, masks = torch.randn(B, N, SQ, D).half(), []
    step = graph_mode(lambda *inputs: dropout_step(*inputs, 0.75, B * N * SQ * SKV))
    for state in ([1, 0], [1, 12], [2, 0], [1, 0]):
        *results, mask = step(*(x.to(npu) for x in (*qkv, dy, torch.tensor(state))))
        kept = vendor_oracle.bits_of(mask, B, N, SQ, SKV)
        assert 0.65 < kept.mean() < 0.85
        leaves = [x.double().requires_grad_() for x in qkv]
        out, _ = vendor_oracle.reference(*leaves, scale=SCALE, dropout=kept / 0.75)
        expected = out.detach(), *torch.autograd.grad(out, leaves, dy.double())
        for actual, wanted in zip(results, expected, strict=True):
            assert_near(actual, wanted)
        masks.append(tuple(mask.tolist()))
    assert masks[3] == masks[0]
    assert len(set(masks)) == 3


@pytest.mark.compiles
@pytest.mark.simulator
@pytest.mark.parametrize(
    ("keep_prob", "bits", "message"),
    [
        (0.5, 0, "keep_prob is 0.5, but it must be below 1 with a drop_mask, and 1 without"),
        (1.0, 360, "keep_prob is 1.0, but it must be below 1 with a drop_mask"),
        (0.5, 256, "drop_mask is 32 bytes, but it must have a bit for each of the 360 scores"),
    ],
)
def test_dropout_needs_a_probability_and_a_whole_mask(npu, keep_prob, bits, message):
    q, k, v, _ = (x.to(npu) for x in make_inputs())
    step = graph_mode(lambda *inputs: dropout_step(*inputs, keep_prob, bits))
    with pytest.raises(RuntimeError, match=message):
        step(q, k, v, q + 1, torch.tensor([1, 0]).to(npu))


@pytest.mark.compiles
@pytest.mark.parametrize("dynamic", [False, True])
def test_inference_passes_bias_mask_and_key_lengths(npu, dynamic):
    def attend(q, k, v, bias, mask):
        settings = {"num_heads": N, "num_key_value_heads": 2, "input_layout": "BNSD"}
        settings |= {"scale": 0.25, "actual_seq_lengths_kv": [7], "softmax_lse_flag": True}
        return ops.npu_fused_infer_attention_score(
            q, k, v, pse_shift=bias, atten_mask=mask, **settings
        )

    inputs = make_inputs()
    results = graph_mode(attend, dynamic)(*(x.to(npu) for x in (*inputs, ~VISIBLE)))
    expected = reference(*inputs, visible=VISIBLE & (torch.arange(SKV) < 7))
    for actual, wanted in zip(results, expected, strict=True):
        assert_near(actual, wanted)


@pytest.mark.compiles
def test_inference_v2_is_the_same_in_eager_and_in_a_graph(npu):
    def attend(q, k, v, mask):
        settings = {"num_query_heads": N, "num_key_value_heads": 2, "input_layout": "BNSD"}
        return ops.npu_fused_infer_attention_score_v2(
            q, k, v, atten_mask=mask, sparse_mode=3, softmax_scale=SCALE, **settings
        )[0]

    *qkv, _ = make_inputs()
    for function in (attend, graph_mode(attend)):
        assert_near(function(*(x.to(npu) for x in (*qkv, TRIANGLE))), reference(*qkv)[0])
