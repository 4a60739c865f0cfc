"""Sharded calls, and their comparison with the oracle on the whole tensors. Ranks run this."""

from typing import NamedTuple

import torch
from harness import Mode, assert_close, causal, make_qkv, moved
from oracle import reference
from sharded_ranks import mesh_of
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

import torch_npu_ext as ext

PLACEMENTS = {"r": Replicate(), "b": Shard(0), "h": Shard(1), "s": Shard(2)}


def own_part(tensor, mesh, placements):
    for placement, ranks, place in zip(placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if placement.is_shard():
            parts = tensor.chunk(ranks, placement.dim)
            tensor = parts[place] if place < len(parts) else tensor.narrow(placement.dim, 0, 0)
    return tensor


def spread(tensor, mesh, letters):
    """A leaf with one letter of PLACEMENTS for each dimension of the mesh. No message is sent."""
    placements = [PLACEMENTS[letter] for letter in letters]
    local = own_part(tensor.detach(), mesh, placements).clone().to(mesh.device_type)
    whole = DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())
    return whole.requires_grad_(tensor.requires_grad)


def assert_shard_of(actual, expected, dtype):
    if isinstance(actual, DTensor):
        assert actual.shape == expected.shape
        assert not any(placement.is_partial() for placement in actual.placements)
        expected = own_part(expected, actual.device_mesh, actual.placements)
        actual = actual.to_local()
    assert_close(actual.detach().cpu(), expected.detach(), dtype)


def window(b, h, i, j):
    return (i >= j) & (i - j < 9)


def documents_of(batch, length, size=23):
    ids = (torch.arange(length) + 5 * torch.arange(batch)[:, None]) // size
    return lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (i >= j)


MASKS = {
    None: lambda case: None,
    "causal": lambda case: causal,
    "window": lambda case: window,
    "prefix": lambda case: lambda b, h, i, j: (j < 3) | window(b, h, i, j),
    "documents": lambda case: documents_of(case.batch, case.length),
    "every_index": lambda case: lambda b, h, i, j: (i // 7 + j // 18 + 2 * b + h) % 3 == 0,
    "stripes": lambda case: lambda b, h, i, j: (j % 20 < 2) & (j <= i),
    "late_rows": lambda case: lambda b, h, i, j: i - j >= 50,
}


def odd_lists(case):
    """Lists that say more than their mod: they hide blocks that it shows, and fill others."""
    size = case.block
    rows, columns = (-(-length // size) for length in (case.length, case.keys or case.length))
    states = torch.randint(3, (case.batch, case.heads, rows, columns))
    states[..., -2] = 0
    lists = [
        table
        for state in (1, 2)
        for table in ((states == state).sum(-1), (states != state).argsort(dim=-1, stable=True))
    ]
    lengths = (case.length, case.keys or case.length)
    mask = BlockMask.from_kv_blocks(*(t.int() for t in lists), size, causal, lengths)

    def meaning(b, h, i, j):
        state = states[b, h, i // size, j // size]
        return (state == 2) | (state == 1) & (i >= j)

    return mask, meaning


class Case(NamedTuple):
    """`placed` has the letters of query, and if they differ those of key and of value."""

    placed: str
    mask: str | None = "causal"
    mesh: tuple = (4,)
    batch: int = 2
    heads: int = 4
    kv_heads: int | None = None
    kv_batch: int | None = None
    length: int = 70
    keys: int | None = None
    block: int | None = None  # With a size, the mask is given as a BlockMask.
    bias: str | None = None  # "plain", or the letters of a DTensor.
    balanced: int = 0  # The number of ranks that share the sequence.
    heads_inside: bool = False

    def __str__(self):
        changed = [
            f"{n}={v}" for n, v in self._asdict().items() if v != self._field_defaults.get(n)
        ]
        return "-".join(changed).removeprefix("placed=").replace(" ", "_")


def biased_by(table, slopes):
    return lambda s, b, h, i, j: s + table[b, h, i] * slopes[j]


def check_case(case, mode=None):
    mode = mode or Mode()
    mesh, dtype = mesh_of(mode.device, *case.mesh), mode.dtype
    letters = case.placed.split()
    letters += letters[-1:] * (3 - len(letters))
    sizes = {"batch": case.batch, "heads": case.heads, "kv_heads": case.kv_heads, "dtype": dtype}
    qkv = make_qkv(case.length, case.keys, **sizes, value_depth=32)
    qkv[1:] = [tensor.detach()[: case.kv_batch].requires_grad_() for tensor in qkv[1:]]
    orders = [ext.balanced_order(tensor.shape[2], case.balanced or 1) for tensor in qkv]
    stored = [tensor[:, :, order] for tensor, order in zip(qkv, orders, strict=True)]
    if case.heads_inside:
        stored = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in stored]
    ours = [spread(tensor, mesh, each) for tensor, each in zip(stored, letters, strict=True)]

    if case.mask == "odd_lists":
        block_mask, mask_mod = odd_lists(case)
        options = {"block_mask": moved(block_mask, mode.device)}
    else:
        mask_mod = MASKS[case.mask](case)
        options = {"mask_mod": moved(mask_mod, mode.device)}
        if case.block:
            extents = (case.batch, case.heads, case.length, qkv[1].shape[2])
            made = ext.create_block_mask(options["mask_mod"], *extents, mode.device, case.block)
            options = {"block_mask": made}

    score_mod, learned = None, []
    if case.bias:
        table, slopes = torch.randn(qkv[0].shape[:3]), torch.randn(qkv[1].shape[2])
        learned = [table.requires_grad_(), slopes.requires_grad_()]
        ours += [tensor.detach().to(mode.device).requires_grad_() for tensor in learned]
        ours[3] = ours[3] if case.bias == "plain" else spread(table, mesh, case.bias)
        score_mod, options["score_mod"] = biased_by(*learned), biased_by(*ours[3:])

    def attend(*qkv):
        out, aux = ext.flex_attention(
            *qkv,
            **options,
            enable_gqa=True,
            return_aux=AuxRequest(lse=True, max_scores=True),
            kernel_options={"route": mode.route},
            balanced=bool(case.balanced),
        )
        return out, aux.lse, aux.max_scores

    results = mode.compile_in_place(attend)(*ours[:3])
    expected = [each[:, :, orders[0]] for each in reference(*qkv, score_mod, mask_mod)]
    for actual, right in zip(results, expected, strict=True):
        assert actual.placements == ours[0].placements
        assert_shard_of(actual, right, dtype)
    assert results[0].dtype == dtype
    assert results[0].stride(1) < results[0].stride(2) or not case.heads_inside

    cotangents = [torch.randn(each.shape).to(each.dtype) for each in results[:2]]
    actual = torch.autograd.grad(
        results[:2], ours, [spread(c, mesh, letters[0]) for c in cotangents]
    )
    right = torch.autograd.grad(expected[:2], [*qkv, *learned], [c.double() for c in cotangents])
    right = [*(grad[:, :, order] for grad, order in zip(right, orders, strict=False)), *right[3:]]
    for mine, theirs in zip(actual, right, strict=True):
        assert_shard_of(mine, theirs, dtype)
