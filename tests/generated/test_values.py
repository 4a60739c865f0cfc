"""The generated kernels against the oracle, through Triton's interpreter."""

import pytest
import torch
import varlen_oracle as varlen
from harness import (
    NPU_INDUCTOR,
    TRITON,
    assert_close,
    assert_same_gradients,
    causal,
    check,
    in_modes,
    make_qkv,
    moved,
)
from oracle import reference
from torch.nn.attention.flex_attention import AuxRequest
from triton_variants import VARIANTS, alibi, documents, soft_cap

import torch_npu_ext as ext
from torch_npu_ext import sim
from torch_npu_ext.meta.attention import varlen as meta
from torch_npu_ext.meta.attention.flex_attention import Results
from torch_npu_ext.triton.spec import FORWARD, GRAD_KEYS, GRAD_QUERY, ROW_TERMS

attend = TRITON.attention()
COMPILED = NPU_INDUCTOR._replace(route="triton")
MIXED = [(1, 150), (4, 37), (0, 20), (70, 100), (0, 0), (3, 0), (5, 2)]
SINKS = torch.tensor([3, 0, 1, 9, 2, 4, 0])


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(variant):
    check(attend, make_qkv(90, 140, dtype=torch.bfloat16), *VARIANTS[variant])


@pytest.mark.parametrize(
    ("dtype", "depth", "value_depth", "length"),
    [
        (torch.float16, 256, 128, 40),
        (torch.bfloat16, 192, 256, 33),
        (torch.float32, 1, 80, 65),
        (torch.float32, 64, 64, 128),
    ],
)
def test_dtypes_and_head_dims_in_groups(dtype, depth, value_depth, length):
    qkv = make_qkv(length, kv_heads=1, depth=depth, value_depth=value_depth, dtype=dtype)
    check(attend, qkv, soft_cap, causal, enable_gqa=True)


def test_max_scores_come_after_the_mod_and_the_mask():
    qkv = make_qkv(70, grad=False)
    _, aux = attend(*qkv, alibi, mask_mod=causal, return_aux=AuxRequest(True, True))
    assert_close(aux.max_scores, reference(*qkv, alibi, causal)[2])


def test_shared_keys_get_the_sum_over_the_batch():
    query, (_, key, value) = make_qkv(20, batch=2)[0], make_qkv(70, kv_heads=1)
    check(attend, [query, key, value], soft_cap, documents, enable_gqa=True)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("trained", "kernels"),
    [([0], [GRAD_QUERY]), ([2], [GRAD_KEYS]), ([0, 1, 2], [GRAD_QUERY, GRAD_KEYS])],
)
def test_only_the_wanted_gradients_are_launched(trained, kernels):
    qkv = [tensor.requires_grad_(n in trained) for n, tensor in enumerate(make_qkv(grad=False))]
    with sim.counters() as counted:
        actual, expected = attend(*qkv, soft_cap), reference(*qkv, soft_cap)[0]
        assert_same_gradients([actual], [expected], [qkv[n] for n in trained])
    launched = {name: n for name, n in counted.launches.items() if name.startswith("triton::")}
    assert launched == {f"triton::{name}": 1 for name in (FORWARD, ROW_TERMS, *kernels)}


@in_modes(COMPILED, COMPILED._replace(dynamic=True))
@pytest.mark.parametrize("has_lists", [False, True])
def test_inductor(mode, has_lists):
    compiled = mode.attention()
    for length in (70, 90)[: 1 + mode.dynamic]:
        lists = ext.create_block_mask(documents, 1, None, length, length, "cpu", BLOCK_SIZE=32)
        masking = {"block_mask": lists} if has_lists else {}
        check(compiled, make_qkv(length, heads=1), soft_cap, documents, **masking)


@pytest.mark.parametrize(
    ("mods", "error", "message"),
    [
        (
            {"score_mod": lambda s, b, h, i, j: s + SINKS[j], "mask_mod": causal},
            IndexError,
            r"score_mod reads index 7 .* at b=0, h=0, q_idx=7, kv_idx=7",
        ),
        ({"score_mod": lambda s, b, h, i, j: s + SINKS[-9 * h]}, IndexError, "index -9"),
        ({"score_mod": lambda s, b, h, i, j: s + SINKS[:0][j]}, IndexError, r"shape \(0,\)"),
        ({"mask_mod": lambda b, h, i, j: SINKS[j + 1] > i}, IndexError, "mask_mod reads index 7"),
        ({"mask_mod": lambda b, h, i, j: i % j == 0}, ZeroDivisionError, "by 0 at.*kv_idx=0"),
    ],
)
def test_a_fault_at_a_visible_position_raises(mods, error, message):
    with pytest.raises(error, match=message):
        attend(*make_qkv(), **mods)


