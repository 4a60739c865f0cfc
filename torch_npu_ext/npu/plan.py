"""Decides how a call on `npu` tensors runs. Eager and the GE converter both ask here."""

import functools
import math
from typing import Any, NamedTuple

import torch

from torch_npu_ext._torch_private import known_true
from torch_npu_ext.meta.flex_attention import AttentionCall
from torch_npu_ext.meta.hints import Hints
from torch_npu_ext.mods.affine import Affine, affine_form
from torch_npu_ext.mods.bands import Band, band_code, prove_band
from torch_npu_ext.mods.graph import needed_for
from torch_npu_ext.mods.lowering import LoweredMod
from torch_npu_ext.mods.operations import FLOATS
from torch_npu_ext.npu.block_lists import lists_follow, read_lists
from torch_npu_ext.npu.pairs import Pairs
from torch_npu_ext.npu.target import ANY_DISTANCE, Masking
from torch_npu_ext.portable.tiles import BlockMap

MAX_DEPTH = 512
# The columns that carry the gradient of lse through the vendor's backward (see fused.py).
LSE_COLUMNS = 16
_MAX_HEADS, _MAX_LENGTH, _MAX_BATCH = 256, 1 << 20, 2 << 20
_TOP_LEFT, _BOTTOM_RIGHT, _BAND, _PREFIX = 2, 3, 4, 6
_MASK_NAMES = {
    0: "no mask",
    _TOP_LEFT: "its causal mode",
    _BOTTOM_RIGHT: "its causal mode, aligned to the last key",
    _BAND: "its band mode",
    _PREFIX: "its prefix mode",
}

_prove_for_numbers = functools.lru_cache(maxsize=1024)(
    lambda mask, ints, queries, keys, loaded: prove_band(mask, ints, queries, keys, dict(loaded))
)


class Plan(NamedTuple):
    obstacle: str | None  # why the vendor's fused attention cannot serve the call
    affine: Affine
    bands: list[Band] | None  # proved for mod and lists: one for all batch entries, or for each
    blocks: BlockMap | None  # the lists, if they were read
    sparse: Masking | None  # set if the vendor's op needs no mask or bias from us
    has_empty_rows: bool  # under `sparse`
    decodes: bool  # on the vendor's inference op
    per_head: bool  # whether the mask may differ between heads
    offset: int | None  # keys - queries, if the graph is compiled for one value of it

    def describe(self) -> str:
        op = "npu_fused_infer_attention_score" if self.decodes else "npu_fusion_attention_v3"
        if self.sparse is not None:
            return f"one launch of {op}, with {_MASK_NAMES[self.sparse.sparse_mode]}"
        if self.affine.has_bias:
            return f"{op} in float32, on strips of queries with their bias"
        return f"{op}, on strips of queries with their mask"


def make_plan(call: AttentionCall, hints: Hints, pairs: Pairs, extra_depth: int = 0) -> Plan:
    """In a converter, `call` holds fake tensors and SymInts. `pairs.checked` allows host reads."""
    batches, heads, queries, keys = call.extents
    affine = affine_form(call.program.score, call.captures)
    obstacle = _obstacle(call, hints, affine, pairs.target.is_ge, extra_depth)
    affine = affine or Affine(math.nan, has_bias=True)

    blocks = read_lists(call.lists) if call.lists and pairs.checked else None
    bands = _bands(call, pairs)
    if bands and call.lists:
        if blocks:
            are_implied = lists_follow(blocks, bands)
        else:
            code = band_code(pairs.mask_mod, call.captures.ints)
            are_implied = bool(code) and hints.mark == ",".join(map(str, code))
        bands = bands if are_implied else None

    per_head = _uses_head(pairs.mask_mod) or (
        bands is None
        and call.lists is not None
        and any(t.dim() > 1 and t.shape[-2] != 1 for t in call.lists.tensors[::2])
    )
    depth = call.query.shape[3]
    decodes = bool(
        obstacle is None
        and hints.ignores_row_max
        and known_true(queries == 1)
        and not (affine.has_bias or per_head)
        and call.query.dtype is not torch.float32
        and depth == call.value.shape[3]
        and depth % 16 == 0
        and heads <= 64 * call.key.shape[1]
        and batches <= 65536
        and keys <= 262144
    )
    sparse = None
    if bands and not (obstacle or affine.has_bias):
        sparse = _sparse_mode(bands, batches, queries, keys)
    if decodes and sparse is not None and sparse.sparse_mode:
        sparse = None  # with one query, the inference op ignores its mode
    has_empty_rows = sparse is not None and not all(
        (high is None or known_true(high >= 0))
        and (low is None or known_true(low <= keys - queries))
        for low, high, _ in bands or ()
    )
    offset = _fixed(keys - queries)
    return Plan(obstacle, affine, bands, blocks, sparse, has_empty_rows, decodes, per_head, offset)


