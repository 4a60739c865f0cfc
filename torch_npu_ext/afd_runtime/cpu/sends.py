"""The two sends on CPU tensors."""

import ctypes
import time
from collections.abc import Callable, Collection, Sequence

import numpy
import torch
from torch import Tensor

from torch_npu_ext.afd_runtime.cpu import structs
from torch_npu_ext.afd_runtime.cpu.library import DONE, PENDING, library
from torch_npu_ext.afd_runtime.cpu.structs import (
    COUNT_BYTES,
    RESULT_ROUTE_BYTES,
    TOKEN_ROUTE_BYTES,
    Fault,
    Scratch,
)
from torch_npu_ext.afd_runtime.cpu.waiting import listing, timed_out, wait
from torch_npu_ext.afd_runtime.transport.delivery import Delivery, rows_by_rank
from torch_npu_ext.afd_runtime.transport.group import WindowGroup, find_group
from torch_npu_ext.afd_runtime.transport.peer import Peer
from torch_npu_ext.meta.afd.receives import SCALE_BYTES
from torch_npu_ext.meta.afd.schedule_context import ATTENTION, FFN, WORD_BYTES, Side
from torch_npu_ext.meta.afd.schedulers import refuse
from torch_npu_ext.meta.afd.sends import ResultSend, TokenSend

_ASK_AGAIN_S = 0.001


def send_tokens(call: TokenSend) -> None:
    op, world_size, kernels = call.op, call.world_size, library()
    group = _checked_group(call)
    peers = group.peers
    sessions, micro_batches, batch, slots, _ = call.ffn_token_data_shape
    layers, table_rows, table_width = call.expert_rank_table.shape
    session = _checked_index(op, "session_id", call.session_id, sessions)
    micro_batch = _checked_index(op, "micro_batch_id", call.micro_batch_id, micro_batches)
    layer = _checked_index(op, "layer_id", call.layer_id, layers)
    hidden, window, row_bytes = call.x.shape[2], call.ffn_window, call.row_bytes
    flag = window.record_offset(session, micro_batch)

    tensors = (call.x, call.expert_ids, call.expert_rank_table, call.scales, call.active_mask)
    dense = _contiguous(tensors)
    x, expert_ids, table, smoothing, active_mask = _addresses(dense)
    counts_bytes, routes_bytes = COUNT_BYTES * world_size, TOKEN_ROUTE_BYTES * batch * slots
    scratch = Scratch(counts_bytes + routes_bytes + (row_bytes if call.quant_mode else 0))
    routes = scratch.address + counts_bytes
    layer_table = table + WORD_BYTES * layer * table_rows * table_width
    if smoothing and call.scales is not None and len(call.scales) > 1:
        smoothing += 4 * layer * table_rows * hidden
    native = structs.TokenSend(
        x=x,
        expert_ids=expert_ids,
        table=layer_table,
        smoothing=smoothing,
        active_mask=active_mask,
        is_bfloat16=call.x.dtype is torch.bfloat16,
        hidden=hidden,
        batch=batch,
        routed=call.expert_ids.shape[2],
        slots=slots,
        experts=call.moe_expert_num,
        table_width=table_width,
        world_size=world_size,
        session=session,
        layer=layer,
        record_offset=flag,
        rows_offset=window.rows_offset(session, micro_batch),
        row_stride=window.row_stride,
        routes=routes,
        rows_to=scratch.address,
        quantised=routes + routes_bytes if call.quant_mode else 0,
        scale_offset=row_bytes - SCALE_BYTES,
        active=batch,
        signals_all=not call.sync_flag,
    )
    if kernels.route_tokens(address := ctypes.addressof(native)) != DONE:
        _refuse_route(call, layer, native.fault)
    if native.active < batch:
        own = peers[group.rank]
        _check_holder(op, own, ATTENTION, (micro_batches, batch, slots), "active_mask needs ")
        native.own_flags = own.address + call.own_window.flags_offset(micro_batch)

    rows_to = rows_by_rank(scratch.counts(world_size))
    if not call.sync_flag:
        first = call.ffn_start_rank_id
        rows_to = dict.fromkeys(range(first, first + world_size - sessions), 0) | rows_to
    patience = _Patience(op, group, rows_to, call.timeout_s)
    sizes = (sessions * micro_batches, batch, slots)
    for rank in rows_to:
        patience.await_holder(peer := peers[rank])
        _check_holder(op, peer, FFN, sizes, stride=window.row_stride)
        _check_room(op, peer, window.bytes_needed(row_bytes))

    def still_full() -> str:
        ranks = [rank for rank, rows in rows_to.items() if rows and peers[rank].holds(flag)]
        return (
            f"ranks {listing(ranks)} have not taken the previous message of session {session}, "
            f"micro-batch {micro_batch}"
        )

    for rank, rows in rows_to.items():
        if rows and not peers[rank].address and peers[rank].holds(flag):
            patience.wait(_ask_if_free, (group, peers[rank], flag), still_full)
    delivery = Delivery(peers, rows_to, row_bytes + WORD_BYTES)
    native.destinations = delivery.address
    patience.wait(kernels.tokens_turn, (address,), still_full)
    delivery.post(group.address, flag)


