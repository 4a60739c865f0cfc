"""Dtypes, sizes, strides and block lists, on both routes."""

import math

import pytest
import torch
from harness import (
    CPP,
    PORTABLE,
    TRITON,
    assert_close,
    assert_same_gradients,
    causal,
    check,
    every_route,
    every_route_and_ge,
    in_modes,
    make_qkv,
    may_take_portable,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import reference
from torch.nn.attention.flex_attention import BlockMask

import torch_npu_ext as ext

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@may_take_portable
@every_route
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("length", "kv_length"), [(150, 270), (1, 700), (3, 129)])
def test_dtypes(mode, dtype, length, kv_length):
    qkv = make_qkv(length, kv_length, heads=4, kv_heads=2, depth=32, value_depth=24, dtype=dtype)
    bias = torch.randn(4, kv_length).to(dtype).requires_grad_()
    mods = (lambda s, b, h, i, j: s + bias[h, j], lambda b, h, i, j: j <= i + kv_length - length)
    check(mode.attention(), qkv, *mods, learned=[bias], enable_gqa=True, scale=0.2)


def laid_out(tensor, order, step):
    """The same values, with the dimensions stored in `order` and gaps between the elements."""
    stored = tensor.detach().permute(order)
    spread = torch.full((*stored.shape[:3], stored.shape[3] * step), math.nan)[..., ::step]
    return spread.copy_(stored).permute([order.index(dim) for dim in range(4)]).requires_grad_()


@every_route
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_any_sizes_strides_and_block_lists(mode, data):
    check_drawn_sizes_strides_and_block_lists(mode, data)


@in_modes(TRITON)
@pytest.mark.large
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_the_generated_kernels_take_any_sizes_strides_and_block_lists(mode, data):
    check_drawn_sizes_strides_and_block_lists(mode, data)


