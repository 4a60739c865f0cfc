"""Behaviour that users depend on, in every execution mode, against the float64 oracle."""

import math

import pytest
import torch
from harness import (
    AOT_DYNAMIC,
    CPP,
    GE,
    GE_DYNAMIC,
    INDUCTOR,
    INDUCTOR_DYNAMIC,
    MODES,
    NPU,
    NPU_INDUCTOR,
    NPU_PORTABLE,
    PORTABLE,
    TRITON,
    assert_close,
    assert_same_gradients,
    causal,
    check,
    in_modes,
    kernels_used,
    make_qkv,
    may_take_portable,
    routes_taken,
)
from oracle import reference
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

import torch_npu_ext as ext

pytestmark = may_take_portable
# GE's attention op has no float32, so only 16 bits reach the fused routes in every mode.
IN_HALF = [mode._replace(dtype=torch.float16) for mode in (NPU, GE, GE_DYNAMIC, NPU_INDUCTOR)]
every_mode_and_dtype = in_modes(*MODES, *IN_HALF, TRITON)
every_mode = in_modes(*MODES, TRITON)
# It refuses float64, and gradients of captured tensors.
every_mode_but_triton = in_modes(*MODES)
every_mode_and_dtype_but_triton = in_modes(*MODES, *IN_HALF)


@pytest.fixture
def took(mode):
    """Asserts the route of all the test's calls, given those of the NPU for 16-bit inputs."""

    def assert_route(on_npu, under_ge=None, dtype=mode.dtype):
        if mode.route != "auto":
            expected = {mode.route}
        elif mode.device == "cpu":
            expected = {"cpp"}
        elif mode.backend == "torchair":
            expected = {"portable"} if dtype is torch.float32 else {*(under_ge or on_npu).split()}
        else:
            expected = {*on_npu.split()}
        assert {*taken.forward, *taken.backward} == expected

    with routes_taken() as taken:
        yield assert_route


def on_cpp(mode, kinds):
    return kinds if mode.device == "cpu" and mode.route != "portable" else []


@pytest.mark.quick
@every_mode_and_dtype
def test_causal_training_with_a_block_mask_from_torch(mode, took):
    mask = torch_flex.create_block_mask(causal, None, None, 8, 8, "cpu")
    check(mode.attention(), make_qkv(dtype=mode.dtype), None, causal, block_mask=mask)
    took("fused_strips" if mode.backend else "fused_band")  # A graph cannot read the lists.


@every_mode_but_triton
@pytest.mark.parametrize(
    ("dtype", "statistics"), [(torch.bfloat16, torch.float32), (torch.float64, torch.float64)]
)
def test_lse_and_max_scores_are_natural_logs_after_mod_and_mask(mode, took, dtype, statistics):
    def score_mod(score, b, h, i, j):
        return score + (i - j)

    qkv = make_qkv(dtype=dtype, grad=False)
    attend = mode.attention()
    _, aux = attend(*qkv, score_mod, mask_mod=causal, return_aux=AuxRequest(True, True))
    _, lse, max_scores = reference(*qkv, score_mod, causal)
    assert aux.lse.dtype == aux.max_scores.dtype == statistics
    assert_close(aux.lse, lse)
    assert_close(aux.max_scores, max_scores)
    assert attend(*qkv, score_mod, mask_mod=causal, return_aux=AuxRequest())[1] == (None, None)
    took("fused_alibi" if dtype is torch.bfloat16 else "portable", "portable", dtype)


@every_mode_and_dtype
def test_gradient_flows_through_lse_to_attention_sinks(mode, took):
    qkv, sink = make_qkv(dtype=mode.dtype), torch.randn(2, 1, requires_grad=True)
    out, lse = mode.attention()(*qkv, return_lse=True)
    expected_out, expected_lse, _ = reference(*qkv)
    actual = out * torch.sigmoid(lse - sink)[..., None]
    expected = expected_out * torch.sigmoid(expected_lse - sink)[..., None]
    assert_same_gradients([actual], [expected], [*qkv, sink], mode.dtype)
    took("fused_band")


@every_mode_and_dtype
@pytest.mark.parametrize(
    ("mods", "routes"),
    [
        ((None, lambda b, h, i, j: i > j), ["fused_band"]),
        (
            (lambda s, b, h, i, j: torch.where(i > j, s, -math.inf), None),
            ["fused_strips", "portable"],
        ),
    ],
    ids=["mask", "score"],
)
def test_a_row_that_sees_nothing_gives_zeros(mode, took, mods, routes):
    qkv, attend = make_qkv(dtype=mode.dtype), mode.attention()
    out, lse = attend(*qkv, mods[0], return_lse=True, mask_mod=mods[1])
    (grad_query,) = torch.autograd.grad(out.sum() + lse.sum(), qkv[0])
    assert not out[:, :, 0].any()
    assert not grad_query[:, :, 0].any()
    assert (lse[:, :, 0] == -math.inf).all()
    check(attend, qkv, *mods)
    took(*routes)


