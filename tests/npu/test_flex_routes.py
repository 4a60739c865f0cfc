"""Which route and which vendor mode a call takes, and that each of the vendor's quirks is met."""

import functools
import math
import re

import pytest
import torch
from harness import (
    GE,
    GE_DYNAMIC,
    NPU,
    NPU_INDUCTOR,
    Mode,
    assert_close,
    assert_same_gradients,
    causal,
    check,
    every_npu_mode,
    in_modes,
    make_qkv,
    may_take_portable,
    moved,
    routes_taken,
)
from oracle import reference
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import AuxRequest, and_masks, or_masks

import torch_npu_ext as ext
from torch_npu_ext.check import vendor_ops
from torch_npu_ext.npu.targets import eager

BFLOAT = torch.bfloat16
offset, prefixes = torch.tensor(30), torch.tensor([35, 60])


def fused(mode):
    return mode._replace(route="fused").attention()


# The route, and the sparse_mode that the vendor's op gets.
NO_MASK, TOP_LEFT, BOTTOM_RIGHT, BAND, PREFIX = (("fused_band", n) for n in (0, 2, 3, 4, 6))
EXPLICIT = ("fused_strips", 0)
# For 40 queries and 70 keys.
SPELLINGS = [
    (NO_MASK, lambda b, h, i, j: j >= 0),
    (NO_MASK, lambda b, h, i, j: (i >= j) | (j > i)),
    (TOP_LEFT, lambda b, h, i, j: i >= j),
    (TOP_LEFT, lambda b, h, i, j: j <= i),
    (TOP_LEFT, lambda b, h, i, j: ~(j > i)),
    (TOP_LEFT, lambda b, h, i, j: 2 * j < 2 * i + 1),
    (TOP_LEFT, lambda b, h, i, j: torch.maximum(i, j) == i),
    (TOP_LEFT, and_masks(causal, torch_flex.noop_mask)),
    (BOTTOM_RIGHT, lambda b, h, i, j: i + 30 >= j),
    (BOTTOM_RIGHT, lambda b, h, i, j: i + offset >= j),
    (BAND, and_masks(causal, lambda b, h, i, j: i - j < 9)),
    (BAND, lambda b, h, i, j: (i - j).abs() <= 5),
    (BAND, lambda b, h, i, j: i == j),
    (BAND, lambda b, h, i, j: i > j),
    (BAND, lambda b, h, i, j: j - i >= 45),
    (PREFIX, or_masks(lambda b, h, i, j: j < 50, lambda b, h, i, j: i + 30 >= j)),
    (PREFIX, lambda b, h, i, j: (j < prefixes[b]) | (i + 30 >= j)),
    (PREFIX, lambda b, h, i, j: torch.where(i < 20, j < 50, j - i <= 30)),
    (EXPLICIT, lambda b, h, i, j: (i >= j) & ~((i == 33) & (j == 7))),
    (EXPLICIT, lambda b, h, i, j: (i >= j) & (i - j != 31)),
    (EXPLICIT, lambda b, h, i, j: (i >= j) | (j == 69)),
    (EXPLICIT, lambda b, h, i, j: (i >= j) | (j < 9)),
    (EXPLICIT, lambda b, h, i, j: i + h >= j),
    (EXPLICIT, lambda b, h, i, j: i + prefixes[b] >= j),
    (EXPLICIT, lambda b, h, i, j: 2 * i >= j),
    (EXPLICIT, lambda b, h, i, j: i + (2**63 - 20) >= j),  # wraps from the 20th row on
    (("fused_strips", None), lambda b, h, i, j: i > j + 100),  # It hides all, so nothing runs.
]  # fmt: skip


@pytest.mark.parametrize(("expected", "mask_mod"), SPELLINGS)
def test_masks_are_recognised_however_they_are_spelled_and_near_misses_are_not(
    expected, mask_mod, monkeypatch
):
    (route, sparse_mode), given = expected, set()
    real = vendor_ops.attention_ops()

    def noting(*args, **options):
        given.add(options["sparse_mode"])
        return real.forward(*args, **options)

    monkeypatch.setattr(eager, "training_ops", lambda device: real._replace(forward=noting))
    with routes_taken() as taken:
        check(NPU.attention(), make_qkv(40, 70, batch=2, dtype=BFLOAT), None, mask_mod)
    assert taken == ([route], [route])
    assert given == {sparse_mode} - {None}


