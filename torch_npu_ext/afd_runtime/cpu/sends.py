"""The two sends on CPU tensors, each prepared for one form of call (see forms.py).

Every run finds its group anew, and asks whether it can reach the ranks that it writes to. A mapped
rank's holder and window are checked again whenever its holder is another than in the last run.
"""

import ctypes
import itertools
import time
import weakref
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
from torch_npu_ext.afd_runtime.transport.peer import HolderSizes, Peer
from torch_npu_ext.meta.afd.receives import SCALE_BYTES
from torch_npu_ext.meta.afd.schedule_context import ATTENTION, FFN, WORD_BYTES, Side
from torch_npu_ext.meta.afd.schedulers import refuse
from torch_npu_ext.meta.afd.sends import ResultSend, TokenSend

_ASK_AGAIN_S = 0.001
_INDEX_NAMES = ("session_id", "micro_batch_id", "layer_id")


class _PreparedSend:
    """What a send knows of its receivers."""

    def __init__(self, call: TokenSend | ResultSend, signalled: range) -> None:
        """The `signalled` ranks are written to even if they get no row."""
        self.op, self._kernels, self._signalled = call.op, library(), signalled
        self._group_name, self._world_size = call.group, call.world_size
        group = self._checked_group()  # before world_size decides how much memory this takes
        self._rows_to = Scratch(COUNT_BYTES * call.world_size)
        self._ranks = range(call.world_size)
        self._row_counts = self._rows_to.counts(call.world_size)
        self._adopt(group)

    def _adopt(self, group: WindowGroup) -> None:
        peers = group.peers
        # The kernel skips a destination that gets no row, unless it signals them all.
        ranks = self._signalled or range(len(peers))
        self._mapped = {peer.rank for peer in peers if peer.rank in ranks and peer.address}
        self._to_mapped = Delivery(peers, dict.fromkeys(self._mapped, 0), 0)
        self._clear: dict[int, HolderSizes | None] = {}  # their holders, once they are checked
        # Weak, so that a closed group's windows are unmapped.
        self._group = weakref.ref(group)

    def _checked_group(self) -> WindowGroup:
        op, group = self.op, find_group(self._group_name)
        if group is None or not group.window.is_cpu:
            rule = (
                "for CPU tensors it must be the name of CPU windows from open_windows(), still open"
            )
            refuse(op, "group", repr(self._group_name), rule)
        if self._world_size != group.world_size:
            refuse(op, "world_size", self._world_size, f"the group has {group.world_size} ranks")
        return group

    def _is_clear(self, group: WindowGroup, peers: Sequence[Peer]) -> bool:
        """Whether all receivers are mapped, reachable, and as they were when they were checked."""
        if not peers:
            return False
        ranks = [*itertools.compress(self._ranks, self._row_counts), *self._signalled]
        clear = self._clear
        for rank in ranks:
            if rank not in clear or peers[rank].holder is not clear[rank]:
                return False
        return not group.why_unreachable(ranks)

    def _check_receivers(
        self, group: WindowGroup, peers: Sequence[Peer], timeout_s: float | None
    ) -> tuple[dict[int, int], "_Patience"]:
        """Waits for their holders. Returns the rows for each rank, and the patience left."""
        rows_to = dict.fromkeys(self._signalled, 0) | rows_by_rank(self._row_counts)
        # A closed rank's window stays mapped here, and its link discards parcels.
        needed = () if group.drops_late_results else rows_to
        patience = _Patience(self.op, group, needed, timeout_s)
        for rank in rows_to:
            patience.await_holder(peer := peers[rank])
            holder = peer.holder
            self._check_receiver(peer)
            if rank in self._mapped:
                self._clear[rank] = holder
        return rows_to, patience

    def _check_receiver(self, peer: Peer) -> None:
        raise NotImplementedError