@every_mode_and_dtype
def test_positions_past_the_end_never_count(mode, took):
    check(
        mode.attention(), make_qkv(129, dtype=mode.dtype), lambda s, b, h, i, j: s + (i - j), causal
    )
    took("fused_alibi", under_ge="portable")


@every_mode_and_dtype
@pytest.mark.parametrize("depth", [31, 4])
def test_odd_head_dims(mode, took, depth):
    check(mode.attention(), make_qkv(depth=depth, dtype=mode.dtype))
    took("fused_band")


@every_mode_and_dtype
def test_grouped_query_decoding_shows_mods_the_query_head(mode, took):
    qkv = make_qkv(1, 200, heads=12, kv_heads=2, dtype=mode.dtype)
    mods = (lambda s, b, h, i, j: s * (h + 1) / 8, lambda b, h, i, j: j > 10 * h)
    check(mode.attention(), qkv, *mods, enable_gqa=True)
    took("portable")


@every_mode
@pytest.mark.parametrize("value_dtype", [torch.bfloat16, torch.float32])
def test_autocast_runs_in_bfloat16(mode, took, value_dtype):
    query, key, value = make_qkv(dtype=mode.dtype)
    qkv = [query, key, value.detach().to(value_dtype).requires_grad_()]
    with torch.autocast(mode.device, torch.bfloat16):
        out = mode.attention()(*qkv)
    rounded = [tensor.bfloat16() for tensor in qkv]
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, mode._replace(backend=None).attention()(*rounded))
    assert_same_gradients([out], [reference(*rounded)[0]], qkv, torch.bfloat16)
    took("fused_band", dtype=torch.bfloat16)


@every_mode_and_dtype
def test_last_dimension_need_not_be_contiguous(mode, took):
    qkv = [
        torch.randn(1, 2, 16, 8, dtype=mode.dtype).mT,
        torch.randn(1, 2, 8, 32, dtype=mode.dtype)[..., ::2],
        torch.randn(16, 8, 2, 1, dtype=mode.dtype).permute(3, 2, 1, 0),
    ]
    check(mode.attention(), [tensor.requires_grad_() for tensor in qkv])
    took("fused_band")


@every_mode_and_dtype
def test_grouped_query_decoding_with_a_mask_for_each_head(mode, took):
    qkv = make_qkv(1, 200, heads=12, kv_heads=2, dtype=mode.dtype)
    check(mode.attention(), qkv, None, lambda b, h, i, j: j > 10 * h, enable_gqa=True)
    took("fused_strips")


@pytest.mark.quick
@every_mode_and_dtype_but_triton
def test_a_learned_table_gets_its_gradient_summed_over_every_use(mode, took):
    table = torch.randn(2, 15, requires_grad=True)

    def score_mod(score, b, h, i, j):
        return score + table[h, i - j + 7]

    check(mode.attention(), make_qkv(batch=2, dtype=mode.dtype), score_mod, learned=[table])
    took("portable")


@every_mode_and_dtype_but_triton
def test_a_scalar_parameter_gets_its_gradient(mode, took):
    temperature = torch.nn.Parameter(torch.tensor(0.7))
    check(
        mode.attention(),
        make_qkv(dtype=mode.dtype),
        lambda s, b, h, i, j: s * temperature,
        learned=[temperature],
    )
    took("portable")


@every_mode_and_dtype
def test_unlisted_blocks_are_hidden_and_full_blocks_skip_the_mask(mode, took):
    ones, diagonal = torch.ones(1, 1, 2, dtype=torch.int32), torch.arange(2).int().view(1, 1, 2, 1)
    block = torch.arange(256) // 128
    same_block = block[:, None] == block
    attend, qkv = mode.attention(), make_qkv(256, dtype=mode.dtype)

    padded = torch.cat([diagonal, 1 - diagonal], -1)
    check(attend, qkv, block_mask=BlockMask.from_kv_blocks(ones, padded), visible=same_block)

    mask = BlockMask.from_kv_blocks(ones, padded, ones, 1 - padded, mask_mod=causal)
    check(attend, qkv, block_mask=mask, visible=same_block.tril() | ~same_block)
    took("fused_strips")


@pytest.mark.quick
@every_mode
def test_a_mask_for_another_length_is_refused_with_both_sizes(mode):
    mask = ext.create_block_mask(causal, None, None, 256, 256)
    # torchair checks while it compiles, and Dynamo wraps what a backend raises.
    error = torch._dynamo.exc.BackendCompilerFailed if mode.backend == "torchair" else ValueError
    with pytest.raises(error, match=r"made for 256 queries and 256 keys.* 100 queries and 100"):
        mode.attention()(*make_qkv(100, dtype=mode.dtype), block_mask=mask)


