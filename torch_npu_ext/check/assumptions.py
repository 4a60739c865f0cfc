"""What the fused routes assume of the vendor's ops. Only hardware can confirm any of it.

The simulator was written from the same documents as the routes, so there these hold by design.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.check import reference, sequence_ops, vendor_ops
from torch_npu_ext.check.outcome import Check
from torch_npu_ext.check.reference import Comparison
from torch_npu_ext.check.sequence_ops import Sequences
from torch_npu_ext.check.vendor_ops import (
    Probe,
    backward_from_lse,
    both_ways,
    forward,
    gradient_of_lse,
    inference,
    statistics,
)
from torch_npu_ext.npu.targets.interface import ANY_DISTANCE, BAND, BOTTOM_RIGHT, TOP_LEFT
from torch_npu_ext.npu.vendor_attention import MAX_DEPTH

_PLAIN = Probe()
_BATCH, _HEADS, _QUERIES, _KEYS = _PLAIN.extents
_TALL = Probe(queries=_KEYS, keys=_QUERIES)
_LONG = Probe(batch=1, heads=1, kv_heads=1, queries=2100, keys=2100)
_DECODE = Probe(queries=1)
_CORRECT_EMPTY_ROWS = {"inner_precise": 2}


def _scattered(batches: int, heads: int) -> dict[str, Any]:
    """A mask without a band, that differs between the planes that it has."""

    def visible(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (q_idx + kv_idx + b % batches + 2 * (h % heads)) % 5 < 2

    return {"visible": visible, "mask_planes": (batches, heads)}


def _masked(batches: int, heads: int, **changes: Any) -> Probe:
    return Probe(**_scattered(batches, heads), options=_CORRECT_EMPTY_ROWS, **changes)


def _biased(batches: int) -> Probe:
    def bias(probe: Probe) -> Tensor:
        return 4 * reference.random_tensors(torch.float32, (batches, *probe.extents[1:]))[0]

    return Probe(torch.float32, bias=bias)


def _lowest_bias(probe: Probe) -> Tensor:
    """As the route builds it: hidden pairs have the bias 0."""
    assert probe.visible is not None
    lowest = torch.tensor(torch.finfo(torch.float32).min).nextafter(torch.tensor(0.0))
    return lowest.where(probe.visible(*reference.indices(probe.extents)), 0)


def _band(probe: Probe, mode: int, before: int = ANY_DISTANCE, after: int = 0) -> Probe:
    offset = 0 if mode == 2 else probe.keys - probe.queries
    has_empty_rows = offset + after < 0 or before < 0
    options = {
        "sparse_mode": mode,
        "pre_tockens": before,
        "next_tockens": ANY_DISTANCE if mode == 2 else after,
        **(_CORRECT_EMPTY_ROWS if has_empty_rows else {}),
    }

    def visible(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        distance = kv_idx - q_idx - offset
        return (-before <= distance) & (distance <= after)

    return replace(probe, visible=visible, options=options)


def _prefix(*lengths: int) -> Probe:
    return Probe(
        visible=lambda b, h, i, j: (j <= i + _KEYS - _QUERIES) | (j < torch.tensor(lengths)[b]),
        options={"sparse_mode": 6, "prefix": lengths},
    )


def _as_view(tensor: Tensor) -> Tensor:
    """As a model and a strip leave it: heads next to the depth, and rows out of a longer tensor."""
    longer = torch.cat([tensor, tensor], 2).transpose(1, 2).contiguous().to("npu")
    return longer.transpose(1, 2).narrow(2, tensor.shape[2], tensor.shape[2])


_EMPTY_ROWS = Probe(visible=lambda b, h, i, j: (i % 7 > 0) & (j > 3), options=_CORRECT_EMPTY_ROWS)
_LOWEST = _masked(1, 1, dtype=torch.float32, scale=1.0, bias=_lowest_bias)
_EMPTY_DECODE = replace(_DECODE, visible=lambda b, h, i, j: j < 90 * b, mask_planes=(_BATCH, 1))
_DEEP_DECODE = _masked(_BATCH, 1, queries=1, depth=256, value_depth=256, scale=0.06)
_LONG_DECODE = replace(_EMPTY_DECODE, keys=2100, visible=lambda b, h, i, j: j < 600 + 500 * b)

# What is assumed, how it is tried, and on what.
ASSUMPTIONS: tuple[tuple[str, Callable[[Probe], list[Comparison]], Probe], ...] = (
    ("FA and its grad exist, in float16", both_ways, _PLAIN),
    ("FA and its grad exist, in bfloat16", both_ways, Probe(torch.bfloat16)),
    ("FA and its grad exist, in float32", both_ways, Probe(torch.float32)),
    ("FA: softmax_max is the scaled row maximum, softmax_sum its sum", statistics, _masked(1, 1)),
    ("FA: the statistics include pse", statistics, _biased(1)),
    ("FA: pse [1,N,Sq,Skv] is added before the scale", both_ways, _biased(1)),
    ("FA: pse [B,N,Sq,Skv] is added before the scale", both_ways, _biased(_BATCH)),
    ("FA: a bias just above the lowest float32 beats a hidden pair", both_ways, _LOWEST),
    ("FA: mask [1,1,Sq,Skv], where True hides", both_ways, _masked(1, 1)),
    ("FA: mask [B,1,Sq,Skv]", both_ways, _masked(_BATCH, 1)),
    ("FA: mask [B,N,Sq,Skv]", both_ways, _masked(_BATCH, _HEADS)),
    ("FA: mode 2 is causal from the first key", both_ways, _band(_PLAIN, 2)),
    ("FA: mode 2 with Sq > Skv", both_ways, _band(_TALL, 2)),
    ("FA: mode 3 is causal from the last key", both_ways, _band(_PLAIN, 3)),
    ("FA: mode 3 with Sq > Skv", both_ways, _band(_TALL, 3)),
    ("FA: mode 4 is a band that includes both ends", both_ways, _band(_PLAIN, 4, 9, 4)),
    ("FA: mode 4 with a negative next_tockens", both_ways, _band(_PLAIN, 4, 80, -64)),
    ("FA: mode 4 with a negative pre_tockens", both_ways, _band(_PLAIN, 4, -3, 20)),
    ("FA: mode 4 with one side as long as the keys", both_ways, _band(_PLAIN, 4, 9, _KEYS)),
    ("FA: mode 4 with Sq > Skv", both_ways, _band(_TALL, 4, 9, 4)),
    ("FA: mode 6 takes a prefix for each batch entry", both_ways, _prefix(70, 101)),
    ("FA: mode 6 at both ends of its range", both_ways, _prefix(_KEYS - _QUERIES, _KEYS)),
    ("FA: the compressed mask serves lengths above its own", both_ways, _band(_LONG, 2)),
    ("FA: with inner_precise=2 an empty row harms no other", forward, _EMPTY_ROWS),
    ("FA grad: an empty row with max 0, sum 1, dy 0 gives nothing", both_ways, _EMPTY_ROWS),
    ("FA grad: attention_in is used as given", gradient_of_lse, _PLAIN),
    ("FA grad: max = lse with sum = 1 gives the same weights", backward_from_lse, _DECODE),
    ("FA: Dv < D", both_ways, Probe(value_depth=16)),
    ("FA: D = 192 with Dv = 128", both_ways, Probe(depth=192, value_depth=128, scale=0.07)),
    (
        "FA: D = 200, which its wrapper pads",
        both_ways,
        Probe(depth=200, value_depth=200, scale=0.07),
    ),
    ("FA: an odd D in 16 bits", both_ways, Probe(depth=7, value_depth=7)),
    ("FA: D = 4 in float32", both_ways, Probe(torch.float32, depth=4, value_depth=4)),
    (f"FA: D = {MAX_DEPTH}", both_ways, Probe(depth=MAX_DEPTH, value_depth=MAX_DEPTH, scale=0.05)),
    ("FA: GQA, with neighbouring heads in one group", both_ways, Probe(kv_heads=2)),
    ("FA: Sq = 1 honours a mask", both_ways, _masked(_BATCH, 1, queries=1)),
    ("FA: Sq = 1 honours mode 4", both_ways, _band(_DECODE, 4, 9)),
    ("FA: operands may be strided views", both_ways, Probe(to_device=_as_view)),
    ("FIA at Sq = 1 gives a natural-log lse, in float16", inference, _DECODE),
    (
        "FIA at Sq = 1 gives a natural-log lse, in bfloat16",
        inference,
        Probe(torch.bfloat16, queries=1),
    ),
    ("FIA at Sq = 1 honours a mask [B,1,1,Skv]", inference, _masked(_BATCH, 1, queries=1)),
    ("FIA at Sq = 1 takes that mask for ungrouped heads of D = 256", inference, _DEEP_DECODE),
    ("FIA at Sq = 1 honours that mask beyond key 1,024", inference, _LONG_DECODE),
    ("FIA at Sq = 1: an empty row harms no other", inference, _EMPTY_DECODE),
    ("FIA at Sq = 1: GQA", inference, replace(_DECODE, kv_heads=2)),
)

_SLOPES = (0.5, 0.125, 0.0, -0.0625)
_BATCHED = Sequences((75, 75), (75, 75), slopes=_SLOPES, is_packed=False)
_UNEQUAL = Sequences((40, 1, 139), (75, 20, 139))
OF_SEQUENCES = (
    ("FA TND: no mask, and statistics that are [N,L,8] for each sequence", _UNEQUAL),
    ("FA TND: mode 2 with Lq > Lkv", Sequences((75, 139), (40, 139), TOP_LEFT)),
    ("FA TND: mode 3", _UNEQUAL._replace(sparse_mode=BOTTOM_RIGHT)),
    ("FA TND: mode 4", _UNEQUAL._replace(sparse_mode=BAND)),
    ("FA TND: keys without queries harm no others", Sequences((75, 0, 9), (40, 35, 9), TOP_LEFT)),
    ("FA v2: float32 slopes [N] times abs(i - j), with a mask", _BATCHED),
    ("FA v2: slopes with mode 2", _BATCHED._replace(sparse_mode=TOP_LEFT)),
    (
        "FA v2: slopes [B,N] with mode 4",
        _BATCHED._replace(sparse_mode=BAND, slopes=(_SLOPES, _SLOPES[::-1])),
    ),
    ("FA v2: slopes in TND, with mode 3", Sequences(sparse_mode=BOTTOM_RIGHT, slopes=_SLOPES)),
)


def checks() -> Iterator[Check]:
    yield Check("float32 keeps -inf, for rows that see nothing", vendor_ops.infinities)
    yield Check("stream_id tells streams apart", vendor_ops.stream_ids)
    yield Check("fmod, pow and the shifts are exact in int32", vendor_ops.int32_arithmetic)
    for name, compare, probe in ASSUMPTIONS:
        yield Check(name, functools.partial(compare, probe))
    for name, sequences in OF_SEQUENCES:
        yield Check(name, functools.partial(sequence_ops.both_ways, sequences))