def send_results(call: ResultSend) -> None:
    op, world_size, kernels = call.op, call.world_size, library()
    group = _checked_group(call)
    peers = group.peers
    micro_batches, batch, slots, _ = call.token_data_shape
    capacity, hidden = call.x.shape
    rows = _checked_index(op, "actual_token_num", call.actual_token_num, capacity + 1)
    window, table = call.attention_window, call.attn_rank_table

    dense = _contiguous(
        (call.x, call.session_ids, call.micro_batch_ids, call.token_ids, call.expert_offsets, table)
    )
    x, sessions, micro_batch_ids, token_ids, slot_ids, rank_table = _addresses(dense)
    scratch = Scratch(COUNT_BYTES * world_size + RESULT_ROUTE_BYTES * rows)
    native = structs.ResultSend(
        x=x,
        sessions=sessions,
        micro_batch_ids=micro_batch_ids,
        token_ids=token_ids,
        slot_ids=slot_ids,
        rank_table=rank_table,
        rows=rows,
        row_bytes=2 * hidden,
        session_count=world_size if table is None else len(table),
        micro_batches=micro_batches,
        batch=batch,
        slots=slots,
        world_size=world_size,
        rows_offset=window.rows_offset(0),
        row_stride=window.row_stride,
        routes=scratch.address + COUNT_BYTES * world_size,
        rows_to=scratch.address,
        folded=1,
    )
    if kernels.route_results(address := ctypes.addressof(native)) != DONE:
        native.fault.refuse(op, f"{native.fault.what}[{native.fault.position}]")

    rows_to = rows_by_rank(scratch.counts(world_size))
    patience = _Patience(op, group, rows_to, call.timeout_s)
    for rank in rows_to:
        patience.await_holder(peer := peers[rank])
        _check_holder(op, peer, ATTENTION, (micro_batches, batch, slots))
        _check_room(op, peer, window.bytes_needed(2 * hidden))
    delivery = Delivery(peers, rows_to, 2 * hidden)
    native.destinations = delivery.address
    kernels.results_turn(address)
    delivery.post(group.address)


