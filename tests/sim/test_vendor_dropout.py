"""Dropout in the vendor's training attention, against float64 attention with the same bits."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from vendor_oracle import TRIANGLE, assert_near, bits_of, moved, reference

from torch_npu_ext import sim
from torch_npu_ext.sim import chips, state

pytestmark = pytest.mark.simulator

ops = torch.ops.npu
B, N, S, D = 2, 4, 7, 16
SCORES, KEEP, SEED, SCALE = B * N * S * S, 0.75, 5, 0.25
CAUSAL = torch.ones(S, S, dtype=torch.bool).tril()
GEN_MASK = "npu::_npu_dropout_gen_mask"
V1, V2, V3 = (f"npu_fusion_attention{version}" for version in ("", "_v2", "_v3"))
LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}


@pytest.fixture(autouse=True)
def generator(npu):
    torch.npu.init()
    torch.manual_seed(SEED)
    return torch.npu.default_generators[torch.npu.current_device()]


def make_inputs():
    """q, k, v and the output's gradient."""
    return [torch.randn(B, heads, S, D).half() for heads in (N, 2, 2, N)]


def gen_mask(offset=0, bits=SCORES, p=1 - KEEP, seed=SEED, dtype=torch.float16, **settings):
    like = torch.empty(0, dtype=dtype, device="npu")
    return ops._npu_dropout_gen_mask(like, [bits], p, seed, offset, **settings)


def attend(q, k, v, op=V1, layout="BNSD", **settings):
    settings = moved("npu", {"scale": SCALE, "keep_prob": KEEP} | settings)
    return getattr(ops, op)(q.npu(), k.npu(), v.npu(), N, layout, **settings)


def gradients(inputs, forward, op="npu_fusion_attention_grad", **settings):
    saved = dict(zip(("attention_in", "softmax_max", "softmax_sum"), forward, strict=False))
    settings |= {"scale_value": SCALE, "keep_prob": KEEP}
    return getattr(ops, op)(*(x.npu() for x in inputs), N, "BNSD", **saved, **settings)[:3]


def step(inputs, **settings):
    """The output and the three gradients, through torch_npu's autograd formula."""
    leaves = [x.npu().detach().requires_grad_() for x in inputs[:3]]
    out = attend(*leaves, **settings)[0]
    return out.detach(), *torch.autograd.grad(out, leaves, inputs[3].npu())


def expected_step(inputs, kept, **settings):
    leaves = [x.double().requires_grad_() for x in inputs[:3]]
    out, _ = reference(*leaves, scale=SCALE, dropout=kept / KEEP, **settings)
    return out.detach(), *torch.autograd.grad(out, leaves, inputs[3].double())


def kept_at(offset=0):
    return bits_of(gen_mask(offset), B, N, S, S)