def _obstacle(
    call: AttentionCall, hints: Hints, affine: Affine | None, is_ge: bool, extra_depth: int
) -> str | None:
    batches, heads, queries, keys = call.extents
    depth, value_depth, dtype = call.query.shape[3], call.value.shape[3], call.query.dtype
    if affine is None:
        return "score_mod is not the score times a number, plus a bias"
    if hints.learned:
        return "a captured tensor needs a gradient, and the vendor's op gives none for a bias"
    if dtype is torch.float64:
        return "the vendor's op has no float64"
    if is_ge and dtype is torch.float32:
        return "under GE the vendor's op has no float32"
    if is_ge and affine.has_bias:
        return "under GE the vendor's op would round the bias to 16 bits"
    if not 1e-30 < call.scale * affine.slope < 1e30:
        return f"the scores are scaled by {call.scale * affine.slope}, not by a positive number"
    for what, size, limit in (
        ("head_dim", depth, MAX_DEPTH),
        ("value's head_dim", value_depth, MAX_DEPTH - extra_depth),
        ("the head count", heads, _MAX_HEADS),
        ("the batch size", batches, _MAX_BATCH),
        ("the query length", queries, _MAX_LENGTH),
        ("the key length", keys, _MAX_LENGTH),
    ):
        if not 1 <= size <= limit:
            return f"{what} is {int(size)}, and the vendor's op takes 1 to {limit}"
    return None


def _uses_head(mask: LoweredMod | None) -> bool:
    return mask is not None and any(
        mask.nodes[position].op == "head" for position in needed_for(mask.nodes, [mask.result])
    )


def _bands(call: AttentionCall, pairs: Pairs) -> list[Band] | None:
    mask, ints = pairs.mask_mod, tuple(call.captures.ints)
    if mask is None:
        return [Band()]
    queries, keys = call.extents[2:]
    if not all(isinstance(number, int) for number in (*ints, queries, keys)):
        band = prove_band(mask, ints, queries, keys, {})
        return None if band is None else [band]
    # With one query the mask is a single row, which costs less than a wait for the device.
    readings = _read_loads(mask, pairs) if pairs.checked and queries > 1 else [()]
    proofs = [_prove_for_numbers(mask, ints, queries, keys, reading) for reading in readings]
    bands = [band for band in proofs if band is not None]
    if len(bands) < len(proofs):
        return None
    return bands[:1] if len(set(bands)) == 1 else bands


def _read_loads(mask: LoweredMod, pairs: Pairs) -> list[tuple[tuple[int, int], ...]]:
    """For each batch entry, what the mask looks up, if no lookup depends on head, query or key."""
    loads = [position for position, node in enumerate(mask.nodes) if node.op == "load"]
    wanted = [*loads, *(check.failed for check in mask.checks)]
    sources = {mask.nodes[position].op for position in needed_for(mask.nodes, wanted)}
    if not loads or sources & {"head", "q_idx", "kv_idx"}:
        return [()]
    if any(mask.nodes[load].dtype in FLOATS for load in loads):
        return [()]
    batch = pairs.target.arange(0, pairs.extents[0])
    values = pairs.renderer.evaluate(mask.nodes, wanted, {"batch": batch})
    rows = torch.stack([value.long().expand(batch.shape) for value in values], 1).tolist()
    if any(any(row[len(loads) :]) for row in rows):
        return [()]  # a lookup is out of range, and the strips will say where
    return [tuple(zip(loads, row, strict=False)) for row in rows]


def _sparse_mode(bands: list[Band], batches: Any, queries: Any, keys: Any) -> Masking | None:
    """The vendor's mode for these bands. All but the first are aligned to the last key."""
    low, high, prefix = bands[0]
    has_prefix = len(bands) > 1 or prefix is not None
    if not has_prefix and low is None and high is None:
        return Masking()
    if not has_prefix and low is None and known_true(high == 0):
        return Masking(sparse_mode=_TOP_LEFT)
    # The two lengths of self-attention may be separate symbols. Comparing them adds a guard.
    offset = 0 if queries == keys else keys - queries
    if has_prefix:
        prefixes = [_prefix_length(band, offset, keys) for band in bands]
        is_allowed = known_true(offset >= 0) and None not in prefixes and batches <= 32
        return Masking(sparse_mode=_PREFIX, prefixes=prefixes) if is_allowed else None
    if low is None and known_true(high == offset):
        return Masking(sparse_mode=_BOTTOM_RIGHT, next_tokens=0)
    before = ANY_DISTANCE if low is None else _fixed(offset - low)
    after = ANY_DISTANCE if high is None else _fixed(high - offset)
    if before is None or after is None or before + after < 0:
        return None
    # The vendor refuses a band that holds no pair.
    if not (known_true(before > -queries) and known_true(after > -keys)):
        return None
    return Masking(None, _BAND, min(before, ANY_DISTANCE), min(after, ANY_DISTANCE))


def _prefix_length(band: Band, offset: Any, keys: Any) -> Any:
    if band.low is not None:
        return None
    if band.high is None:
        return _fixed(keys)
    prefix = _fixed(offset if band.prefix is None else band.prefix)
    fits = prefix is not None and known_true(band.high == offset) and offset <= prefix <= keys
    return prefix if fits else None


def _fixed(number: Any) -> int | None:
    """GE takes these as attributes. Fixing a symbol would compile the graph for each value."""
    return int(number) if isinstance(number, int) or number.node.expr.is_number else None