class PreparedTokenSend(_PreparedSend):
    def __init__(self, call: TokenSend) -> None:
        sessions, micro_batches, batch, slots, _ = call.ffn_token_data_shape
        layers, table_rows, table_width = call.expert_rank_table.shape
        first, ffn_ranks = call.ffn_start_rank_id, call.world_size - sessions
        super().__init__(call, range(first, first if call.sync_flag else first + ffn_ranks))
        hidden, window, row_bytes = call.x.shape[2], call.ffn_window, call.row_bytes
        self._window, self._row_bytes, self._batch = window, row_bytes, batch
        self._sizes = (sessions * micro_batches, batch, slots)
        self._index_ends = sessions, micro_batches, layers
        self._places: dict[tuple[int, int, int], tuple[int, int]] = {}
        self._own_window, self._own_sizes = call.own_window, (micro_batches, batch, slots)
        self._layer_table_bytes = WORD_BYTES * table_rows * table_width
        has_scales_by_layer = call.scales is not None and len(call.scales) > 1
        self._layer_scales_bytes = SCALE_BYTES * table_rows * hidden * has_scales_by_layer
        routes_bytes = TOKEN_ROUTE_BYTES * batch * slots
        self._scratch = Scratch(routes_bytes + (row_bytes if call.quant_mode else 0))
        self._native = structs.TokenSend(
            is_bfloat16=call.x.dtype is torch.bfloat16,
            hidden=hidden,
            batch=batch,
            routed=call.expert_ids.shape[2],
            slots=slots,
            experts=call.moe_expert_num,
            table_width=table_width,
            world_size=call.world_size,
            row_stride=window.row_stride,
            routes=self._scratch.address,
            rows_to=self._rows_to.address,
            quantised=self._scratch.address + routes_bytes if call.quant_mode else 0,
            scale_offset=row_bytes - SCALE_BYTES,
            active=batch,
            signals_all=not call.sync_flag,
        )
        self._address = ctypes.addressof(self._native)

    def run(
        self,
        x: Tensor,
        session_id: Tensor,
        micro_batch_id: Tensor,
        layer_id: Tensor,
        expert_ids: Tensor,
        table: Tensor,
        *_: object,
        scales: Tensor | None = None,
        active_mask: Tensor | None = None,
        timeout_s: float | None = None,
        **__: object,
    ) -> None:
        op, native, kernels = self.op, self._native, self._kernels
        if (group := find_group(self._group_name)) is None or group is not self._group():
            self._adopt(group := self._checked_group())
        peers = group.peers  # which keeps the windows mapped, even if another thread closes them
        (session,), (micro_batch,) = session_id.tolist(), micro_batch_id.tolist()
        (layer,) = layer_id.tolist()
        # The indices are seldom new, and only those that are in range are remembered.
        if (place := self._places.get((session, micro_batch, layer))) is None:
            place = self._find_place(session, micro_batch, layer)
        native.session, native.layer = session, layer
        native.record_offset, native.rows_offset = place

        x, expert_ids, table = x.contiguous(), expert_ids.contiguous(), table.contiguous()
        native.x, native.expert_ids = x.data_ptr(), expert_ids.data_ptr()
        native.table = table.data_ptr() + layer * self._layer_table_bytes
        if scales is not None:
            scales = scales.contiguous()
            native.smoothing = scales.data_ptr() + layer * self._layer_scales_bytes
        if active_mask is not None:
            active_mask = active_mask.contiguous()
            native.active_mask = active_mask.data_ptr()
        if kernels.route_tokens(self._address) != DONE:
            _refuse_route(op, expert_ids, table, layer, native.fault)
        if active_mask is not None and native.active < self._batch:
            own = peers[group.rank]
            _check_holder(op, own, ATTENTION, self._own_sizes, "active_mask needs ")
            native.own_flags = own.address + self._own_window.flags_offset(micro_batch)

        if self._is_clear(group, peers):
            native.destinations = self._to_mapped.address
            if kernels.tokens_turn(self._address, 0, 0) == DONE:
                return
        self._wait_and_write(group, peers, micro_batch, timeout_s)

    def _find_place(self, session: int, micro_batch: int, layer: int) -> tuple[int, int]:
        """The offsets of the record and of its rows."""
        indices, window = (session, micro_batch, layer), self._window
        for name, index, end in zip(_INDEX_NAMES, indices, self._index_ends, strict=True):
            _check_index(self.op, name, index, end)
        place = window.record_offset(session, micro_batch), window.rows_offset(session, micro_batch)
        self._places[indices] = place
        return place

    def _wait_and_write(
        self, group: WindowGroup, peers: Sequence[Peer], micro_batch: int, timeout_s: float | None
    ) -> None:
        rows_to, patience = self._check_receivers(group, peers, timeout_s)
        session, flag = self._native.session, self._native.record_offset

        def still_full() -> str:
            ranks = [rank for rank, rows in rows_to.items() if rows and peers[rank].holds(flag)]
            return (
                f"ranks {listing(ranks)} have not taken the previous message of session {session}, "
                f"micro-batch {micro_batch}"
            )

        for rank, rows in rows_to.items():
            if rows and not peers[rank].address and peers[rank].holds(flag):
                patience.wait(_ask_if_free, (group, peers[rank], flag), still_full)
        delivery = Delivery(peers, rows_to, self._row_bytes + WORD_BYTES)
        self._native.destinations = delivery.address
        patience.wait(self._kernels.tokens_turn, (self._address,), still_full)
        delivery.post(group.address, flag)

    def _check_receiver(self, peer: Peer) -> None:
        _check_holder(self.op, peer, FFN, self._sizes, stride=self._window.row_stride)
        _check_room(self.op, peer, self._window.bytes_needed(self._row_bytes))