class _Patience:
    """The waits of one send, which share its timeout. Making one checks that it can be sent."""

    def __init__(
        self, op: str, group: WindowGroup, ranks: Collection[int], timeout_s: float | None
    ) -> None:
        self._op, self._group, self._ranks, self._timeout_s = op, group, ranks, timeout_s
        self._start_s = time.monotonic()
        if reason := group.why_unreachable(ranks):
            raise RuntimeError(f"{op}: {reason}.")

    def await_holder(self, peer: Peer) -> None:
        def turn(waited_ns: int, length_ns: int) -> int:
            is_ready = self._group.wait_for(lambda: peer.holder is not None, length_ns / 1e9)
            return DONE if is_ready else PENDING

        if peer.holder is None:
            self.wait(turn, (), lambda: f"rank {peer.rank} has no holder on its window")

    def wait(
        self, kernel: Callable[..., int], arguments: Sequence[object], missing: Callable[[], str]
    ) -> None:
        left_s = self._timeout_s
        if left_s is not None:
            left_s = max(0.0, left_s - (time.monotonic() - self._start_s))
        if wait(kernel, arguments, left_s, self._why_hopeless) == PENDING:
            raise timed_out(self._op, self._timeout_s, missing(), "sent")

    def _why_hopeless(self) -> str | None:
        reason = self._group.why_unreachable(self._ranks)
        if reason is None and self._group.is_stopped:
            reason = "the schedule was stopped before the message could be sent"
        return reason and f"{self._op}: {reason}."


def _ask_if_free(group: WindowGroup, peer: Peer, flag: int, waited_ns: int, length_ns: int) -> int:
    peer.ask_about_flags()
    seconds = min(_ASK_AGAIN_S + waited_ns / 8e9, length_ns / 1e9)
    return DONE if group.wait_for(lambda: not peer.holds(flag), seconds) else PENDING


def _checked_group(call: TokenSend | ResultSend) -> WindowGroup:
    group = find_group(call.group)
    if group is None or not group.window.is_cpu:
        rule = "for CPU tensors it must be the name of CPU windows from open_windows(), still open"
        refuse(call.op, "group", repr(call.group), rule)
    if call.world_size != group.world_size:
        refuse(call.op, "world_size", call.world_size, f"the group has {group.world_size} ranks")
    return group


def _checked_index(op: str, name: str, tensor: Tensor, end: int) -> int:
    if not 0 <= (index := int(tensor.item())) < end:
        refuse(op, name, index, f"it must be from 0 to {end - 1}")
    return index


def _contiguous(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _check_holder(
    op: str, peer: Peer, side: Side, sizes: tuple[int, ...], need: str = "", stride: int = 0
) -> None:
    """With other sizes than the receiver's, a sender would write to the wrong places."""
    holder = peer.holder
    if holder is None or holder.schedule_mode != side.mode:
        rule = f"{need or 'it must have '}an {side.name} holder on its window"
        refuse(op, "the rank to write to", peer.rank, rule)
    records = holder.micro_batch_num * (holder.session_num if side is FFN else 1)
    if sizes != (theirs := (records, holder.micro_batch_size, holder.selected_expert_num)):
        name = "(micro-batches in all, tokens, slots) in the shape lists"
        refuse(op, name, sizes, f"the holder of rank {peer.rank} has {theirs}")
    if stride and stride != holder.attn_to_ffn_token_size:
        rule = f"attn_to_ffn_token_size is {holder.attn_to_ffn_token_size} on rank {peer.rank}"
        refuse(op, "the row stride of ffn_token_data_shape in bytes", stride, rule)


def _check_room(op: str, peer: Peer, needed: int) -> None:
    if peer.window_bytes < needed:
        name = f"the size of the window of rank {peer.rank}"
        refuse(op, name, peer.window_bytes, f"the shape lists need {needed} bytes")


def _refuse_route(call: TokenSend, layer: int, fault: Fault) -> None:
    def index(tensor: Tensor) -> str:
        return ", ".join(map(str, numpy.unravel_index(fault.position, tensor.shape[1:])))

    if fault.what == "expert_ids":
        fault.refuse(call.op, f"expert_ids[0, {index(call.expert_ids)}]")
    place = f"expert_rank_table[{layer}, {index(call.expert_rank_table)}]"
    fault.refuse(call.op, f"{fault.what} in {place}")
