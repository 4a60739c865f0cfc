"""flex_attention: records the mods and calls the op."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from torch_npu_ext.attention.arguments import Operands, check_outputs_wanted, prepare
from torch_npu_ext.attention.dropout import draw_seed, seeded
from torch_npu_ext.attention.layout import in_order_of
from torch_npu_ext.attention.op_call import call_eagerly, with_mods
from torch_npu_ext.attention.repeats import attend_again
from torch_npu_ext.attention.sharded import call as sharded_call
from torch_npu_ext.compat.dispatcher import is_dtensor
from torch_npu_ext.compat.dynamo import CallWithMods, call_traced
from torch_npu_ext.compat.tracing import never_compiled
from torch_npu_ext.meta.attention import flex_attention as meta
from torch_npu_ext.meta.attention.arguments import Arguments, is_on_npu
from torch_npu_ext.meta.attention.block_lists import check_list_shapes, fitted_lists
from torch_npu_ext.meta.attention.dropout import Dropout
from torch_npu_ext.meta.attention.routes import Plan, has_no_pairs, python_mod_feature
from torch_npu_ext.mods.recording import OutsideClosedSet
from torch_npu_ext.mods.tracer import Mod, trace
from torch_npu_ext.npu import memo
from torch_npu_ext.npu.chips import check_float8
from torch_npu_ext.ops.attention.routes import FLEX, Choice, choose
from torch_npu_ext.portable.python import attention as python_attention
from torch_npu_ext.portable.python.attention import PythonCall


@overload
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = ...,
    block_mask: BlockMask | None = ...,
    scale: float | None = ...,
    enable_gqa: bool = ...,
    return_lse: Literal[False] = ...,
    kernel_options: Mapping[str, Any] | None = ...,
    *,
    return_aux: None = ...,
    mask_mod: Mod | None = ...,
    dropout_p: float = ...,
    balanced: bool = ...,
) -> Tensor: ...
@overload
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = ...,
    block_mask: BlockMask | None = ...,
    scale: float | None = ...,
    enable_gqa: bool = ...,
    return_lse: bool = ...,
    kernel_options: Mapping[str, Any] | None = ...,
    *,
    return_aux: AuxRequest | None = ...,
    mask_mod: Mod | None = ...,
    dropout_p: float = ...,
    balanced: bool = ...,
) -> Any: ...
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
    mask_mod: Mod | None = None,
    dropout_p: float = 0.0,
    balanced: bool = False,
) -> Any:
    """Computes softmax(score_mod(query @ key.T * scale)) @ value over the visible keys.

    The arguments are those of torch's flex_attention, plus the last three. If `query`, `key` and
    `value` are DTensors, every rank of their mesh must make the call. Mods and a BlockMask then
    speak of the whole tensors, and the results have the query's placements.

    Args:
        query: `[B, H, Sq, D]`.
        key: `[B, Hkv, Skv, D]`.
        value: `[B, Hkv, Skv, Dv]`.
        score_mod: `(score, b, h, q_idx, kv_idx) -> score`, on 0-dim tensors.
        block_mask: Unlisted blocks are hidden, and full blocks skip its mask_mod.
        scale: `1 / sqrt(D)` by default.
        enable_gqa: Lets `H` be a multiple of `Hkv`.
        return_lse: Returns `(out, lse)`.
        kernel_options: `{"route": name}` forces a route, such as "fused" or "portable".
        return_aux: Returns `(out, AuxOutput)`.
        mask_mod: `(b, h, q_idx, kv_idx) -> bool`, true where visible. In place of `block_mask`.
        dropout_p: The probability of dropping a weight after the softmax. `lse` ignores it.
        balanced: The DTensors hold their tokens in `balanced_order`, for as many ranks as share
            the sequence. Mods and a BlockMask still get the true positions.

    Returns:
        `[B, H, Sq, Dv]`. `lse` and `max_scores` are `[B, H, Sq]` in float32 (float64 for
        float64 inputs) and in natural log. A row that sees nothing has output 0 and lse -inf.
    """
    check_outputs_wanted(return_lse, return_aux)
    only_out = not return_lse and return_aux is None
    results = None
    if not torch.compiler.is_dynamo_compiling():
        results = attend_again(
            query,
            key,
            value,
            score_mod,
            block_mask,
            scale,
            enable_gqa,
            kernel_options,
            mask_mod,
            dropout_p,
            only_out,
        )
    if results is None:
        sharded = None
        if type(query) is not Tensor and is_dtensor(query):
            sharded = (query, key, value, balanced)
            query, key, value = sharded_call.stand_ins(query, key, value)
        mask_mod, operands = prepare(
            query,
            key,
            value,
            block_mask=block_mask,
            scale=scale,
            enable_gqa=enable_gqa,
            kernel_options=kernel_options,
            mask_mod=mask_mod,
            return_aux=return_aux,
            dropout_p=dropout_p,
        )
        if torch.compiler.is_dynamo_compiling():
            dtype = meta.compute_dtype(query.dtype)
            if sharded is None:
                results = call_traced(_TRACED, score_mod, mask_mod, tuple(operands), dtype)
            else:
                results = call_traced(_SHARDED, score_mod, mask_mod, (*operands, sharded), dtype)
        elif sharded is not None:
            results = _attend_sharded(score_mod, mask_mod, *operands, sharded)
        else:
            results = _attend(score_mod, mask_mod, operands, only_out)
    if only_out:
        return results[0]
    out, lse, max_scores, *_ = results
    if return_aux is not None:
        return out, AuxOutput(
            lse=lse if return_aux.lse else None,
            max_scores=max_scores if return_aux.max_scores else None,
        )
    return out, lse


def op_arguments(
    score_mod: Mod | None, mask_mod: Mod | None, operands: Operands, is_sharded: bool = False
) -> Arguments:
    """Raises OutsideClosedSet if the op cannot take these mods. It draws no seed."""
    query = operands.query
    mods, captures = trace(score_mod, mask_mod, meta.compute_dtype(query.dtype), query.device)
    return with_mods(operands, mods, captures, is_sharded)


def python_call(score_mod: Mod | None, mask_mod: Mod | None, operands: Operands) -> PythonCall:
    """Does for mods outside the closed set what the op does on arrival."""
    operands = operands.autocast()
    query, key, value = operands.query, operands.key, operands.value
    meta.check_inputs(query, key, value)
    check_float8(FLEX, key, value)
    check_list_shapes(operands.block_lists, operands.block_grid, query)
    return PythonCall(
        query=query,
        key=key.to(query.dtype),
        value=value.to(query.dtype),
        score_mod=score_mod,
        mask_mod=mask_mod,
        lists=fitted_lists(operands.block_lists, operands.block_grid, query.shape[2], key.shape[2]),
        scale=meta.resolved_scale(operands.scale, query.shape[3]),
    )


def choose_for_python(operands: Operands, outside: str) -> Choice:
    """`outside` says how a mod leaves the closed set."""
    return choose(
        FLEX,
        operands.query.device.type,
        operands.route,
        is_empty=has_no_pairs(operands.extents),
        features=[python_mod_feature(outside)],
        plan=lambda route: Plan(f"{outside}, so the Python function runs on strips of queries"),
    )


@never_compiled
def _attend(
    score_mod: Mod | None, mask_mod: Mod | None, operands: Operands, only_out: bool
) -> Sequence[Tensor]:
    """The results begin with `out`, and unless `only_out` go on with `lse` and `row_max`."""
    out, *others = _run(score_mod, mask_mod, operands, only_out)
    return in_order_of(operands.query, out), *others


def _run(
    score_mod: Mod | None, mask_mod: Mod | None, operands: Operands, only_out: bool
) -> Sequence[Tensor]:
    try:
        arguments = seeded(op_arguments(score_mod, mask_mod, operands))
    except OutsideClosedSet as error:
        outside = str(error)
    else:
        if not is_on_npu(operands.query):
            return call_eagerly(arguments, only_out)
        with memo.kept_for(score_mod, mask_mod):
            return call_eagerly(arguments, only_out)

    call = python_call(score_mod, mask_mod, operands)
    choose_for_python(operands, outside).warn_if_fallback()
    if has_no_pairs(operands.extents):
        return _run(None, None, operands, only_out)
    if operands.dropout_p:
        call = call._replace(dropout=Dropout(float(operands.dropout_p), draw_seed(call.query)))
    device = call.query.device
    has_autocast = torch.amp.is_autocast_available(device.type)
    casting = has_autocast and torch.is_autocast_enabled(device.type)
    with torch.autocast(device.type, enabled=False) if casting else contextlib.nullcontext():
        return python_attention.attend(call)


@never_compiled
def _attend_traced(score_mod: Mod | None, mask_mod: Mod | None, *values: Any) -> tuple[Tensor, ...]:
    out, lse, row_max, *_ = _attend(score_mod, mask_mod, Operands(*values), only_out=False)
    return out, lse, row_max


@never_compiled
def _attend_sharded(score_mod: Mod | None, mask_mod: Mod | None, *values: Any) -> Sequence[Tensor]:
    """`values` are the operands with stand-ins, and last the DTensors with `balanced`."""
    *operands, sharded = values
    try:
        whole = op_arguments(score_mod, mask_mod, Operands(*operands), is_sharded=True)
    except OutsideClosedSet as outside:
        raise NotImplementedError(
            f"flex_attention: {outside}, which is outside the closed set of scalar operations, so "
            "query cannot be a DTensor. Rewrite the mod, or pass plain tensors."
        ) from None
    with memo.kept_for(score_mod, mask_mod):
        return sharded_call.attend(seeded(whole), *sharded)


_TRACED = CallWithMods("npu_ext_flex_attention", _attend_traced)
_SHARDED = CallWithMods("npu_ext_sharded_flex_attention", _attend_sharded, sees_dtensors=True)