def test_hidden_positions_and_padding_never_fault():
    def score_mod(s, b, h, i, j):
        return s + SINKS[j] * torch.log(7 - j) + 50 // (7 - j) / 10

    query, key, value = make_qkv(37, 45, grad=False)
    out = attend(query, key, value, score_mod, mask_mod=lambda b, h, i, j: (SINKS[j] > 0) & (j < 7))
    cropped = (query, key[:, :, :7], value[:, :, :7])
    assert_close(out, reference(*cropped, score_mod, lambda b, h, i, j: SINKS[j] > 0)[0])


VARLEN_OPTIONS = {
    "window": {"window_size": (17, 2), "score_mod": soft_cap},
    "mods": {
        "mask_mod": lambda b, h, i, j: (i - j < 9) | (j < SINKS[b]),
        "score_mod": lambda s, b, h, i, j: s + 0.1 * h * (j - i).abs() + 0.01 * b * i,
    },
}


@pytest.mark.parametrize("options", VARLEN_OPTIONS.values(), ids=VARLEN_OPTIONS)
def test_packed_sequences_train(options):
    batch = varlen.packed(MIXED, heads=2, kv_heads=1, padding=3, spare=2)
    varlen.check(varlen.attention(TRITON), batch, **options)
    plain = varlen.packed(MIXED[1:3], heads=1, kv_heads=1, dtype=torch.bfloat16)
    varlen.check(varlen.attention(TRITON), plain, **options)


@pytest.mark.parametrize("options", VARLEN_OPTIONS.values(), ids=VARLEN_OPTIONS)
@pytest.mark.parametrize(("page_size", "depth"), [(128, 64), (48, 24), (7, 16), (1, 24)])
def test_pages_are_read_in_place_and_unused_rows_may_hold_nan(options, page_size, depth):
    sizes = {"heads": 2, "kv_heads": 1, "depth": depth, "page_size": page_size, "padding": 2}
    varlen.check(varlen.attention(TRITON), varlen.paged(MIXED, **sizes), **options)


@in_modes(COMPILED)
def test_a_compiled_decoding_step_reads_nothing(mode):
    compiled = varlen.attention(mode)
    for lengths in ([(1, 70), (3, 9)], [(3, 5), (1, 70)]):
        batch = varlen.paged(lengths, heads=2, pages=9)
        varlen.check(compiled, batch, **VARLEN_OPTIONS["window"])
    arguments = batch.on("npu") | VARLEN_OPTIONS["window"]
    step = mode.compile_in_place(
        lambda: ext.varlen_attn(**arguments, kernel_options={"route": "triton"})
    )
    step()
    with sim.counters() as counted:
        step()
    assert (counted.host_reads, counted.launches) == (0, {f"triton::{FORWARD}": 1})


def test_a_fault_names_the_sequence_and_its_own_positions():
    batch = varlen.packed([(2, 3), (0, 4), (2, 9)], heads=2, grad=False)
    with pytest.raises(IndexError, match=r"varlen_attn: .* at b=2, h=0, q_idx=7, kv_idx=0"):
        varlen.attention(TRITON)(**batch.arguments, score_mod=lambda s, b, h, i, j: s + SINKS[i])


@pytest.mark.parametrize("forced", [False, True])
def test_an_aclgraph_follows_new_lengths_after_a_warm_up(monkeypatch, forced):
    monkeypatch.setenv("TORCH_NPU_EXT_TRITON", "1")
    options = {"window_size": varlen.CAUSAL, "score_mod": soft_cap}
    route = {"kernel_options": {"route": "triton"}} if forced else {}
    first, second = (
        varlen.paged(lengths, heads=2, pages=9, columns=6).changed(max_q=3, max_k=90)
        for lengths in ([(1, 70), (3, 9)], [(3, 5), (1, 88)])
    )
    arguments = first.on("npu")
    ext.varlen_attn(**arguments, **options, **route)
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        out = ext.varlen_attn(**arguments, **options, **route)
    for name, value in moved(second.arguments, "npu").items():
        if isinstance(value, torch.Tensor):
            arguments[name].copy_(value)
    graph.replay()
    assert_close(out.cpu(), varlen.expected(second, **options)[0])


@in_modes(COMPILED)
def test_a_graph_writes_every_row_whatever_its_unchecked_offsets_are(mode, monkeypatch):
    batch, empty = varlen.paged([(4, 20), (5, 9)], heads=2), meta.empty_results
    compiled = varlen.attention(mode)
    compiled(**batch.arguments)
    monkeypatch.setattr(
        meta, "empty_results", lambda args: Results(*(t.fill_(torch.nan) for t in empty(args)))
    )
    for offsets in ([3, 6, 9], [0, 9, 9], [0, 7, 2]):
        results = compiled(**batch.changed(cu_seq_q=torch.tensor(offsets).int()).arguments)
        assert not any(result.isnan().any() for result in results)
