"""varlen_attn against the oracle, in every mode."""

import random

import pytest
import torch
from harness import (
    AOT,
    CPP,
    GE,
    GE_DYNAMIC,
    INDUCTOR,
    MODES,
    NPU,
    ROUTES,
    every_route,
    in_modes,
    may_take_portable,
)
from varlen_oracle import CAUSAL, LSE, attention, check, packed, paged

import torch_npu_ext as ext

pytestmark = may_take_portable
BFLOAT = torch.bfloat16
# Decoding, speculative tokens, a chunk of prefill, a whole prompt, and three kinds of emptiness.
MIXED = [(1, 150), (4, 37), (0, 20), (40, 170), (19, 19), (0, 0), (3, 0), (5, 2)]
DECODING = [(1, 150), (4, 37), (0, 20), (1, 1), (2, 0), (5, 2)]
SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
SINKS = torch.tensor([3, 0, 1, 9, 2, 4, 0, 1])
OPTIONS = {
    "full": {},
    "causal": {"window_size": CAUSAL, "scale": 0.3},
    "window": {"window_size": (17, 0)},
    "both_sides": {"window_size": (5, 3)},
    "mask": {
        "window_size": CAUSAL,
        "mask_mod": lambda b, h, i, j: (i - j < 9) | (j < SINKS[b]),
    },
    "mask_by_head": {"mask_mod": lambda b, h, i, j: (i + j + h) % 3 > 0},
    "alibi": {"window_size": CAUSAL, "score_mod": lambda s, b, h, i, j: s + SLOPES[h] * (j - i)},
    "soft_cap": {"score_mod": lambda s, b, h, i, j: 2 * torch.tanh(s / 2) + 0.01 * b * i},
}
every_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def pages_for(mode, lengths, **sizes):
    unused = torch.nan if mode.device == "cpu" else 1e4
    return paged(lengths, unused=unused, **sizes)


def dtype_for(mode):
    return torch.float32 if mode.device == "cpu" else torch.float16


@every_route
@every_option
def test_packed_sequences_train(mode, options):
    check(attention(mode), packed(MIXED, padding=3, dtype=dtype_for(mode)), **options)


@every_route
@every_option
@pytest.mark.parametrize("lengths", [MIXED, DECODING], ids=["mixed", "decoding"])
def test_paged_sequences(mode, options, lengths):
    check(attention(mode), pages_for(mode, lengths, padding=2, dtype=dtype_for(mode)), **options)


@in_modes(*(mode for mode in MODES if mode not in ROUTES))
@pytest.mark.parametrize("name", ["window", "mask", "soft_cap"])
@pytest.mark.long_with("soft_cap")
def test_a_graph_gives_the_same_and_follows_new_lengths(mode, name):
    attend, dtype = attention(mode), dtype_for(mode)
    for lengths in (MIXED, MIXED[::-1], DECODING):
        check(attend, packed(lengths, padding=3, dtype=dtype), **OPTIONS[name])
        check(attend, pages_for(mode, lengths, padding=2, dtype=dtype), **OPTIONS[name])


@in_modes(GE_DYNAMIC)
def test_a_symbolic_max_q_may_be_one(mode):
    attend = attention(mode)
    for lengths in ([(1, 30), (1, 9)], [(12, 30), (1, 9)]):
        batch = packed(lengths, dtype=torch.float16, grad=False)
        check(attend, batch, window_size=CAUSAL)


@in_modes(AOT, INDUCTOR)
def test_the_longest_length_may_depend_on_data(mode):
    def attend(max_q, max_k, **arguments):
        longest = arguments["cu_seq_q"].diff().max().item()
        return ext.varlen_attn(**arguments, max_q=longest, max_k=longest, return_aux=LSE)

    check(mode.compile(attend), packed([7, 30]))


@pytest.mark.quick
@in_modes(GE)
def test_pages_under_torchair(mode):
    check(attention(mode), pages_for(mode, MIXED, dtype=BFLOAT), window_size=CAUSAL)


@every_route
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, BFLOAT], ids=str)
def test_every_dtype(mode, dtype):
    check(attention(mode), packed([7, 130, 50], dtype=dtype), window_size=CAUSAL)
    check(attention(mode), pages_for(mode, MIXED, dtype=dtype), window_size=CAUSAL)


@every_route
@pytest.mark.parametrize("page_size", [1, 7, 48, 128, 256])
def test_any_page_size(mode, page_size):
    for lengths in ([(1, 300), (2, 129)], [(1, 300), (70, 129)]):
        batch = pages_for(mode, lengths, page_size=page_size, dtype=dtype_for(mode))
        check(attention(mode), batch, window_size=(200, 0))