@every_mode_and_dtype
@pytest.mark.parametrize("block_size", [16, (32, 64)], ids=str)
def test_block_size_does_not_change_the_result(mode, took, block_size):
    mask = ext.create_block_mask(causal, None, None, 70, 70, BLOCK_SIZE=block_size)
    check(mode.attention(), make_qkv(70, dtype=mode.dtype), None, causal, block_mask=mask)
    took("fused_strips" if mode.backend else "fused_band")  # Only masks made on the NPU are marked.


@every_mode_and_dtype
def test_document_masks_of_changing_shapes_share_one_kernel(mode, took):
    def same_document(documents):
        return lambda b, h, i, j: documents[b, i] == documents[b, j]

    @mode.compile
    def attend(query, key, value, documents):
        batch, length = documents.shape
        mask = ext.create_block_mask(same_document(documents), batch, None, length, length)
        return ext.flex_attention(
            query, key, value, None, mask, kernel_options={"route": mode.route}
        )

    with kernels_used() as kernels:
        for batch, length in [(2, 37), (3, 130), (1, 64)]:
            qkv = make_qkv(length, batch=batch, dtype=mode.dtype)
            documents = torch.randint(4, (batch, length)).sort().values
            out, expected = (
                attend(*qkv, documents),
                reference(*qkv, None, same_document(documents))[0],
            )
            assert_close(out, expected)
            assert_same_gradients([out], [expected], qkv)
    assert kernels == on_cpp(mode, ["backward", "forward"])
    took("fused_strips" if mode.backend else "fused_documents")


@pytest.mark.quick
@in_modes(AOT_DYNAMIC, INDUCTOR_DYNAMIC, GE_DYNAMIC)
def test_dynamic_shapes_and_captured_numbers_compile_once(mode, took):
    attend = mode.attention()

    def run(batch, length, offset, slope):
        mods = (lambda s, b, h, i, j: s + slope * (j - i), lambda b, h, i, j: i + offset >= j)
        check(attend, make_qkv(length, length + offset, batch=batch, dtype=mode.dtype), *mods)

    run(3, 37, 5, 0.25)
    with torch.compiler.set_stance("fail_on_recompile"):
        run(4, 130, 9, 0.125)
    took("portable")


@pytest.mark.compiles
@in_modes(CPP, INDUCTOR)
def test_a_dozen_mods_in_one_process_all_run_on_the_kernel(mode):
    qkv = make_qkv(grad=False, dtype=mode.dtype)
    for name in [
        "sin",
        "cos",
        "tanh",
        "erf",
        "abs",
        "neg",
        "exp2",
        "sigmoid",
        "relu",
        "atan",
        "square",
        "sign",
    ]:
        function = getattr(torch, name)

        def score_mod(score, b, h, i, j, function=function):
            return function(score)

        # Dynamo itself stops at 8 versions of a function, loudly under fullgraph.
        with torch._dynamo.config.patch(recompile_limit=16):
            check(mode.attention(), qkv, score_mod)
        assert ext.explain(*qkv, score_mod).route == "cpp"


@every_mode_and_dtype
def test_a_new_closure_uses_its_new_values_without_a_build(mode, took):
    attend, qkv = mode.attention(), make_qkv(dtype=mode.dtype)

    def biased(bias, weight):
        return lambda s, b, h, i, j: s + weight * bias[i, j]

    with kernels_used() as kernels:
        for step in range(3):
            check(attend, qkv, biased(torch.randn(8, 8), 0.5 * step))
    assert kernels == on_cpp(mode, ["backward", "forward"])
    took("fused_strips", under_ge="portable")


@every_mode_and_dtype
def test_short_calls_share_one_kernel(mode, took):
    attend = mode.attention()
    with kernels_used() as kernels:
        for length in (16, 1, 5):
            check(attend, make_qkv(length, grad=False, dtype=mode.dtype), None, causal)
    assert kernels == on_cpp(mode, ["forward"])
    took("fused_band" if mode.dtype is torch.float32 else "fused_band fused_decode")


@in_modes(CPP, PORTABLE, NPU, NPU_PORTABLE, GE, TRITON)
def test_rows_hidden_by_an_additive_mask_keep_the_right_gradient(mode, took):
    # In float32 such a row's scores are all equal, and its lse has lost the log of their count.
    qkv = make_qkv(dtype=mode.dtype)
    out = mode.attention()(*qkv, lambda s, b, h, i, j: s + torch.finfo(torch.float32).min)
    (grad_value,) = torch.autograd.grad(out.sum(), qkv[2])
    assert_close(out, qkv[2].mean(2, keepdim=True).expand_as(out))
    assert_close(grad_value, torch.ones_like(grad_value))
    took("fused_strips", under_ge="portable")
