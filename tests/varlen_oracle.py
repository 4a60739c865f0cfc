"""Ragged batches for varlen_attn, and their results, computed one sequence at a time."""

import itertools
from typing import NamedTuple

import torch
from harness import assert_close, assert_same_gradients, moved
from oracle import reference
from torch.nn.attention.varlen import AuxRequest

import torch_npu_ext as ext

CAUSAL = (-1, 0)
LSE = AuxRequest(lse=True)


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


class Batch(NamedTuple):
    """`lengths` has a pair of queries and keys for each sequence."""

    lengths: list
    arguments: dict

    @property
    def qkv(self):
        return [self.arguments[name] for name in ("query", "key", "value")]

    def keys_of(self, number):
        _, key, value = self.qkv
        count = self.lengths[number][1]
        if (table := self.arguments.get("block_table")) is None:
            start = int(self.arguments["cu_seq_k"][number])
            return key[start : start + count], value[start : start + count]
        pages = table[number, : -(-count // key.shape[1])].long()
        return key[pages].flatten(0, 1)[:count], value[pages].flatten(0, 1)[:count]

    def changed(self, **changes):
        return self._replace(arguments={**self.arguments, **changes})

    def on(self, device):
        return moved(self.arguments, device)


def _common(lengths, heads, depth, dtype, padding):
    queries, keys = [pair[0] for pair in lengths], [pair[1] for pair in lengths]
    return keys, {
        "query": torch.randn(sum(queries) + padding, heads, depth).to(dtype),
        "cu_seq_q": offsets(queries),
        "max_q": max(queries, default=0),
        "max_k": max(keys, default=0),
        "enable_gqa": True,
    }


def packed(
    lengths, *, heads=4, kv_heads=2, depth=16, value_depth=None, dtype=torch.float32, padding=0,
    spare=0, grad=True,
):  # fmt: skip
    """Each sequence has `spare` rows of keys that it does not use."""
    lengths = [pair if isinstance(pair, tuple) else (pair, pair) for pair in lengths]
    keys, arguments = _common(lengths, heads, depth, dtype, padding)
    room = [count + spare for count in keys]
    for name, size in (("key", depth), ("value", value_depth or depth)):
        arguments[name] = torch.randn(sum(room) + padding, kv_heads, size).to(dtype)
    arguments["cu_seq_k"] = offsets(room)
    if spare:
        arguments["seqused_k"] = torch.tensor(keys, dtype=torch.int32)
    batch = Batch(lengths, arguments)
    for tensor in batch.qkv:
        tensor.requires_grad_(grad)
    return batch


def paged(
    lengths, *, heads=4, kv_heads=2, depth=64, value_depth=None, dtype=torch.float32, padding=0,
    page_size=16, unused=torch.nan, pages=None, columns=None,
):  # fmt: skip
    """The pages are shuffled. Rows of no sequence hold `unused`, and spare entries -1."""
    keys, arguments = _common(lengths, heads, depth, dtype, padding)
    needed = [-(-count // page_size) for count in keys]
    pages = pages or sum(needed) + 3
    free = torch.randperm(pages).tolist()
    table = torch.full((len(keys), columns or max(needed, default=0) + 1), -1, dtype=torch.int32)
    for row, count in zip(table, needed, strict=True):
        row[:count] = torch.tensor([free.pop() for _ in range(count)])
    for name, size in (("key", depth), ("value", value_depth or depth)):
        cache = arguments[name] = torch.full(
            (pages, page_size, kv_heads, size), unused, dtype=dtype
        )
        for row, count in zip(table.long(), keys, strict=True):
            at = torch.arange(count)
            cache[row[at // page_size], at % page_size] = torch.randn(count, kv_heads, size).to(
                dtype
            )
    used = torch.tensor(keys, dtype=torch.int32)
    return Batch(lengths, {**arguments, "cu_seq_k": None, "seqused_k": used, "block_table": table})


def expected(batch, score_mod=None, mask_mod=None, window_size=(-1, -1), scale=None, dropout=None):
    """`dropout` is `[T, H, keys of the longest sequence]`, with a factor for each weight."""
    (query, _, value), (before, after) = batch.qkv, window_size
    out = torch.zeros(*query.shape[:2], value.shape[-1], dtype=torch.float64)
    lse = torch.full((query.shape[1], len(query)), -torch.inf, dtype=torch.float64)
    start = 0
    for number, (queries, keys) in enumerate(batch.lengths):
        rows, start = slice(start, start + queries), start + queries
        if not (queries and keys):
            continue

        def visible(b, h, i, j, number=number, offset=keys - queries):
            i = i + offset
            seen = ((i - j <= before) | (before < 0)) & ((j - i <= after) | (after < 0))
            return seen if mask_mod is None else seen & mask_mod(b + number, h, i, j)

        def modified(score, b, h, i, j, number=number, offset=keys - queries):
            return score_mod(score, b + number, h, i + offset, j)

        qkv = [t.transpose(0, 1)[None] for t in (query[rows], *batch.keys_of(number))]
        factors = 1.0 if dropout is None else dropout[rows, :, :keys].transpose(0, 1)
        own_out, own_lse, _ = reference(*qkv, score_mod and modified, visible, scale, None, factors)
        out[rows], lse[:, rows] = own_out[0].transpose(0, 1), own_lse[0]
    return out, lse


def attention(mode):
    def attend(**arguments):
        return ext.varlen_attn(**arguments, return_aux=LSE, kernel_options={"route": mode.route})

    return mode.compile(attend)


def check(attend, batch, learned=(), **options):
    out, lse = results = attend(**batch.arguments, **options)
    right = expected(batch, **options)
    assert out.dtype == batch.qkv[0].dtype
    assert_close(out, right[0])
    assert_close(lse, right[1], out.dtype if out.dtype is torch.float64 else torch.float32)
    leaves = [tensor for tensor in (*batch.qkv, *learned) if tensor.requires_grad]
    if leaves and right[0].requires_grad:
        assert_same_gradients(results, right, leaves, out.dtype)