@every_route
def test_sequences_share_pages(mode):
    batch = pages_for(mode, [(1, 64), (3, 50), (20, 40)], dtype=dtype_for(mode), pages=11)
    table = batch.arguments["block_table"]
    table[1:, :2] = table[0, :2]
    check(attention(mode), batch, window_size=CAUSAL)


@every_route
def test_latent_attention_reads_its_values_out_of_the_keys(mode):
    batch = pages_for(mode, [(1, 70), (2, 33)], kv_heads=1, depth=576, dtype=dtype_for(mode))
    check(attention(mode), batch.changed(value=batch.qkv[1][..., :512]), window_size=CAUSAL)


@every_route
def test_packed_keys_may_have_unused_rows(mode):
    batch = packed([(3, 9), (20, 20), (1, 140)], spare=5, value_depth=8, dtype=dtype_for(mode))
    check(attention(mode), batch, window_size=CAUSAL)


@every_route
def test_a_learned_bias_gets_its_gradient(mode):
    table = torch.randn(4, 60, requires_grad=True)

    def score_mod(score, b, h, i, j):
        return score + table[h, i - j + 30]

    check(attention(mode), packed([(3, 9), 30, 17]), learned=[table], score_mod=score_mod)


@every_route
def test_mods_look_up_nothing_beyond_a_sequence(mode):
    batch = packed([30, 17], dtype=dtype_for(mode))
    starts, kinds = batch.arguments["cu_seq_k"], torch.arange(47) % 3

    def mask_mod(b, h, i, j):
        return kinds[starts[b] + i] == kinds[starts[b] + j]

    check(attention(mode), batch, mask_mod=mask_mod)


@every_route
@pytest.mark.parametrize("lengths", [[], [(0, 0)], [(0, 5), (0, 3)], [(2, 0), (0, 4)]], ids=str)
@pytest.mark.parametrize("padding", [0, 2])
def test_a_batch_with_no_pairs(mode, lengths, padding):
    batch = packed(lengths, padding=padding, dtype=dtype_for(mode))
    check(attention(mode), batch)
    out, _ = attention(mode)(**batch.arguments)
    assert not any(gradient.any() for gradient in torch.autograd.grad(out.sum(), batch.qkv))
    check(attention(mode), pages_for(mode, lengths, padding=padding, dtype=dtype_for(mode)))


@in_modes(CPP, NPU)
@pytest.mark.parametrize("seed", range(20))
def test_random_batches(mode, seed):
    rng = random.Random(seed)
    torch.set_num_threads(rng.choice([1, 2, 7]))
    longest = rng.choice([1, 4, 120])
    lengths = [
        (rng.randint(0, longest), rng.choice([rng.randint(0, 40), rng.randint(100, 700)]))
        for _ in range(rng.randint(1, 6))
    ]
    kv_heads = rng.choice([1, 2])
    sizes = {
        "heads": kv_heads * rng.choice([1, 3, 8]),
        "kv_heads": kv_heads,
        "depth": rng.choice([20, 64, 64]),
        "padding": rng.choice([0, 3]),
        "dtype": dtype_for(mode),
    }
    window = rng.choice([(-1, -1), CAUSAL, (rng.randint(0, 200), rng.choice([0, 9]))])
    page_size = rng.choice([5, 16, 32, 128])
    check(attention(mode), packed(lengths, **sizes), window_size=window)
    check(
        attention(mode), pages_for(mode, lengths, page_size=page_size, **sizes), window_size=window
    )


def test_keys_before_the_window_may_be_nan():
    batch = paged([(1, 300), (2, 77)])
    right = ext.varlen_attn(**batch.arguments, window_size=(20, 0))
    table = batch.arguments["block_table"].long()
    for row, (queries, keys) in zip(table, batch.lengths, strict=True):
        old = torch.arange(keys - queries - 20)
        for cache in batch.qkv[1:]:
            cache[row[old // 16], old % 16] = torch.nan
    assert torch.equal(ext.varlen_attn(**batch.arguments, window_size=(20, 0)), right)


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_with_one_split_a_requests_bits_do_not_depend_on_its_batch(threads):
    torch.set_num_threads(threads)
    batch = paged([(1, 3000), (100, 900), (3, 600), (1, 40)], heads=4, kv_heads=1)
    options = {"window_size": CAUSAL, "num_splits": 1}
    together, edges = ext.varlen_attn(**batch.arguments, **options), batch.arguments["cu_seq_q"]
    for n in range(4):
        rows = slice(*edges[n : n + 2])
        alone = batch.changed(
            query=batch.qkv[0][rows],
            cu_seq_q=edges[n : n + 2] - edges[n],
            **{name: batch.arguments[name][n : n + 1] for name in ("seqused_k", "block_table")},
        )
        assert torch.equal(ext.varlen_attn(**alone.arguments, **options), together[rows])
