"""varlen_attn: records the mods and calls the op. Dynamo traces the function and `prepare`."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.attention.arguments import check_dropout_p, check_grouping_and_scale, route_in
from torch_npu_ext.attention.dropout import seeded
from torch_npu_ext.compat.autograd import call_op
from torch_npu_ext.compat.dynamo import CallWithMods, call_traced
from torch_npu_ext.compat.tracing import has_values, never_compiled
from torch_npu_ext.meta.attention.arguments import VarlenArguments
from torch_npu_ext.meta.attention.captures import check_plain
from torch_npu_ext.meta.attention.flex_attention import compute_dtype
from torch_npu_ext.meta.attention.varlen import NAME, check_ranks
from torch_npu_ext.mods.recording import OutsideClosedSet
from torch_npu_ext.mods.tracer import Mod, trace
from torch_npu_ext.ops.attention import varlen as ops

_INTEGERS = (int, numbers.Integral, torch.SymInt)


class Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    cu_seq_q: Tensor
    cu_seq_k: Tensor | None
    seqused_k: Tensor | None
    block_table: Tensor | None
    longest: list[int]
    window: list[int]
    scale: float | None
    num_splits: int
    route: str
    dropout_p: float


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: Sequence[int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    dropout_p: float = 0.0,
    kernel_options: Mapping[str, Any] | None = None,
) -> Any:
    """Attention within each of N sequences, whose keys are packed or lie in the pages of a cache.

    The arguments are those of torch's varlen_attn, plus the last four. A mod's `b` is the
    sequence, and `q_idx` and `kv_idx` are positions in it. The last query lines up with the last
    key, so `q_idx >= kv_idx` is causal in decoding too.

    Args:
        query: `[T, H, D]`. Rows after the last sequence are padding.
        key: `[Tk, Hkv, D]`, or with a `block_table`, `[pages, page_size, Hkv, D]`.
        value: As `key`, with `Dv` last.
        cu_seq_q: `[N + 1]`, the running total of the queries, from 0.
        cu_seq_k: The same for the keys. With a `block_table` it may be None, and is not used.
        max_q: At least the largest number of queries in a sequence.
        max_k: The same for the keys.
        return_aux: With torch's `varlen.AuxRequest(lse=True)`, returns `(out, lse)`.
        scale: `1 / sqrt(D)` by default.
        window_size: How many keys a query sees before and after its position, or -1 for all.
        enable_gqa: Lets `H` be a multiple of `Hkv`.
        seqused_k: `[N]`, how many of its keys each sequence has.
        block_table: `[N, columns]`, the pages of each sequence. Such a call has no gradient.
        num_splits: With 1, on the CPU, a sequence's bits do not depend on the other sequences.
        score_mod: `(score, b, h, q_idx, kv_idx) -> score`, on 0-dim tensors.
        mask_mod: `(b, h, q_idx, kv_idx) -> bool`, true where visible. The window applies too.
        dropout_p: The probability of dropping a weight after the softmax. `lse` ignores it.
        kernel_options: `{"route": name}` forces a route, such as "fused" or "portable".

    Returns:
        `[T, H, Dv]`. `lse` is `[H, T]`, in float32 (float64 for float64 inputs). A row of padding,
        or one that sees nothing, has output 0 and lse -inf.
    """
    operands = prepare(
        query,
        key,
        value,
        cu_seq_q,
        cu_seq_k,
        max_q,
        max_k,
        return_aux=return_aux,
        scale=scale,
        window_size=window_size,
        enable_gqa=enable_gqa,
        seqused_k=seqused_k,
        block_table=block_table,
        num_splits=num_splits,
        dropout_p=dropout_p,
        kernel_options=kernel_options,
    )
    if torch.compiler.is_dynamo_compiling():
        dtype = compute_dtype(query.dtype)
        out, lse = call_traced(_TRACED, score_mod, mask_mod, tuple(operands), dtype)
    else:
        out, lse = _attend(score_mod, mask_mod, *operands)
    return (out, lse) if return_aux is not None and return_aux.lse else out


def prepare(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: Sequence[int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    dropout_p: float = 0.0,
    kernel_options: Mapping[str, Any] | None = None,
) -> Operands:
    for name, tensor in (("query", query), ("key", key), ("value", value), ("cu_seq_q", cu_seq_q)):
        check_plain(name, tensor, NAME)
    optional = (("cu_seq_k", cu_seq_k), ("seqused_k", seqused_k), ("block_table", block_table))
    for name, given in optional:
        if given is not None:
            check_plain(name, given, NAME)
    check_ranks(query, key, value, is_paged=block_table is not None)
    check_grouping_and_scale(NAME, query.shape[1], key.shape[-2], enable_gqa, scale)
    check_dropout_p(NAME, dropout_p)
    if return_aux is not None and getattr(return_aux, "_fields", None) != ("lse",):
        raise TypeError(
            f"{NAME}: return_aux is {return_aux!r}. Pass an AuxRequest from "
            "torch.nn.attention.varlen."
        )
    for name, number in (("max_q", max_q), ("max_k", max_k), ("num_splits", num_splits or 0)):
        if not isinstance(number, _INTEGERS):
            raise TypeError(f"{NAME}: {name} is {type(number).__name__}. Pass an int.")
    is_pair = isinstance(window_size, (tuple, list)) and len(window_size) == 2
    if not is_pair or not all(isinstance(side, _INTEGERS) and side >= -1 for side in window_size):
        raise ValueError(
            f"{NAME}: window_size is {window_size!r}. Pass two ints, each a number of keys or -1 "
            "for all: (-1, 0) is causal."
        )
    return Operands(
        query=query,
        key=key,
        value=value,
        cu_seq_q=cu_seq_q,
        cu_seq_k=cu_seq_k if block_table is None else None,
        seqused_k=seqused_k,
        block_table=block_table,
        longest=[max_q, max_k],
        window=list(window_size),
        scale=scale,
        num_splits=num_splits or 0,
        route=route_in(NAME, kernel_options),
        dropout_p=dropout_p,
    )


def _within_window(mask_mod: Mod | None, before: int, after: int) -> Mod | None:
    if before < 0 and after < 0:
        return mask_mod

    def in_window(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        distance = q_idx - kv_idx
        visible = distance <= before if after < 0 else distance >= -after
        if before >= 0 and after >= 0:
            visible = visible & (distance <= before)
        return visible if mask_mod is None else visible & mask_mod(b, h, q_idx, kv_idx)

    return in_window


def op_arguments(
    score_mod: Mod | None, mask_mod: Mod | None, operands: Operands
) -> VarlenArguments:
    query, fields = operands.query, operands._asdict()
    mask_mod = _within_window(mask_mod, *map(int, fields.pop("window")))
    try:
        mods, captures = trace(score_mod, mask_mod, compute_dtype(query.dtype), query.device)
    except OutsideClosedSet as outside:
        raise NotImplementedError(
            f"{NAME}: {outside}, which is outside the closed set of scalar operations. "
            "Rewrite the mod without it, or use flex_attention, which runs any Python function."
        ) from None
    for tensor in captures.tensors:
        check_plain("a tensor that a mod captures", tensor, NAME)
    fields |= {"num_splits": int(operands.num_splits), "dropout_p": float(operands.dropout_p)}
    arguments = VarlenArguments(mods=mods, **captures._asdict(), **fields)
    return arguments.with_hints(in_graph=not has_values(query), ignores_row_max=True)


@never_compiled
def _attend(score_mod: Mod | None, mask_mod: Mod | None, *values: Any) -> tuple[Tensor, Tensor]:
    arguments = seeded(op_arguments(score_mod, mask_mod, Operands(*values)))
    out, lse, *_ = call_op(ops.varlen_attn, arguments, arguments.all_tensors())
    return out, lse


_TRACED = CallWithMods("npu_ext_varlen_attn", _attend)
