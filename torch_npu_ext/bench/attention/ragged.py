"""varlen_attn beside the same work laid out in other ways: paged decoding and packed training."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.attention.flex import flex_attention
from torch_npu_ext.attention.varlen import varlen_attn
from torch_npu_ext.bench.attention.problem import OURS, SDPA, Measurement, Setup, checked_error
from torch_npu_ext.bench.attention.variants import VARIANTS, expected_results
from torch_npu_ext.bench.timing import time_interleaved

# Ours again: on each head's keys in one run, and through flex_attention on each sequence alone.
CONTIGUOUS, ONE_BY_ONE = "contiguous", "one_by_one"
Runner = Callable[[], list[Tensor]]
_sdpa: Callable[..., Tensor] = torch.nn.functional.scaled_dot_product_attention


def unequal_lengths(setup: Setup) -> list[int]:
    """`batch` sequences, evenly from a sixteenth of `length` to all of it, in a mixed order."""
    spread = torch.linspace(max(setup.length // 16, 1), setup.length, setup.batch).int()
    return spread[torch.randperm(setup.batch, generator=torch.Generator().manual_seed(0))].tolist()


def _offsets(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _random(setup: Setup, generator: torch.Generator, rows: int, heads: int) -> Tensor:
    values = torch.randn(rows, heads, setup.head_dim, generator=generator)
    return values.to(getattr(torch, setup.dtype))


def _by_head(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def _expected(
    variant: str, setup: Setup, parts: Sequence[Sequence[Tensor]], backward: bool
) -> list[Tensor]:
    """`parts` has the sequences of the queries, the keys, the values and for backward the grads."""
    results = []
    for tensors in zip(*parts, strict=True):
        query, key, value, *grad = (_by_head(tensor.detach()) for tensor in tensors)
        mods = VARIANTS[variant](setup.heads, key.shape[2], "cpu")
        rows = torch.arange(query.shape[2])
        results.append(
            expected_results(mods, [query, key, value], grad[0] if backward else None, rows)
        )
    return [torch.cat(each, 2)[0].transpose(0, 1) for each in zip(*results, strict=True)]


def _measured(
    name: str,
    phase: str,
    setup: Setup,
    runners: dict[str, Runner],
    results_of: Callable[[str], list[Tensor]],
    expected: list[Tensor],
    rounds: int,
) -> list[Measurement]:
    errors = {
        who: checked_error(who, name, setup.dtype, results_of(who), expected) for who in runners
    }
    timings, threads = time_interleaved(runners, rounds), torch.get_num_threads()
    return [
        Measurement(
            name, phase, who, setup, threads, timings[who], errors[who], "cpp" * (who != SDPA)
        )
        for who in runners
    ]


def measure_paged(name: str, setup: Setup, peers: Sequence[str], rounds: int) -> list[Measurement]:
    """One query for each request. `name` is "pages" and their size."""
    page_size, lengths = int(name.removeprefix("pages")), unequal_lengths(setup)
    generator, kv_heads = torch.Generator().manual_seed(0), setup.key_shape[1]
    query = _random(setup, generator, setup.batch, setup.heads)
    counts = [-(-length // page_size) for length in lengths]
    pages = torch.randperm(sum(counts), generator=generator).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).int()
    caches = [
        _random(setup, generator, sum(counts) * page_size, kv_heads).unflatten(0, (-1, page_size))
        for _ in "kv"
    ]

    def gathered(cache: Tensor, request: int) -> Tensor:
        return cache.index_select(0, pages[request]).flatten(0, 1)[: lengths[request]]

    own = [[gathered(cache, n) for n in range(setup.batch)] for cache in caches]
    runs = [torch.cat(each).transpose(0, 1).contiguous().transpose(0, 1) for each in own]
    expected = _expected("full", setup, [query.split(1), *own], backward=False)
    del own
    ours = functools.partial(
        varlen_attn,
        cu_seq_q=_offsets([1] * setup.batch),
        max_q=1,
        max_k=max(lengths),
        window_size=(-1, 0),
        enable_gqa=True,
    )
    used, offsets = torch.tensor(lengths, dtype=torch.int32), _offsets(lengths)

    def by_sdpa() -> list[Tensor]:
        # It is fastest with each group's heads as the queries of one head.
        folded = query.unflatten(1, (kv_heads, -1))
        outs = [
            _sdpa(folded[n : n + 1], *(_by_head(gathered(cache, n)) for cache in caches))
            for n in range(setup.batch)
        ]
        return [torch.cat(outs).flatten(1, 2)]

    every: dict[str, Runner] = {
        OURS: lambda: [ours(query, *caches, cu_seq_k=None, seqused_k=used, block_table=table)],
        CONTIGUOUS: lambda: [ours(query, *runs, cu_seq_k=offsets)],
        SDPA: by_sdpa,
    }
    runners = {who: every[who] for who in (OURS, *peers)}
    return _measured(name, "paged", setup, runners, lambda who: every[who](), expected, rounds)


def _causal(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return q_idx >= kv_idx


def measure_packed(name: str, setup: Setup, peers: Sequence[str], rounds: int) -> list[Measurement]:
    """Causal training. Each peer has its sequences ready as separate, contiguous tensors."""
    lengths, generator = unequal_lengths(setup), torch.Generator().manual_seed(0)
    heads = (setup.heads, *[setup.key_shape[1]] * 2, setup.heads)
    *qkv, grad_out = tensors = [_random(setup, generator, sum(lengths), n) for n in heads]
    parts = [tensor.split(lengths) for tensor in tensors]
    alone = [
        [_by_head(tensor).contiguous().requires_grad_() for tensor in sequence]
        for sequence in zip(*parts, strict=True)
    ]
    expected, offsets = _expected("causal", setup, parts, backward=True), _offsets(lengths)
    qkv = [tensor.detach().requires_grad_() for tensor in qkv]

    def train(attend: Callable[..., Tensor], *operands: Tensor) -> list[Tensor]:
        out = attend(*operands[:3])
        return [out, *torch.autograd.grad(out, operands[:3], operands[3])]

    def one_by_one(attend: Callable[..., Tensor]) -> Runner:
        return lambda: [result for sequence in alone for result in train(attend, *sequence)]

    def results_of(who: str) -> list[Tensor]:
        flat = every[who]()
        return (
            flat if who == OURS else [torch.cat(flat[n::4], 2)[0].transpose(0, 1) for n in range(4)]
        )

    def packed(query: Tensor, key: Tensor, value: Tensor) -> Any:
        sizes = (offsets, offsets, max(lengths), max(lengths))
        return varlen_attn(query, key, value, *sizes, window_size=(-1, 0), enable_gqa=True)

    every: dict[str, Runner] = {
        OURS: lambda: train(packed, *qkv, grad_out),
        ONE_BY_ONE: one_by_one(
            functools.partial(flex_attention, mask_mod=_causal, enable_gqa=True)
        ),
        SDPA: one_by_one(functools.partial(_sdpa, is_causal=True, enable_gqa=True)),
    }
    runners = {who: every[who] for who in (OURS, *peers)}
    return _measured(name, "packed", setup, runners, results_of, expected, rounds)
