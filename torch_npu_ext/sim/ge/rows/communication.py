"""The ops that reach other ranks: HCCL's collectives, and the two AFD sends."""

import math

import torch
from torch import Tensor

from torch_npu_ext.sim.ge.dtypes import torch_dtype
from torch_npu_ext.sim.ge.table import row
from torch_npu_ext.sim.hccl import REDUCTIONS, Communicator
from torch_npu_ext.sim.vendor.checks import Checks
from torch_npu_ext.sim.vendor.garbage import undefined
from torch_npu_ext.sim.vendor.result_send import send_results
from torch_npu_ext.sim.vendor.token_send import send_tokens


def _reduction(op: str, name: str) -> int:
    Checks(op).one_of("reduction", name, REDUCTIONS)
    return REDUCTIONS.index(name)


def _of_size(op: str, group: str, rank_size: int) -> Communicator:
    communicator = Communicator(op, group)
    Checks(op).one_of("rank_size", rank_size, [communicator.size])
    return communicator


def _rows_for_each(op: str, x: Tensor, ranks: int) -> int:
    rule = f"it must be a multiple of the {ranks} ranks"
    Checks(op).require(len(x) % ranks == 0, "the first size of x", len(x), rule)
    return len(x) // ranks


@row("HcomAllReduce")
def all_reduce(x: Tensor, *, reduction: str, group: str, fusion: int) -> Tensor:
    op, y = "HcomAllReduce", torch.empty_like(x)
    Communicator(op, group).call(
        "HcclAllReduce", x, y, x.numel(), x.dtype, _reduction(op, reduction)
    )
    return y


@row("HcomAllGather")
def all_gather(x: Tensor, *, rank_size: int, group: str) -> Tensor:
    y = x.new_empty(rank_size * len(x), *x.shape[1:])
    _of_size("HcomAllGather", group, rank_size).call("HcclAllGather", x, y, x.numel(), x.dtype)
    return y


@row("HcomReduceScatter")
def reduce_scatter(x: Tensor, *, reduction: str, group: str, rank_size: int) -> Tensor:
    op = "HcomReduceScatter"
    y, how = x.new_empty(_rows_for_each(op, x, rank_size), *x.shape[1:]), _reduction(op, reduction)
    _of_size(op, group, rank_size).call("HcclReduceScatter", x, y, y.numel(), x.dtype, how)
    return y


@row("HcomBroadcast")
def broadcast(x: list[Tensor], *, root_rank: int, group: str) -> list[Tensor]:
    communicator, copies = Communicator("HcomBroadcast", group), [each.clone() for each in x]
    for copy in copies:
        communicator.call("HcclBroadcast", copy, copy.numel(), copy.dtype, root_rank)
    return copies


@row("HcomAllToAll")
def all_to_all(x: Tensor, *, group: str) -> Tensor:
    communicator, y = Communicator("HcomAllToAll", group), torch.empty_like(x)
    count = x[: _rows_for_each("HcomAllToAll", x, communicator.size)].numel()
    communicator.call("HcclAlltoAll", x, count, x.dtype, y, count, x.dtype)
    return y


@row("HcomAllToAllV")
def all_to_all_uneven(
    send_data: Tensor,
    send_counts: Tensor,
    send_displacements: Tensor,
    recv_counts: Tensor,
    recv_displacements: Tensor,
    *,
    group: str,
) -> Tensor:
    op, dtype, row_shape = "HcomAllToAllV", send_data.dtype, send_data.shape[1:]
    communicator = Communicator(op, group)
    *sent, _ = _parts(op, communicator, send_counts, send_displacements, 1, send_data.numel())
    *received, end = _parts(op, communicator, recv_counts, recv_displacements, 1)
    # Its counts are of elements, but torchair expects rows like those that were sent.
    recv_data = undefined([math.ceil(end / max(row_shape.numel(), 1)), *row_shape], dtype)
    communicator.call("HcclAlltoAllV", send_data, *sent, dtype, recv_data, *received, dtype)
    return recv_data


