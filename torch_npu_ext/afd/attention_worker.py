"""The side of an exchange that routes tokens to experts, and gets their weighted sums back."""

import operator
import threading
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from torch_npu_ext.afd import graph_ops
from torch_npu_ext.afd.config import Config
from torch_npu_ext.afd.engine import Engine, refuse_expert
from torch_npu_ext.afd.on_device import GraphSender
from torch_npu_ext.afd.worker import Worker
from torch_npu_ext.afd_runtime.npu.cards import current_stream
from torch_npu_ext.compat.frames import (
    asked_while_tracing,
    backend_name,
    call_after_graph,
    has_handler,
    may_break_graph,
    outside_graph,
)
from torch_npu_ext.compat.tracing import never_compiled

_ID_DTYPES = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)

# These call each op's kernel from Python. Any other backend may hand the graph to the device.
_PYTHON_BACKENDS = ("eager", "aot_eager", "inductor")
_NO_TICKET = "AttentionWorker: result() is in a graph, but its submit() was not."
_NO_TIMEOUT = (
    "AttentionWorker: timeout_s is set, but a wait inside a graph cannot be repeated. "
    "Leave it None, or compile without fullgraph=True."
)
_NO_HANDLER = "AttentionWorker: an exception from inside a graph would pass this block by."
_NOT_WHOLE = "AttentionWorker: this backend takes it into a graph only with fullgraph=True."
_ONE_THREAD = (
    "AttentionWorker: a second thread uses it, but in a GE graph it serves only one. "
    "To share it, compile without fullgraph=True, or with Inductor."
)


class Pending:
    """A micro-batch that is under way."""

    def __init__(
        self, worker: "AttentionWorker", weights: Tensor, dtype: torch.dtype, lock: threading.Lock
    ) -> None:
        self._worker, self._weights, self._dtype, self._collecting = worker, weights, dtype, lock
        self._result: Tensor | None = None
        self._stream: Any = None  # to which the result's memory belongs, on the NPU

    def result(self) -> Tensor:
        """Waits for the sums, [tokens, hidden_size] in the dtype of `x`. Any order will do."""
        worker = self._worker
        if not torch.compiler.is_dynamo_compiling():
            return worker._hand_over(self)
        # Where threads may share the worker, another one can set this while Dynamo reads it.
        if not may_break_graph() and self._result is not None:
            return self._result
        if reason := worker._why_not_in_graph():
            return outside_graph(reason, worker._hand_over, self)
        if not worker._graph_leaves_host():
            return outside_graph(_NO_TICKET, worker._hand_over, self)
        return worker._collect_on_device(self)


class Ticket:
    """What `submit` returns in a graph that calls the worker. It stands for a `Pending`."""

    def __init__(self, number: Tensor, x: Tensor) -> None:
        self._number, self._shape, self._dtype, self._device = number, x.shape, x.dtype, x.device
        self._result: Tensor | None = None

    def result(self) -> Tensor:
        if torch.compiler.is_dynamo_compiling() and may_break_graph() and has_handler():
            return outside_graph(_NO_HANDLER, self._redeem)
        return self._redeem()

    def _redeem(self) -> Tensor:
        if self._result is None:
            self._result = graph_ops.result(self._number, self._shape, self._dtype, self._device)
        return self._result


