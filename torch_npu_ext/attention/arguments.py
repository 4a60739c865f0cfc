"""Turns flex_attention's Python arguments into the operands of the op. Dynamo traces this file."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

from torch_npu_ext.attention.marks import mark_of
from torch_npu_ext.meta.attention.captures import check_plain
from torch_npu_ext.meta.attention.dropout import check_probability
from torch_npu_ext.meta.attention.flex_attention import check_rank, shares_keys
from torch_npu_ext.mods.tracer import Mod
from torch_npu_ext.ops.attention.pair import autocast_qkv
from torch_npu_ext.ops.attention.routes import AUTO, FLEX

# torch's other options are in capitals, and any may have a prefix.
_TORCH_LOWERCASE_OPTIONS = (
    *("num_warps", "num_stages", "kpack", "matrix_instr_nonkdim", "waves_per_eu"),
    *("num_consumer_groups", "num_buffers_warp_spec"),
)
# float is also a Real, but testing for it first is quicker.
_NUMBER_TYPES = (float, numbers.Real, torch.SymInt, torch.SymFloat)


class Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    block_lists: list[Tensor]
    block_grid: list[int]
    scale: float | None
    route: str
    ignores_row_max: bool
    mark: str
    dropout_p: float

    @property
    def extents(self) -> tuple[int, int, int, int]:
        batches, heads, queries, _ = self.query.shape
        return batches, heads, queries, self.key.shape[2]

    def autocast(self) -> "Operands":
        """As the op's autocast rule would leave them."""
        query, key, value = autocast_qkv(self.query, self.key, self.value)
        return self._replace(query=query, key=key, value=value)


def prepare(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    block_mask: BlockMask | None,
    scale: float | None,
    enable_gqa: bool,
    kernel_options: Mapping[str, Any] | None,
    mask_mod: Mod | None,
    return_aux: AuxRequest | None,
    dropout_p: float,
) -> tuple[Mod | None, Operands]:
    """The mask function, wherever it was given, and the operands."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_plain(name, tensor)
        check_rank(name, tensor)
    check_grouping_and_scale(FLEX, query.shape[1], key.shape[1], enable_gqa, scale)
    check_dropout_p(FLEX, dropout_p)
    lists: list[Tensor] = []
    grid: list[int] = []
    mark = ""
    if block_mask is not None:
        mask_mod, lists, grid = unpacked(block_mask, mask_mod)
        mark = mark_of(block_mask)
    # As in torch, only a masked call may share one batch entry of keys, such as a paged cache.
    if mask_mod is None and shares_keys(query, key):
        raise ValueError(
            f"flex_attention: key has batch size 1 but query has {query.shape[0]}. Make them "
            "equal, or pass a mask, with which a batch may share its keys."
        )
    return mask_mod, Operands(
        query=query,
        key=key,
        value=value,
        block_lists=lists,
        block_grid=grid,
        scale=scale,
        route=route_in(FLEX, kernel_options),
        ignores_row_max=return_aux is None or not return_aux.max_scores,
        mark=mark,
        dropout_p=dropout_p,
    )


def check_grouping_and_scale(
    op: str, heads: int, kv_heads: int, enable_gqa: bool, scale: float | None
) -> None:
    if not enable_gqa and heads != kv_heads:
        raise ValueError(
            f"{op}: query has {heads} heads but key has {kv_heads}. "
            "Pass enable_gqa=True to share each key head among several query heads."
        )
    if scale is not None and not isinstance(scale, _NUMBER_TYPES):
        raise TypeError(
            f"{op}: scale is {type(scale).__name__}. "
            "Pass a float, or multiply by a tensor inside score_mod."
        )


def check_dropout_p(op: str, dropout_p: float) -> None:
    if not isinstance(dropout_p, _NUMBER_TYPES):
        raise TypeError(f"{op}: dropout_p is {type(dropout_p).__name__}. Pass a float.")
    check_probability(op, dropout_p)


def check_outputs_wanted(return_lse: bool, return_aux: AuxRequest | None) -> None:
    if return_aux is not None and not isinstance(return_aux, AuxRequest):
        raise TypeError(
            f"flex_attention: return_aux is {return_aux!r}. Pass an AuxRequest from "
            "torch.nn.attention.flex_attention."
        )
    if return_lse and return_aux is not None:
        raise ValueError(
            "flex_attention: got both return_lse=True and return_aux. "
            "Pass only return_aux=AuxRequest(lse=True)."
        )


def unpacked(block_mask: BlockMask, mask_mod: Mod | None) -> tuple[Mod, list[Tensor], list[int]]:
    if not isinstance(block_mask, BlockMask):
        raise TypeError(
            f"flex_attention: block_mask is {type(block_mask).__name__}. Pass a BlockMask, or a "
            "function as mask_mod=, which may look a tensor up: lambda b, h, i, j: mask[i, j]."
        )
    if mask_mod is not None:
        raise ValueError(
            "flex_attention: got both block_mask and mask_mod. Pass one, and combine the "
            "functions with torch.nn.attention.flex_attention.and_masks."
        )
    lists = [block_mask.kv_num_blocks, block_mask.kv_indices]
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        lists += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
    return block_mask.mask_mod, lists, [*block_mask.seq_lengths, *block_mask.BLOCK_SIZE]


def route_in(op: str, options: Mapping[str, Any] | None) -> str:
    if options is None:
        return AUTO
    if not isinstance(options, Mapping):
        raise TypeError(f"{op}: kernel_options is {options!r}. Pass a dict.")
    for name in options:
        bare = str(name).removeprefix("fwd_").removeprefix("bwd_")
        if name != "route" and not bare.isupper() and bare not in _TORCH_LOWERCASE_OPTIONS:
            raise ValueError(
                f"{op}: kernel_options has the unknown key {name!r}. "
                "Use 'route', or one of torch's options, which are accepted and have no effect."
            )
    return str(options.get("route", AUTO))