@row("HcomAllGatherV")
def all_gather_uneven(
    x: Tensor,
    send_count: Tensor,
    recv_counts: Tensor,
    recv_displacements: Tensor | None,
    *,
    group: str,
) -> Tensor:
    op, width = "HcomAllGatherV", x.shape[1:].numel()
    Checks(op).one_of("send_count", int(send_count), [len(x)])
    communicator = Communicator(op, group)
    *received, rows = _parts(op, communicator, recv_counts, recv_displacements, width)
    y = undefined([rows, *x.shape[1:]], x.dtype)
    communicator.call("HcclAllGatherV", x, x.numel(), y, *received, x.dtype)
    return y


@row("HcomReduceScatterV")
def reduce_scatter_uneven(
    x: Tensor,
    recv_count: Tensor,
    send_counts: Tensor,
    send_displacements: Tensor | None,
    *,
    reduction: str,
    group: str,
) -> Tensor:
    op, width = "HcomReduceScatterV", x.shape[1:].numel()
    communicator, how = Communicator(op, group), _reduction(op, reduction)
    *sent, _ = _parts(op, communicator, send_counts, send_displacements, width, len(x))
    y = x.new_empty(int(recv_count), *x.shape[1:])
    communicator.call("HcclReduceScatterV", x, *sent, y, y.numel(), x.dtype, how)
    return y


def _parts(
    op: str,
    communicator: Communicator,
    counts: Tensor,
    starts: Tensor | None,
    width: int,
    room: int = 2**63,
) -> tuple[Tensor, Tensor, int]:
    """Each rank's count and start in elements, and the end of the last part in units of `width`."""
    check = Checks(op)
    if starts is None or not starts.numel():
        starts = counts.cumsum(0) - counts
    for numbers in (counts, starts):
        check.shape("each list of counts and displacements", numbers, [communicator.size])
        check.within("the least count or displacement", int(numbers.min()), 0, room)
    check.within("the end of the last part", end := int((counts + starts).max()), 0, room)
    return counts * width, starts * width, end


@row("HcomSend")
def send(x: Tensor, *, group: str, sr_tag: int, dest_rank: int) -> None:
    Communicator("HcomSend", group).call("HcclSend", x, x.numel(), x.dtype, dest_rank)


@row("HcomReceive")
def receive(*, group: str, sr_tag: int, src_rank: int, shape: list[int], dtype: int) -> Tensor:
    y = undefined(shape, torch_dtype(dtype))
    Communicator("HcomReceive", group).call("HcclRecv", y, y.numel(), y.dtype, src_rank)
    return y


@row("AttentionToFFN")
def attention_to_ffn(
    x: Tensor,
    session_id: Tensor,
    micro_batch_id: Tensor,
    layer_id: Tensor,
    expert_ids: Tensor,
    expert_rank_table: Tensor,
    scales: Tensor | None,
    active_mask: Tensor | None,
    *,
    group: str,
    world_size: int,
    ffn_token_info_table_shape: list[int],
    ffn_token_data_shape: list[int],
    attn_token_info_table_shape: list[int],
    moe_expert_num: int,
    quant_mode: int,
    sync_flag: int,
    ffn_start_rank_id: int,
) -> None:
    send_tokens("AttentionToFFN", **locals())  # The eager op has the same names.


@row("FFNToAttention")
def ffn_to_attention(
    x: Tensor,
    session_ids: Tensor,
    micro_batch_ids: Tensor,
    token_ids: Tensor,
    expert_offsets: Tensor,
    actual_token_num: Tensor,
    attn_rank_table: Tensor | None,
    *,
    group: str,
    world_size: int,
    token_info_table_shape: list[int],
    token_data_shape: list[int],
) -> None:
    send_results("FFNToAttention", **locals())
