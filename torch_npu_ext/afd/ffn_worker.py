"""The side of an exchange that runs the experts."""

import bisect
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.afd.config import Config
from torch_npu_ext.afd.engine import Engine, check_results
from torch_npu_ext.afd.on_device import GraphServer
from torch_npu_ext.afd.worker import Worker
from torch_npu_ext.afd_runtime.npu.cards import made_current
from torch_npu_ext.compat.frames import with_own_code
from torch_npu_ext.compat.tracing import never_compiled

Experts = Callable[[Tensor, dict[int, int], int], Tensor]
GraphExperts = Callable[[Tensor, Tensor], Tensor]
Step = Callable[..., None]


class FfnWorker(Worker):
    """Answers the attention ranks. Creating the workers is collective.

    `experts(x, counts, layer)` gets the rows of one layer, [rows, hidden_size] in the config's
    dtype and sorted by expert. `counts` maps each expert that has rows to their number, in that
    order. It returns each row's result, unweighted, and may overwrite `x`.

    `compiler`, such as `torch.compile(fullgraph=True)`, turns the whole step into a graph. The call
    is then `experts(x, counts)`: `x` has a fixed number of rows, and begins with those of all
    layers, by layer and then by expert. `counts` is int64 [layers, this rank's experts].
    """

    def __init__(
        self,
        config: Config,
        experts: Experts | GraphExperts,
        process_group: Any = None,
        *,
        device: torch.device | str = "cpu",
        transport: str | None = None,
        compiler: Callable[[Step], Step] | None = None,
    ) -> None:
        self._experts: Callable[..., Tensor] = experts
        self._compiler = compiler
        self._serving, self._stepping = threading.Lock(), threading.RLock()
        super().__init__(config, process_group, device, transport, compiler is not None)

    @never_compiled
    def serve(self) -> None:
        """Runs until every attention rank has closed, or until `close()`. Then it is closed."""
        if not self._serving.acquire(blocking=False):
            raise RuntimeError("FfnWorker: serve() is already running.")
        try:
            with torch.no_grad(), made_current(self._device):
                while not self._is_over:
                    self._timed(self._wait)
                    with self._stepping:
                        if not self._is_over:
                            self._step()
        except BaseException as error:
            self._group.close(error)
            raise
        finally:
            self._serving.release()
        failure = self._group.failure
        self._group.close()
        if failure:
            raise RuntimeError(f"FfnWorker: {failure}.")

    def close(self) -> None:
        """Ends `serve()` after its present step. Any thread may call it."""
        with self._stepping:
            self._group.close()

    def _check_own_arguments(self, is_attention_rank: bool) -> None:
        if is_attention_rank:
            raise ValueError(
                f"FfnWorker: this is rank {self._rank}, but attention_ranks is "
                f"{self._config.attention_ranks}. Create an AttentionWorker here."
            )
        if not callable(self._experts):
            raise TypeError(f"FfnWorker: experts is {self._experts!r}, but it must be callable.")
        if self._compiler is not None and not callable(self._compiler):
            raise TypeError(
                f"FfnWorker: compiler is {self._compiler!r}, but it must be callable, as "
                "torch.compile(fullgraph=True) is."
            )

    def _prepare(self, engine: Engine) -> None:
        server = self._server = engine.server(self._place)
        self._wait: Step = server.wait
        self._step: Step = self._answer
        if self._compiler is not None:
            assert isinstance(server, GraphServer)
            self._wait = server.await_arrival
            self._step = functools.partial(
                self._compiler(with_own_code(server.step)), self._experts
            )
        own = self._config.experts_of(self._rank)
        self._experts_in_a_layer = len(own)
        self._expert_of_local_id = (*own * self._config.layers, own[0])  # the last for the filler

    def _why_over(self) -> str | None:
        peers = self._group.peers[: self._config.attention_ranks]
        if reason := self._group.why_unreachable(()):
            return reason
        return "all attention ranks have closed" if all(p.has_closed for p in peers) else None

    def _answer(self) -> None:
        x, scales, local_ids, sizes = self._server.take()
        first_group = first_row = 0
        while first_group < len(local_ids):
            layer = local_ids[first_group] // self._experts_in_a_layer
            end = bisect.bisect_left(local_ids, (layer + 1) * self._experts_in_a_layer)
            experts = map(self._expert_of_local_id.__getitem__, local_ids[first_group:end])
            counts = dict(zip(experts, sizes[first_group:end], strict=True))
            rows = slice(first_row, first_row + sum(counts.values()))
            is_whole = rows.stop - rows.start == x.shape[0]
            results = self._compute(x if is_whole else x[rows], scales, rows, counts, layer)
            if self._is_over:
                return
            self._server.answer(results, rows)
            first_group, first_row = end, rows.stop

    def _compute(
        self, x: Tensor, scales: Tensor, rows: slice, counts: dict[int, int], layer: int
    ) -> Tensor:
        dtype, shape = self._config.dtype, x.shape
        if layer == self._config.layers:  # where the filler's id falls
            return x.new_zeros(shape, dtype=dtype)
        if self._config.quantize:
            x = (x * scales[rows, None]).to(dtype)
        results = self._experts(x, counts, layer)
        return check_results(results, shape, x.device, dtype, f"in layer {layer} ")
