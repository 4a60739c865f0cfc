"""The routed exchange as one would write it with the public ops, and how it is compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext import afd
from torch_npu_ext.afd.layout import Layout
from torch_npu_ext.bench.afd.gloo import ATTENTION_RANK, FFN_RANK
from torch_npu_ext.meta.afd.schedule_context import COMMON

LAYERS = 8


class OpsExchange:
    """For one rank on each side, and batches of exactly `config.batch_size` tokens."""

    def __init__(self, process_group: Any, config: afd.Config) -> None:
        self._layout, rank = Layout(config), process_group.rank()
        self.windows = afd.open_windows(self._layout.window_bytes(rank), process_group)
        sizes = self._layout.holder_sizes(rank)
        self._holder = afd.create_schedule_context_holder(
            **{name: getattr(sizes, name) for name in COMMON if name != "run_flag"},
            ffn_window=self.windows.window,
            attention_window=self.windows.window,
        )

    def attention_side(self) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """It takes `x` [1, tokens, hidden size], int32 ids [1, tokens, top-k], and weights."""
        layout, group = self._layout, self.windows.name
        context, zero = (
            self._holder.get_schedule_context_tensor(),
            torch.zeros(1, dtype=torch.int32),
        )
        table = layout.expert_rank_tables(ATTENTION_RANK)[0].clone()
        records, tokens, flags = map(
            tuple, (layout.records_shape, layout.tokens_shape, layout.flags_shape)
        )
        experts, hidden, dtype = (
            layout.config.experts,
            layout.config.hidden_size,
            layout.result_dtype,
        )

        def exchange(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            afd.attention_to_ffn(
                *(x, zero, zero, zero, expert_ids, table),
                *(group, 2, records, tokens, flags, experts),
                ffn_start_rank_id=FFN_RANK,
            )
            return afd.attention_worker_combine(
                context, weights, zero, hidden, token_dtype=dtype, need_schedule=1
            )[0]

        return exchange

    def ffn_side(self) -> Callable[[], None]:
        """It answers one micro-batch, as identity experts would."""
        layout, group = self._layout, self.windows.name
        context = self._holder.get_schedule_context_tensor()
        flags = tuple(layout.flags_shape)
        results = (*flags, layout.config.hidden_size)
        room, experts, dtype = (1, *results[1:]), layout.local_ids(FFN_RANK), layout.token_dtype

        def answer() -> None:
            rows, _, sessions, micro_batches, tokens, slots, _, count = afd.ffn_worker_batching(
                context, experts, room, token_dtype=dtype, need_schedule=1
            )
            afd.ffn_to_attention(
                rows, sessions, micro_batches, tokens, slots, count, group, 2, flags, results
            )

        return answer


def compiled(layer: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A graph of one layer, and a graph of `LAYERS` layers, which pays for its entry only once."""

    def layers(*inputs: Tensor) -> Any:
        for _ in range(LAYERS):
            if (sums := layer(*inputs)) is not None:
                inputs = sums[None], *inputs[1:]
        return sums

    # An earlier batch size would make this one dynamic, and `dynamic=False` slows every call.
    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True), torch.compile(layers, fullgraph=True)