def assert_all_near(actual, expected):
    for result, wanted in zip(actual, expected, strict=True):
        assert_near(result, wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", [V1, V2, V3])
def test_the_bits_have_one_order_in_every_layout_and_count_hidden_pairs(op, layout):
    inputs, arrange = make_inputs(), LAYOUTS[layout]
    arranged = [arrange(x).contiguous() for x in inputs]
    actual = step(arranged, op=op, layout=layout, atten_mask=TRIANGLE, sparse_mode=3)
    assert_all_near(actual, map(arrange, expected_step(inputs, kept_at(), visible=CAUSAL)))


@pytest.mark.parametrize("op", [V1, V2, V3])
def test_packed_sequences_take_their_bits_one_after_another(op):
    q_lens, kv_lens = [3, 1, 5], [5, 2, 7]
    lengths = (q_lens, kv_lens, kv_lens, q_lens)
    inputs = [torch.randn(sum(n), h, D).half() for n, h in zip(lengths, (N, 2, 2, N), strict=True)]
    as_ends = torch.tensor if op == V3 else list
    ends = [as_ends(list(itertools.accumulate(n))) for n in (q_lens, kv_lens)]
    leaves = [x.npu().requires_grad_() for x in inputs[:3]]
    out = getattr(ops, op)(
        *leaves,
        N,
        "TND",
        scale=SCALE,
        keep_prob=KEEP,
        actual_seq_qlen=ends[0],
        actual_seq_kvlen=ends[1],
    )[0]
    actual = out.detach(), *torch.autograd.grad(out, leaves, inputs[3].npu())

    sizes = [N * q * k for q, k in zip(q_lens, kv_lens, strict=True)]
    bits = bits_of(gen_mask(bits=sum(sizes)), sum(sizes)).split(sizes)
    sequences = zip(*(x.split(n) for x, n in zip(inputs, lengths, strict=True)), strict=True)
    expected = [
        expected_step([x.transpose(0, 1)[None] for x in sequence], kept.view(N, rows, -1))
        for sequence, kept, rows in zip(sequences, bits, q_lens, strict=True)
    ]
    joined = (torch.cat(parts, 2)[0].transpose(0, 1) for parts in zip(*expected, strict=True))
    assert_all_near(actual, joined)


def test_dropout_combines_with_slopes_and_a_sink():
    inputs, slopes, sink = make_inputs(), torch.rand(N), torch.randn(N)
    bias = -slopes.view(N, 1, 1) * (torch.arange(S) - torch.arange(S)[:, None]).abs()
    there, wide = sink.npu().requires_grad_(), sink.double().requires_grad_()
    settings = {"op": V2, "pse": slopes, "pse_type": 2, "sink": there}
    expected = expected_step(inputs, kept_at(), bias=bias, sink=sink.double())
    assert_all_near(step(inputs, **settings), expected)
    attend(*inputs[:3], **settings)[0].backward(inputs[3].npu())
    out, _ = reference(*inputs[:3], bias=bias, scale=SCALE, sink=wide, dropout=kept_at(12) / KEEP)
    out.backward(inputs[3].double())
    assert_near(there.grad, wide.grad)


def test_the_statistics_are_those_before_dropout():
    qkv = make_inputs()[:3]
    _, row_max, row_sum, *_ = attend(*qkv)
    assert_near((row_max + row_sum.log())[..., :1], reference(*qkv, scale=SCALE)[1])


@pytest.mark.parametrize("op", [V1, V2])
def test_each_call_takes_twelve_from_the_default_generator(generator, op):
    qkv = make_inputs()[:3]
    generator.set_offset(8)
    assert [attend(*qkv, op=op)[4:] for _ in range(2)] == [(SEED, 8, SCORES), (SEED, 20, SCORES)]
    attend(*qkv, op=op, keep_prob=1.0)
    assert generator.get_offset() == 32
    torch.manual_seed(2**64 - 3)
    assert attend(*qkv, op=op)[4:6] == (-3, 0)


def test_a_saved_state_and_a_checkpoint_repeat_the_mask(generator):
    inputs = make_inputs()
    generator.set_offset(24)
    saved = torch.npu.get_rng_state()
    attend(*inputs[:3])
    torch.npu.set_rng_state(saved)
    leaves = [x.npu().requires_grad_() for x in inputs[:3]]
    out = checkpoint(lambda *qkv: attend(*qkv)[0], *leaves, use_reentrant=True)
    out.backward(inputs[3].npu())
    actual = out.detach(), *(leaf.grad for leaf in leaves)
    assert_all_near(actual, expected_step(inputs, kept_at(24)))
    assert generator.get_offset() == 36


def test_torch_npus_sdpa_drops_weights():
    q, k, v = (torch.randn(B, N, S, D).half() for _ in range(3))
    out = F.scaled_dot_product_attention(q.npu(), k.npu(), v.npu(), dropout_p=1 - KEEP)
    assert_near(out, reference(q, k, v, scale=SCALE, dropout=kept_at() / KEEP)[0])


@pytest.mark.parametrize("op", [V1, V2])
def test_a_seed_and_an_offset_are_overwritten_without_a_mask(op):
    assert attend(*make_inputs()[:3], op=op, seed=77, offset=40)[4:6] == (SEED, 0)


@pytest.mark.parametrize("version", ["", "_v2"])
def test_a_given_mask_serves_the_forward_only(generator, version):
    inputs, mask = make_inputs(), torch.randint(256, [SCORES // 8], dtype=torch.uint8)
    forward = attend(*inputs[:3], op=V1 + version, dropout_mask=mask, seed=77, offset=40)
    assert_near(forward[0], expected_step(inputs, bits_of(mask, B, N, S, S))[0])
    assert (*forward[4:6], generator.get_offset()) == (77, 40, 0)

    given = {"op": V1 + version, "dropout_mask": gen_mask(40), "seed": SEED, "offset": 40}
    with pytest.raises(RuntimeError, match="no mask can have that many bits"):
        step(inputs, **given)
    forward = attend(*inputs[:3], **given)
    grad = "npu_fusion_attention_grad" + version
    actual = gradients(inputs, forward, grad, seed=SEED, offset=40, numels=SCORES)
    assert_all_near(actual, expected_step(inputs, kept_at(40))[1:])


@pytest.mark.parametrize(
    ("size", "dtype", "keep_prob", "message"),
    [
        (SCORES // 8 - 1, torch.uint8, KEEP, "dropout_mask is 48 bytes, but"),
        (SCORES, torch.bool, KEEP, "the dtype of dropout_mask is torch.bool"),
        (SCORES, torch.uint8, 1.0, "keep_prob is 1.0, but it must be below 1 with a dropout_mask"),
    ],
)
def test_a_bad_mask_is_refused(size, dtype, keep_prob, message):
    with pytest.raises(RuntimeError, match=message):
        attend(*make_inputs()[:3], dropout_mask=torch.ones(size, dtype=dtype), keep_prob=keep_prob)


def test_the_backward_refuses_a_state_that_it_cannot_use():
    inputs = make_inputs()
    forward, v3 = attend(*inputs[:3], op=V3), "npu_fusion_attention_grad_v3"
    with pytest.raises(RuntimeError, match=f"numels is 0, but the call has {SCORES} scores"):
        gradients(inputs, forward, seed=SEED)
    with pytest.raises(RuntimeError, match="seed is None"):
        gradients(inputs, forward, v3)
    with pytest.raises(RuntimeError, match="offset is on the device"):
        gradients(inputs, forward, v3, seed=forward[4], offset=forward[5].npu())


def test_a_mask_has_whole_blocks_and_depends_on_all_of_its_state():
    assert [gen_mask(bits=bits).numel() for bits in (0, 1, 128, 129)] == [0, 16, 16, 32]
    assert [set(gen_mask(p=p).tolist()) for p in (0.0, 1.0)] == [{255}, {0}]
    assert bits_of(gen_mask(bits=10**5, p=0.1), 10**5).mean() == pytest.approx(0.9, abs=0.005)
    changes = [{}, {"seed": SEED + 1}, {"offset": 12}, {"bits": SCORES + 1}]
    assert len({tuple(gen_mask(**change).tolist()) for change in changes}) == 4
    with pytest.raises(RuntimeError, match=r"p is 1\.5"):
        gen_mask(p=1.5)
    with pytest.raises(RuntimeError, match=r"the dtype of input is torch\.uint8"):
        gen_mask(dtype=torch.uint8)


def test_the_probability_is_rounded_to_the_tensors_dtype():
    cases = [(0.3, torch.bfloat16), (0.30078125, torch.float32), (0.3, torch.float32)]
    narrow, rounded, exact = (gen_mask(bits=10**5, p=p, dtype=d).tolist() for p, d in cases)
    assert narrow == rounded != exact


@pytest.mark.parametrize(("chip", "launches"), [("910B", 2), ("950", 0)])
def test_the_mask_costs_a_launch_each_way_except_on_the_950(monkeypatch, chip, launches):
    monkeypatch.setattr(state, "chip", chips.CHIPS[chip])
    q, k, _, dy = make_inputs()
    inputs = [q, k, torch.eye(S, D).expand(B, 2, S, D).half().contiguous(), dy]
    with sim.counters() as counted:
        actual = step(inputs)
    assert counted.launches[GEN_MASK] == launches
    kept = (actual[0].cpu()[..., :S] != 0).double()  # These values make the output the weights.
    assert_all_near(actual, expected_step(inputs, kept))
    assert kept.equal(kept_at()) == bool(launches)


def test_the_mask_counts_as_memory():
    x = torch.zeros(1, N, 1024, D).half().npu()
    with sim.counters() as counted:
        attend(x, x, x)
    assert counted.peak_bytes >= N * 1024 * 1024 // 8  # The results take three quarters of that.


def test_v3_draws_anew_at_each_replay_and_its_backward_follows():
    inputs = make_inputs()
    there = [x.npu() for x in inputs]
    with torch.npu.graph(graph := torch.npu.NPUGraph()), sim.counters() as counted:
        forward = attend(*there[:3], op=V3)
        seed, offset = forward[4:]
        backward = gradients(
            there, forward, "npu_fusion_attention_grad_v3", seed=seed, offset=offset
        )
    assert not counted.launches
    assert seed.is_npu
    for at in (0, 12):
        with sim.counters() as counted:
            graph.replay()
        assert (seed.item(), offset.item(), counted.launches[GEN_MASK]) == (SEED, at, 2)
        assert_all_near((forward[0], *backward), expected_step(inputs, kept_at(at)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"op": V1}, "dropout in npu_fusion_attention. Use its _v3"),
        ({"op": V2}, "dropout in npu_fusion_attention_v2"),
        ({"op": V3, "layout": "BSND"}, "dropout in the BSND layout"),
        ({"op": V3, "sync": True}, "dropout with sync=True"),
    ],
)
def test_other_dropout_cannot_be_captured(settings, message):
    x = torch.zeros(B, N, N, D).half().npu()
    with torch.npu.graph(torch.npu.NPUGraph()), pytest.raises(RuntimeError, match=message):
        attend(x, x, x, **settings)


def test_a_captured_mask_keeps_its_seed_and_needs_the_captures_stream():
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        mask = gen_mask(parallel=False)
        with pytest.raises(RuntimeError, match="Pass parallel=False"):
            gen_mask()
    mask.zero_()
    graph.replay()
    assert mask.tolist() == gen_mask().tolist()