class AttentionWorker(Worker):
    """Sends this rank's tokens to the experts. Creating the workers is collective.

    Several threads may share it. A wait for results raises TimeoutError after `timeout_s` seconds,
    and can then be repeated.
    """

    def __init__(
        self,
        config: Config,
        process_group: Any = None,
        *,
        device: torch.device | str = "cpu",
        transport: str | None = None,
        timeout_s: float | None = None,
    ) -> None:
        self._timeout_s = timeout_s
        self._under_way: list[Pending] = []
        self._next_micro_batch = 0
        self._sending = threading.RLock()
        self._waiting_threads: set[int] = set()
        self._graph_thread: threading.Thread | None = None
        self._this_thread = threading.local()
        super().__init__(config, process_group, device, transport)

    @never_compiled  # Dynamo still inlines it, but leaves it alone after a graph break.
    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor, layer: int = 0) -> Tensor:
        """`submit(...).result()`."""
        return self.submit(x, expert_ids, weights, layer).result()

    def submit(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, layer: int = 0
    ) -> Pending | Ticket:
        """Sends `x` [tokens, hidden_size], with `expert_ids` and `weights` [tokens, top_k].

        If all micro-batches are under way, it first waits for the oldest. The arguments may be
        changed as soon as it returns.
        """
        # Dynamo would specialise the graph on a number that went through `index`.
        layer = layer if type(layer) is int else operator.index(layer)
        self._check_batch(x, expert_ids, weights, layer)
        if not torch.compiler.is_dynamo_compiling():
            return self._submit(x, expert_ids, weights, layer)
        if reason := self._why_not_in_graph():
            return outside_graph(reason, self._submit, x, expert_ids, weights, layer)
        if not self._graph_leaves_host():
            return Ticket(graph_ops.submit(self._handle, x, expert_ids, weights, layer), x)
        return self._submit_on_device(x, expert_ids, weights, layer)

    @never_compiled
    def _in_parts(self, x: Tensor, expert_ids: Tensor, weights: Tensor, layer: int) -> Tensor:
        """A call with more than `batch_size` tokens."""
        size = self._config.batch_size
        if torch.compiler.is_dynamo_compiling():
            if reason := self._why_not_in_graph():
                return outside_graph(reason, self._in_parts, x, expert_ids, weights, layer)
            # Traced, the loop below takes a graph for each number of parts.
            if not self._graph_leaves_host():
                self._check_batch(x[:size], expert_ids[:size], weights[:size], layer)
                return cast(Tensor, graph_ops.in_parts(self._handle, x, expert_ids, weights, layer))
        parts = zip(x.split(size), expert_ids.split(size), weights.split(size), strict=True)
        under_way = [self.submit(rows, ids, scales, layer) for rows, ids, scales in parts]
        return torch.cat([pending.result() for pending in under_way])

    @never_compiled
    def _submit(self, x: Tensor, expert_ids: Tensor, weights: Tensor, layer: int) -> Pending:
        with self._sending:
            pending = Pending(self, weights.to(torch.float32, copy=True), x.dtype, threading.Lock())
            if self._is_over:
                self._raise_over()
            if self._is_taken():
                raise RuntimeError(_ONE_THREAD)
            if not x.shape[0]:
                pending._result = torch.empty_like(x)
                return pending
            # Only the round trip protects a micro-batch's rows in the FFN ranks' windows.
            under_way = tuple(self._under_way)
            if len(under_way) == self._config.micro_batches:
                self._collect_through(under_way[0])
            self._sender.route(x, expert_ids, layer, self._next_micro_batch)
            try:
                self._sender.send()
                self._finish_on_stream()
                self._next_micro_batch = (self._next_micro_batch + 1) % self._config.micro_batches
                self._under_way.append(pending)
            except BaseException as error:  # how far it got is unknown
                self._group.close(error)
                raise
        return pending

    def close(self) -> None:
        """Collects what is under way, and tells the FFN ranks that this one is done."""
        if threading.get_ident() in self._waiting_threads:
            self._group.close()  # from a signal handler, which cannot wait for its own thread
            return
        with self._sending:
            try:
                under_way = tuple(self._under_way)
                if under_way and not (self._is_over or self._is_taken()):
                    self._collect_through(under_way[-1])
            except BaseException as error:
                self._group.close(error)
                raise
            self._group.close()

    def _check_own_arguments(self, is_attention_rank: bool) -> None:
        if not is_attention_rank:
            raise ValueError(
                f"AttentionWorker: this is rank {self._rank}, but attention_ranks is "
                f"{self._config.attention_ranks}. Create an FfnWorker here."
            )
        if self._timeout_s is not None and not self._timeout_s >= 0:
            _refuse("timeout_s", self._timeout_s, "it must be at least 0")

    def _prepare(self, engine: Engine) -> None:
        self._sender = engine.sender(self._place)
        self._handle = graph_ops.handle_of(self)
        self._traced_lock = threading.Lock()  # Dynamo cannot make one for each micro-batch.

    def _why_over(self) -> str | None:
        layout = self._layout
        return self._group.why_unreachable(range(layout.config.attention_ranks, layout.world_size))

    def _raise_over(self) -> NoReturn:
        raise RuntimeError(f"AttentionWorker: {self._why_over()}.")

    def _finish_on_stream(self) -> Any:
        """Returns the stream, if any. All micro-batches share the sender's buffers and the context.

        The next step may be on another stream, and the device keeps no order between streams.
        """
        if self._device.type == "cpu":
            return None
        (stream := current_stream(self._device)).synchronize()
        return stream

    @never_compiled
    def _hand_over(self, pending: Pending) -> Tensor:
        sums = self._collect_through(pending) if pending._result is None else pending._result
        # Another thread may have collected them, whose stream would reuse their memory too soon.
        if pending._stream is not None and pending._stream != current_stream(self._device):
            sums.record_stream(current_stream(self._device))
        return sums

    @never_compiled
    def _collect_through(self, pending: Pending) -> Tensor:
        """The window gives up its micro-batches in turn, so older ones are collected first."""
        self._waiting_threads.add(thread := threading.get_ident())
        try:
            if self._is_taken():
                raise RuntimeError(_ONE_THREAD)
            for oldest in tuple(self._under_way):
                if pending._result is not None:
                    break
                # One thread waits on the window for all. The others may send meanwhile.
                with oldest._collecting:
                    if oldest._result is None:
                        self._collect(oldest)
        finally:
            self._waiting_threads.discard(thread)
        assert pending._result is not None
        return pending._result

    def _collect(self, oldest: Pending) -> None:
        try:
            sums = self._timed(self._sender.collect, oldest._weights, self._timeout_s)
            if has_arrived := not self._is_over:
                sums = sums if sums.dtype is oldest._dtype else sums.to(oldest._dtype)
                oldest._stream = self._finish_on_stream()
                oldest._result = sums
                self._under_way.pop(0)
        except TimeoutError:
            raise
        except BaseException as error:  # it may have taken the flags without their rows
            self._group.close(error)
            raise
        if not has_arrived:
            self._raise_over()

    def _why_not_in_graph(self) -> str | None:
        """Where the graph may break, the worker must do all that it does in eager code."""
        if self._timeout_s is not None:
            return _NO_TIMEOUT
        if not self._graph_leaves_host():
            return _NO_HANDLER if may_break_graph() and has_handler() else None
        if may_break_graph():
            return _NOT_WHOLE
        # Reading the attribute adds a guard that fails in every other thread.
        return None if self._take_for_graphs() and self._this_thread.has_it else _ONE_THREAD

    @asked_while_tracing
    def _take_for_graphs(self) -> bool:
        """No lock spans a GE graph and its changes to the queue, so one thread gets the worker."""
        with self._sending:
            if self._is_taken():
                return False
            # Set first, so that a thread that starts to wait either sees it or is seen.
            before, self._graph_thread = self._graph_thread, threading.current_thread()
            if before is not self._graph_thread and self._waiting_threads:
                self._graph_thread = None
                return False
            self._this_thread.has_it = True
            return True

    def _is_taken(self) -> bool:
        owner = self._graph_thread
        return owner is not None and owner is not threading.current_thread() and owner.is_alive()

    def _graph_leaves_host(self) -> bool:
        return self._device.type == "npu" and backend_name() not in _PYTHON_BACKENDS

    def _submit_on_device(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, layer: int
    ) -> Pending:
        """Dynamo guards on the queue, and repeats these changes to it after each run."""
        pending = Pending(self, weights.float().clone(), x.dtype, self._traced_lock)
        if x.shape[0] == 0:
            pending._result = x.clone()
            return pending
        if len(self._under_way) == self._config.micro_batches:
            self._collect_on_device(self._under_way[0])
        sender = cast(GraphSender, self._sender)
        bad_ids = sender.send_in_graph(x, expert_ids, layer, self._next_micro_batch)
        call_after_graph(self._check_graph, bad_ids)
        self._next_micro_batch = (self._next_micro_batch + 1) % self._config.micro_batches
        self._under_way.append(pending)
        return pending

    def _collect_on_device(self, pending: Pending) -> Tensor:
        while pending._result is None:
            oldest = self._under_way.pop(0)
            sums = cast(GraphSender, self._sender).collect_in_graph(oldest._weights)
            oldest._result = sums.to(oldest._dtype)
        call_after_graph(self._check_graph, None)
        return pending._result

    @never_compiled
    def _check_graph(self, bad_ids: Tensor | None) -> None:
        """A graph cannot raise. After a stop or a bad id it runs to its end, on stale results."""
        try:
            self._timed(current_stream(self._device).synchronize)
            if self._is_over:
                self._raise_over()
            if bad_ids is not None and (bad_ids := bad_ids.cpu()).any():
                refuse_expert(int(bad_ids[bad_ids != 0][0]), self._config.experts)
        except BaseException as error:  # the queue no longer matches the device
            self._group.close(error)
            raise

    def _check_batch(self, x: Tensor, expert_ids: Tensor, weights: Tensor, layer: int) -> None:
        config = self._config
        for name, tensor, width in (
            ("x", x, config.hidden_size),
            ("expert_ids", expert_ids, config.top_k),
            ("weights", weights, config.top_k),
        ):
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"AttentionWorker: {name} is a {type(tensor).__name__}, not a tensor."
                )
            if tensor.layout is not torch.strided or tensor.is_nested:
                _refuse(name, "sparse or nested", "it must be a dense tensor")
            if tensor.dim() != 2 or tensor.shape != (x.shape[0], width):
                _refuse(f"the shape of {name}", list(tensor.shape), f"it must be [tokens, {width}]")
            if tensor.device != self._device:
                _refuse(f"the device of {name}", tensor.device, f"the worker is on {self._device}")
            if tensor.requires_grad and torch.is_grad_enabled():
                _refuse(name, "to be differentiated", "no gradient comes back. Use torch.no_grad()")
            if name != "expert_ids" and not tensor.is_floating_point():
                _refuse(f"the dtype of {name}", tensor.dtype, "it must be floating point")
        if expert_ids.dtype not in _ID_DTYPES:
            _refuse("the dtype of expert_ids", expert_ids.dtype, "it must be an integer type")
        if (tokens := x.shape[0]) > config.batch_size:
            _refuse("the number of tokens", tokens, f"batch_size is {config.batch_size}")
        if not 0 <= layer < config.layers:
            _refuse("layer", layer, f"it must be from 0 to {config.layers - 1}")


def _refuse(name: str, value: object, rule: str) -> NoReturn:
    raise ValueError(f"AttentionWorker: {name} is {value}, but {rule}.")