def check_drawn_sizes_strides_and_block_lists(mode, data):
    def number(low, high):
        return data.draw(st.integers(low, high))

    torch.manual_seed(number(0, 999))
    torch.set_num_threads(data.draw(st.sampled_from([1, 2, 5])))
    batch, kv_heads, group = number(1, 2), number(1, 2), number(1, 3)
    length = data.draw(st.sampled_from([1, 2, 5, 7, 47, 97, 129, 400]))
    kv_length = data.draw(st.sampled_from([1, 9, 127, 128, 129, 600]))
    qkv = make_qkv(
        length, kv_length, batch=batch, heads=kv_heads * group, kv_heads=kv_heads,
        depth=number(1, 70), value_depth=number(1, 70),
    )  # fmt: skip
    qkv = [laid_out(t, data.draw(st.permutations(range(4))), number(1, 2)) for t in qkv]

    q_block, kv_block = (data.draw(st.sampled_from([1, 7, 16, 128, 200])) for _ in range(2))
    leading = (data.draw(st.sampled_from([1, size])) for size in (batch, kv_heads * group))
    states = torch.randint(
        3, (*leading, math.ceil(length / q_block), math.ceil(kv_length / kv_block))
    )
    lists = []
    for state in (1, 2):
        shuffled = (states == state) + torch.rand(states.shape)
        lists += [(states == state).sum(-1).int(), shuffled.argsort(-1, descending=True).int()]
    mask = BlockMask.from_kv_blocks(*lists, (q_block, kv_block), causal, (length, kv_length), False)
    i, j = torch.arange(length)[:, None], torch.arange(kv_length)
    by_pair = states[:, :, i // q_block, j // kv_block]
    visible = (by_pair == 2) | ((by_pair == 1) & (i >= j))
    check(mode.attention(), qkv, block_mask=mask, visible=visible, enable_gqa=True)


@pytest.mark.parametrize("depth", [16, 32, 48, 80, 112, 133])
@pytest.mark.parametrize("block_rows", [6, 1], ids=["prefill", "decode"])
def test_spans_of_keys_begin_and_end_anywhere_in_a_panel(depth, block_rows):
    """Each block of queries sees one run of keys. The depths end in each vector of a panel."""
    kv_block, columns = 10, 27
    runs = torch.combinations(torch.arange(0, columns + 1, 2))
    runs = runs if block_rows > 1 else runs[torch.randperm(len(runs))[:7]]
    indices = (runs[:, :1] + torch.arange(columns)).clamp(max=columns - 1).int()
    counts = (runs[:, 1] - runs[:, 0]).int()
    lengths = (len(runs) * block_rows, columns * kv_block)
    lists = (torch.zeros_like(counts), indices, counts, indices)
    mask = BlockMask.from_kv_blocks(*lists, (block_rows, kv_block), causal, lengths, False)
    first, end = (kv_block * runs).repeat_interleave(block_rows, 0).split(1, dim=1)
    keys = torch.arange(lengths[1])
    qkv = make_qkv(*lengths, heads=1, depth=depth)
    check(CPP.attention(), qkv, block_mask=mask, visible=(first <= keys) & (keys < end))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(("heads", "length"), [(1, 1700), (7, 250), (40, 1)])
def test_strips_cover_every_row_of_the_heads_that_share_keys(threads, heads, length):
    torch.set_num_threads(threads)
    qkv = make_qkv(length, 520, heads=heads, kv_heads=1, grad=False)
    check(CPP.attention(), qkv, None, causal, enable_gqa=True)


@pytest.mark.quick
@may_take_portable
@every_route_and_ge
@pytest.mark.parametrize("empty", ["batch", "heads", "length", "kv_length", "depth", "value_depth"])
def test_empty_dimensions(mode, empty):
    qkv = make_qkv(**{"length": 8, "kv_length": 8, "value_depth": 4, empty: 0})
    bias = torch.randn(8, requires_grad=True)
    out, lse = mode.attention()(*qkv, lambda s, b, h, i, j: s + bias[j], return_lse=True)
    scores = qkv[0].double() @ qkv[1].double().mT / 4 + bias[: qkv[1].shape[2]]
    expected = [scores.softmax(-1) @ qkv[2].double(), scores.logsumexp(-1)]
    assert_close(out, expected[0])
    assert_close(lse, expected[1])
    assert_same_gradients([out, lse], expected, [*qkv, bias])


@every_route_and_ge
def test_a_paged_cache_is_shared_by_the_batch(mode):
    query, (_, key, value) = make_qkv(2, batch=3)[0], make_qkv(kv_length=64)
    owner = torch.tensor([2, 0, 1, 0])

    def mask_mod(b, h, i, j):
        return owner[j // 16] == b

    check(mode.attention(), [query, key, value], None, mask_mod)


@every_route_and_ge
@pytest.mark.parametrize("shape", [(2,), (2, 2), (1, 2, 2)], ids=str)
def test_lists_may_be_int64_and_lack_leading_dimensions(mode, shape):
    counts, indices = torch.ones(shape).long(), torch.tensor([[1], [0]]).expand(*shape, 1)
    mask = BlockMask.from_kv_blocks(counts, indices, None, None, 4, None, (8, 8), False)
    half = torch.arange(8) // 4
    check(mode.attention(), make_qkv(), block_mask=mask, visible=half[:, None] != half)


@in_modes(CPP, PORTABLE)
def test_the_output_keeps_a_layout_with_heads_innermost(mode):
    query = torch.randn(2, 8, 3, 16).transpose(1, 2)
    assert mode.attention()(query, query, query).transpose(1, 2).is_contiguous()


@every_route
def test_nan_reaches_only_the_rows_that_see_it(mode):
    query, key, value = make_qkv(grad=False)
    key[:, :, 5] = math.nan
    out = mode.attention()(query, key, value, mask_mod=causal)
    assert out[:, :, 5:].isnan().all()
    assert_close(out[:, :, :5], reference(query, key, value, None, causal)[0][:, :, :5])


@may_take_portable
@every_route
def test_scores_far_beyond_the_range_of_exp(mode):
    qkv = make_qkv(200, dtype=torch.float64)
    check(mode.attention(), qkv, scale=300.0)


@every_route
@pytest.mark.parametrize("length", [1, 4, 150])
def test_backward_finds_the_weights_of_forward_even_at_huge_scores(mode, length):
    query, key, value = make_qkv(length, 256, heads=4, depth=64)
    out = mode.attention()(1e4 * query, 1e4 * key, value)
    (grad_value,) = torch.autograd.grad(out.sum(), value)
    assert_close(grad_value.sum(2), torch.full((1, 4, 64), float(length)))


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("heads", [1, 6])
def test_a_large_bias_gets_its_gradient_without_a_copy_for_each_thread(threads, heads, monkeypatch):
    monkeypatch.setattr("torch_npu_ext.cpu.route._MAX_BYTES_OF_EXTRA_COPIES", 0)
    torch.set_num_threads(threads)
    bias = torch.randn(heads, 140, 140, requires_grad=True)
    qkv = make_qkv(140, batch=2, heads=6, kv_heads=3)

    def score_mod(score, b, h, i, j):
        return score + bias[h if heads > 1 else 0, i, j]

    check(CPP.attention(), qkv, score_mod, learned=[bias], enable_gqa=True)


@may_take_portable
@every_route
@pytest.mark.parametrize("length", [1, 500])
def test_results_are_bit_identical_from_run_to_run(mode, length):
    torch.set_num_threads(4)
    qkv = make_qkv(length, 1500, heads=3, depth=64)
    table = torch.randn(2000, requires_grad=True)

    def run():
        out = mode.attention()(*qkv, lambda s, b, h, i, j: s + table[i - j])
        return [out, *torch.autograd.grad(out.square().sum(), [*qkv, table])]

    first = run()
    for _ in range(5):
        assert all(map(torch.equal, run(), first))


def test_torchs_own_kernel_options_are_accepted():
    options = {"BLOCK_M": 64, "bwd_BLOCK_M1": 32, "num_warps": 4, "fwd_num_stages": 2}
    qkv = make_qkv(grad=False)
    assert_close(ext.flex_attention(*qkv, kernel_options=options), reference(*qkv)[0])


@pytest.mark.parametrize("queries", [1, 8, 9])  # decoding, and the first that is not
def test_many_small_weights_are_not_lost_behind_a_sink(queries):
    torch.set_num_threads(1)  # more would split the keys, and shorten the sums
    query, key, value = make_qkv(queries, 32768, heads=1, grad=False)
    query[..., 0], key[..., 0], key[:, :, 0, 0] = 1, 0, 68
    check(CPP.attention(), [query, key, value + 3])
