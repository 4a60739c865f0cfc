"""create_block_mask, without the dense mask that torch's version builds on the way."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from torch_npu_ext._warnings import warn_once
from torch_npu_ext.attention.marks import set_mark
from torch_npu_ext.compat.dynamo import CallWithMods, call_traced
from torch_npu_ext.compat.torch_flex import set_dq_write_order
from torch_npu_ext.compat.tracing import has_values, never_compiled
from torch_npu_ext.meta.attention.block_lists import FULL, HIDDEN, LIST_NAMES, PARTIAL, BlockGrid
from torch_npu_ext.meta.attention.block_states import MaskSizes, check_sizes
from torch_npu_ext.meta.attention.captures import check_plain
from torch_npu_ext.meta.attention.hints import Hints, band_code
from torch_npu_ext.mods.bands import band_at_all_lengths
from torch_npu_ext.mods.lowering import lower
from torch_npu_ext.mods.recording import OutsideClosedSet
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.mods.tracer import Mod, trace
from torch_npu_ext.npu import memo
from torch_npu_ext.ops.attention.block_states import block_states
from torch_npu_ext.portable.classify import classify_with
from torch_npu_ext.portable.python.mapped_mod import MappedMod

_LIST_FIELDS = (*LIST_NAMES, "q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices")


def create_block_mask(
    mask_mod: Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """Returns the BlockMask that torch's create_block_mask does, in memory that is per block.

    Pass None for `B` or `H` if the mask does not depend on it. `_compile` has no effect.
    """
    if not callable(mask_mod):
        raise TypeError(
            f"create_block_mask: mask_mod is {type(mask_mod).__name__}. "
            "Pass a function of (b, h, q_idx, kv_idx)."
        )
    block_size = tuple(BLOCK_SIZE) if isinstance(BLOCK_SIZE, (tuple, list)) else (BLOCK_SIZE,) * 2
    if len(block_size) != 2:
        raise ValueError(f"create_block_mask: BLOCK_SIZE is {BLOCK_SIZE}. Pass one or two ints.")
    if isinstance(dq_kv_order, Tensor):
        raise ValueError(
            "create_block_mask: dq_kv_order is a tensor. Pass a bool, or give the tensor to "
            "BlockMask.from_kv_blocks."
        )
    sizes = [1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN, *block_size]
    check_sizes(sizes)
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    like = torch.empty((), device=device)

    if torch.compiler.is_dynamo_compiling():
        states, code = call_traced(_TRACED, None, mask_mod, (like, sizes), like.dtype)
    else:
        states, code = _classify(None, mask_mod, like, sizes)

    partial = states == PARTIAL if separate_full_blocks else states != HIDDEN
    full = states == FULL if separate_full_blocks else None
    by_query: tuple[Tensor | None, ...] = (*_as_lists(partial), *_as_lists(full))
    if like.device.type == "npu" and not torch.compiler.is_compiling():
        by_query = tuple(None if each is None else memo.with_version(each) for each in by_query)
        memo.vouch_for([each for each in by_query if each is not None])
    by_key = (*_as_lists(partial.mT), *_as_lists(None if full is None else full.mT))
    lists: Any = dict(zip(_LIST_FIELDS, (*by_query, *by_key), strict=True))
    mask = BlockMask(seq_lengths=(Q_LEN, KV_LEN), BLOCK_SIZE=block_size, mask_mod=mask_mod, **lists)
    if code.dim() > 1:
        set_mark(mask, ",".join([str(number) for number in code.shape[1:]]))
    if compute_dq_write_order:
        set_dq_write_order(mask, dq_kv_order)
    return mask


def _as_lists(blocks: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """For each row, the count of marked blocks, and all columns with the marked ones first."""
    if blocks is None:
        return None, None
    # Counting places each column, several times faster than a stable sort.
    # On the NPU, contiguous() would ask about sizes that a graph may not know.
    blocks = blocks.clone(memory_format=torch.contiguous_format)
    marked_so_far = blocks.cumsum(-1, dtype=torch.int32)
    counts = blocks.sum(-1, dtype=torch.int32)
    columns = torch.arange(blocks.shape[-1], dtype=torch.int32, device=blocks.device)
    places = torch.where(blocks, marked_so_far - 1, counts[..., None] + columns - marked_so_far)
    return counts, torch.zeros_like(places).scatter(-1, places.long(), columns.expand(places.shape))


@never_compiled
def _classify(
    _score_mod: Any, mask_mod: Mod, like: Tensor, sizes: list[int]
) -> tuple[Tensor, Tensor]:
    """The states, and an empty tensor whose shape is 0 and then the band's code.

    Only tensors come back through Dynamo, and it knows their shapes while it traces.
    """
    try:
        mods, captures = trace(None, mask_mod, torch.float32, like.device)
    except OutsideClosedSet as outside:
        warn_once(
            f"create_block_mask: evaluating the mask with slower ATen tiles, because {outside}, "
            "which is outside the closed set of scalar operations."
        )
    else:
        for tensor in captures.tensors:
            check_plain("a tensor that a mod captures", tensor)
        if like.device.type != "npu":
            return block_states(like, mods, *captures, sizes), like
        code = band_code(band_at_all_lengths(lower(parse(mods)).mask, captures.ints))
        hints = Hints(in_graph=not has_values(like))
        memo.vouch_for(captures.tensors)
        carrier = torch.empty_strided((0, *code), (0,) * (1 + len(code)), device="meta")
        return block_states(like, mods, *captures, sizes, str(hints)), carrier

    named = MaskSizes(*sizes)
    grid = BlockGrid(*map(int, named.grid))
    states = like.new_zeros(
        (named.batches, named.heads, grid.rows, grid.columns), dtype=torch.uint8
    )
    if states.numel():
        with torch.no_grad():
            classify_with(MappedMod("mask_mod", mask_mod).over_tile, grid, states)
    return states, like


_TRACED = CallWithMods("npu_ext_block_states", _classify)