class PreparedResultSend(_PreparedSend):
    def __init__(self, call: ResultSend) -> None:
        super().__init__(call, range(0))
        micro_batches, batch, slots, _ = call.token_data_shape
        self._capacity, hidden = call.x.shape
        self._sizes, self._row_bytes = (micro_batches, batch, slots), 2 * hidden
        self._window, table = call.attention_window, call.attn_rank_table
        self._routes = Scratch(RESULT_ROUTE_BYTES * self._capacity)
        self._native = structs.ResultSend(
            row_bytes=self._row_bytes,
            session_count=call.world_size if table is None else len(table),
            micro_batches=micro_batches,
            batch=batch,
            slots=slots,
            world_size=call.world_size,
            rows_offset=self._window.rows_offset(0),
            row_stride=self._window.row_stride,
            routes=self._routes.address,
            rows_to=self._rows_to.address,
            folded=1,
        )
        self._address = ctypes.addressof(self._native)

    def run(
        self,
        x: Tensor,
        sessions: Tensor,
        micro_batches: Tensor,
        tokens: Tensor,
        slots: Tensor,
        count: Tensor,
        *_: object,
        attn_rank_table: Tensor | None = None,
        timeout_s: float | None = None,
    ) -> None:
        op, native, kernels = self.op, self._native, self._kernels
        if (group := find_group(self._group_name)) is None or group is not self._group():
            self._adopt(group := self._checked_group())
        peers = group.peers  # which keeps the windows mapped, even if another thread closes them
        (native.rows,) = (rows,) = count.tolist()
        if not 0 <= rows <= self._capacity:
            _check_index(op, "actual_token_num", rows, self._capacity + 1)
        x, sessions, micro_batches = (
            x.contiguous(),
            sessions.contiguous(),
            micro_batches.contiguous(),
        )
        tokens, slots = tokens.contiguous(), slots.contiguous()
        native.x, native.sessions = x.data_ptr(), sessions.data_ptr()
        native.micro_batch_ids = micro_batches.data_ptr()
        native.token_ids, native.slot_ids = tokens.data_ptr(), slots.data_ptr()
        if attn_rank_table is not None:
            attn_rank_table = attn_rank_table.contiguous()
            native.rank_table = attn_rank_table.data_ptr()
        if kernels.route_results(self._address) != DONE:
            native.fault.refuse(op, f"{native.fault.what}[{native.fault.position}]")

        if self._is_clear(group, peers):
            native.destinations = self._to_mapped.address
            kernels.results_turn(self._address)
            return
        rows_to = self._check_receivers(group, peers, timeout_s)[0]
        delivery = Delivery(peers, rows_to, self._row_bytes)
        native.destinations = delivery.address
        kernels.results_turn(self._address)
        delivery.post(group.address)

    def _check_receiver(self, peer: Peer) -> None:
        _check_holder(self.op, peer, ATTENTION, self._sizes)
        _check_room(self.op, peer, self._window.bytes_needed(self._row_bytes))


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


def _check_index(op: str, name: str, index: int, end: int) -> None:
    if not 0 <= index < end:
        refuse(op, name, index, f"it must be from 0 to {end - 1}")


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


def _refuse_route(op: str, expert_ids: Tensor, table: Tensor, layer: int, fault: Fault) -> None:
    def index(tensor: Tensor) -> str:
        return ", ".join(map(str, numpy.unravel_index(fault.position, tensor.shape[1:])))

    if fault.what == "expert_ids":
        fault.refuse(op, f"expert_ids[0, {index(expert_ids)}]")
    place = f"expert_rank_table[{layer}, {index(table)}]"
    fault.refuse(op, f"{fault.what} in {place}")