@every_npu_mode
@pytest.mark.parametrize(
    ("lengths", "mask_mod"),
    [
        ((40, 40), causal),
        ((40, 40), lambda b, h, i, j: (i >= j) & (i - j < 9)),
        ((40, 40), lambda b, h, i, j: (i >= j) | (j < 9)),
        ((70, 40), lambda b, h, i, j: i - 30 >= j),
        ((40, 70), lambda b, h, i, j: (j > 30 * h) & (i != 3)),
    ],
    ids=["causal", "window", "prefix", "empty-rows", "per-head"],
)
def test_training_is_fused_with_grouped_heads_and_a_gradient_through_lse(mode, lengths, mask_mod):
    qkv = make_qkv(*lengths, batch=3, heads=4, kv_heads=2, value_depth=24, dtype=BFLOAT)
    check(fused(mode), qkv, lambda s, b, h, i, j: s / 2, mask_mod, enable_gqa=True)


@every_npu_mode
def test_a_draft_models_mask_with_empty_rows(mode):
    anchor = torch.tensor([0, 37, 90, 0])

    def mask_mod(b, h, i, j):
        own_block = (j >= 100) & ((j - 100) // 16 == i // 16)
        return ((j < anchor[i // 16]) | own_block) & (anchor[i // 16] > 0)

    check(fused(mode), make_qkv(64, 164, dtype=torch.float16), None, mask_mod)


@pytest.mark.quick
@in_modes(NPU, GE, NPU_INDUCTOR)
@pytest.mark.parametrize(
    "mask_mod", [causal, lambda b, h, i, j: (j >= 9 * b) & (b != 2)], ids=["causal", "padded"]
)
def test_decoding_minds_the_mask_that_the_inference_op_would_ignore(mode, mask_mod):
    qkv = make_qkv(1, 50, batch=3, heads=4, kv_heads=2, dtype=BFLOAT, grad=False)
    options = {"enable_gqa": True, "mask_mod": mask_mod}
    assert mode.explain(*qkv, **options).exact_route == "fused_decode"
    check(fused(mode), qkv, None, **options)
    _, aux = fused(mode)(*qkv, **options, return_aux=AuxRequest(max_scores=True))
    assert_close(aux.max_scores, reference(*qkv, None, mask_mod)[2])


@in_modes(NPU, GE, NPU_INDUCTOR)
@pytest.mark.parametrize("dtype", [BFLOAT, torch.float16], ids=str)
def test_a_large_bias_is_neither_scaled_nor_rounded_to_16_bits(mode, dtype):
    bias = 300 + torch.randn(2, 200)

    def score_mod(score, b, h, i, j):
        return torch.where(j != 5, 0.5 * (score + bias[h, j]) + (j - i) / 3, -math.inf)

    qkv = make_qkv(200, dtype=dtype)
    assert NPU.explain(*qkv, score_mod).route == "fused"
    check(mode.attention(), qkv, score_mod, causal)


def test_hidden_keys_stay_hidden_beside_the_lowest_bias():
    qkv, lowest = make_qkv(), torch.finfo(torch.float32).min
    out = fused(NPU)(*qkv, lambda s, b, h, i, j: s + lowest, mask_mod=causal)
    assert_close(out, qkv[2].cumsum(2) / torch.arange(1, 9)[:, None])


@may_take_portable
@in_modes(NPU, GE, NPU_INDUCTOR)
@pytest.mark.parametrize(
    "score_mod", [None, lambda s, b, h, i, j: s.tanh()], ids=["fused", "dense"]
)
def test_strips_skip_keys_and_add_up_their_gradients(mode, score_mod, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_EXT_BUDGET_MIB", "0.001")

    def mask_mod(b, h, i, j):
        return ((i - j < 50) & (i - j >= 10) | (j < 5)) & ((i < 128) | (i >= 256))

    check(mode.attention(), make_qkv(400, dtype=BFLOAT), score_mod, mask_mod)
    check(
        mode.attention(),
        make_qkv(400, dtype=BFLOAT),
        score_mod,
        lambda b, h, i, j: (j < 5) | (i - j == 200),
    )


learned = torch.zeros(8, requires_grad=True)
OBSTACLES = [
    ({}, {"score_mod": lambda s, b, h, i, j: s.tanh()}, "nonlinear"),
    ({}, {"score_mod": lambda s, b, h, i, j: s * (h + 1)}, "nonlinear"),
    ({}, {"score_mod": lambda s, b, h, i, j: torch.where(i > j, s, -9.0)}, "nonlinear"),
    ({}, {"score_mod": lambda s, b, h, i, j: s + learned[j]}, "learned"),
    ({}, {"score_mod": lambda s, b, h, i, j: -s}, "scale"),
    ({"dtype": torch.float64}, {}, "dtype"),
    ({"depth": 520}, {}, "size"),
    ({"heads": 257}, {}, "size"),
]


@pytest.mark.parametrize(("inputs", "mods", "cause"), OBSTACLES)
def test_what_the_vendors_op_cannot_do_goes_portable_and_cannot_be_forced(inputs, mods, cause):
    qkv = make_qkv(**inputs)
    explained = NPU.explain(*qkv, **mods)
    assert (explained.route, explained.declined[-1].cause) == ("portable", cause)
    with pytest.warns(UserWarning, match=re.escape(explained.reason)):
        check(NPU.attention(), qkv, **mods)
    with pytest.raises(ValueError, match=f"'fused', which cannot .*{re.escape(explained.reason)}"):
        fused(NPU)(*qkv, **mods)


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("dtype", "score_mod", "cause"),
    [(torch.float32, None, "dtype"), (BFLOAT, lambda s, b, h, i, j: s + j, "bias")],
)
def test_forcing_the_fused_route_under_ge_names_its_own_limits(dtype, score_mod, cause):
    qkv = make_qkv(dtype=dtype)
    declined = GE.explain(*qkv, score_mod).declined[-1]
    assert (NPU.explain(*qkv, score_mod).route, declined.cause) == ("fused", cause)
    with pytest.raises(RuntimeError, match=re.escape(declined.reason)):
        fused(GE)(*qkv, score_mod)


def test_a_route_of_another_device_is_refused():
    with pytest.raises(ValueError, match=r"'cpp', which cannot serve.*tensors are on npu"):
        Mode("cpp", device="npu").attention()(*make_qkv())
    with pytest.raises(ValueError, match=r"'fused', which cannot serve.*tensors are on cpu"):
        Mode("fused").attention()(*make_qkv())


def test_a_frozen_bias_is_fused_while_nothing_records_its_gradient():
    with torch.no_grad():
        assert NPU.explain(*make_qkv(), lambda s, b, h, i, j: s + learned[j]).route == "fused"


@in_modes(NPU, GE, NPU_INDUCTOR)
def test_a_marked_mask_is_trusted_only_while_its_lists_and_mod_are_the_same(mode, npu):
    attend, qkv = mode.compile_in_place(ext.flex_attention), make_qkv(32, dtype=BFLOAT, grad=False)
    block, reach = torch.arange(32) // 16, [0]

    def mask_mod(b, h, i, j):
        return i + reach[0] >= j

    def compare(mask, visible):
        out = attend(*moved(qkv, npu), block_mask=mask)
        assert_close(out.cpu(), reference(*qkv, visible=visible)[0])

    mask = ext.create_block_mask(mask_mod, None, None, 32, 32, npu, 16)
    compare(mask, torch.ones(32, 32).tril().bool())
    reach[0] = 5  # the lists still hide the block above the diagonal
    compare(mask, torch.ones(32, 32).tril(5).bool() & (block[:, None] >= block))
    reach[0], mask.full_kv_num_blocks = 0, torch.zeros_like(mask.full_kv_num_blocks)
    compare(mask, torch.ones(32, 32).tril().bool() & (block[:, None] == block))


def test_eager_sees_lists_that_were_changed_in_place(npu):
    qkv, block = make_qkv(32, grad=False), torch.arange(32) // 16
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            mask = ext.create_block_mask(causal, None, None, 32, 32, npu, 16)
            ext.flex_attention(*moved(qkv, npu), block_mask=mask)
            mask.full_kv_num_blocks.zero_()
            out = ext.flex_attention(*moved(qkv, npu), block_mask=mask)
        visible = torch.ones(32, 32).tril().bool() & (block[:, None] == block)
        assert_close(out.cpu(), reference(*qkv, visible=visible)[0])


@pytest.mark.quick
@may_take_portable
@in_modes(GE, GE_DYNAMIC, NPU_INDUCTOR)
def test_inside_a_graph_an_index_out_of_range_is_clamped(mode):
    qkv, table = make_qkv(), torch.randn(4, requires_grad=True)
    out = mode.attention()(*qkv, lambda s, b, h, i, j: s + table[3 * j - 9])
    places = torch.tensor([0, 0, 1, 0, 3, 3, 3, 3])
    expected = reference(*qkv, lambda s, b, h, i, j: s + table[places[j]])[0]
    assert_close(out, expected)
    assert_same_gradients([out], [expected], [*qkv, table])


@may_take_portable
@in_modes(NPU, GE, NPU_INDUCTOR)
@pytest.mark.parametrize("dtype", [torch.float16, BFLOAT, torch.float32], ids=str)
def test_autocast_casts_the_inputs_but_not_captures_or_lse(mode, dtype):
    other = BFLOAT if dtype is not BFLOAT else torch.float16
    qkv, bias = make_qkv(dtype=other), (1000 + torch.randn(8)).requires_grad_()

    def score_mod(s, b, h, i, j):
        return s + (bias[j] - 1000)

    with torch.autocast("npu", dtype):
        out, lse = mode.attention()(*qkv, score_mod, return_lse=True)
        expected = reference(*(tensor.to(dtype) for tensor in qkv), score_mod)[:2]
        assert (out.dtype, lse.dtype) == (dtype, torch.float32)
        assert_close(out, expected[0])
        assert_close(lse, expected[1])
        assert_same_gradients([out, lse], expected, [*qkv, bias], BFLOAT)


@may_take_portable
@in_modes(NPU, GE, NPU_INDUCTOR)
def test_autocast_nests_and_spares_float64(mode):
    @mode.compile
    def attend(single, double):
        with torch.autocast("npu", torch.float16):
            with torch.autocast("npu", BFLOAT):
                inner = ext.flex_attention(single, single, single)
            with torch.autocast("npu", enabled=False):
                plain = ext.flex_attention(single, single, single)
            outer = ext.flex_attention(single, single, single)
            return inner, plain, outer, ext.flex_attention(double, double, double)

    x = make_qkv(grad=False)[0]
    dtypes = (BFLOAT, torch.float32, torch.float16, torch.float64)
    for out, dtype in zip(attend(x, x.double()), dtypes, strict=True):
        assert out.dtype == dtype
        assert_close(out, reference(*[x.to(dtype)] * 3)[0])


@pytest.mark.compiles
def test_heads_can_be_split_and_merged_around_the_call_under_torchair():
    def layer(attend, x):
        heads = x.view(2, 5, 3, 16).transpose(1, 2)
        return attend(heads, heads, heads)[0].transpose(1, 2).reshape(2, 5, 48)

    x = torch.randn(2, 5, 48, requires_grad=True)
    out = GE.compile(lambda x: layer(functools.partial(ext.flex_attention, return_lse=True), x))(x)
    assert_close(out, layer(reference, x))
    assert_same_gradients([out], [layer(reference, x)], [x])


def test_opcheck_and_export_on_the_device(npu):
    class Attention(torch.nn.Module):
        def forward(self, query, key, value):
            return ext.flex_attention(query, key, value, mask_mod=causal)

    qkv = [t.detach().to(npu).transpose(1, 2).requires_grad_() for t in make_qkv(4, heads=9)]
    program = torch.export.export(Attention(), tuple(qkv))
    (node,) = program.graph.find_nodes(
        op="call_function", target=torch.ops.npu_ext.flex_attention.default
    )
    assert_close(program.module()(*qkv).cpu(), reference(*moved(qkv, "cpu"), None, causal)[0])
    # opcheck's fourth test, of the autograd registration, does not know the device.
    checks = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
    results = torch.library.opcheck(node.target, (*qkv, *node.args[3:]), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}
