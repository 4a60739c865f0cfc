"""Every size, stride and table of the workers, derived from a Config.

Four choices keep the vendor's ops away from their pitfalls, on any device:

- **The layer is part of the local expert id.** The device's table has one layer, and batching
  ignores layer ids. With an id for each (layer, expert), its sort also separates the layers.
- **An FFN rank sees each micro-batch of each attention rank as a session of its own.** The bytes
  are the same, and its scheduler then takes whatever has arrived: it prefers no micro-batch, and
  waits for none that had no token for this rank.
- **On the NPU, results go back to one micro-batch that has the tokens of all**, because its send
  takes only one. The bytes are again the same, so the receiver's scheduler still sees them apart.
- **A model with no shared expert gets a filler that returns zeros**, because combine always adds
  one more slot.
"""

import torch
from torch import Tensor

from torch_npu_ext.afd.sizes import Sizes
from torch_npu_ext.meta.afd import schedule_context as context
from torch_npu_ext.meta.afd.receives import INT8_TOKENS, TOKEN_DTYPES
from torch_npu_ext.meta.afd.schedule_context import ATTENTION, FFN, ContextFields, aligned
from torch_npu_ext.meta.afd.sends import NPU_INT8_SURPLUS
from torch_npu_ext.meta.afd.windows import AttentionWindow, FfnWindow


class Layout:
    def __init__(self, config: Sizes) -> None:
        self.config, hidden = config, config.hidden_size
        self.world_size = config.attention_ranks + config.ffn_ranks
        self.slots = config.top_k + 1
        self.ffn_row_bytes = aligned(hidden + NPU_INT8_SURPLUS if config.quantize else 2 * hidden)
        self.result_dtype = TOKEN_DTYPES.index(config.dtype)
        self.token_dtype = INT8_TOKENS if config.quantize else self.result_dtype

        records = [config.attention_ranks, config.micro_batches]
        self.flags_shape = [config.micro_batches, config.batch_size, self.slots]
        self.records_shape = [*records, context.RECORD_HEAD_WORDS + config.batch_size * self.slots]
        row_elements = self.ffn_row_bytes // TOKEN_DTYPES[self.token_dtype].itemsize
        self.tokens_shape = [*records, config.batch_size, self.slots, row_elements]
        self.ffn_window = FfnWindow(
            sessions=config.attention_ranks,
            micro_batches=config.micro_batches,
            slots=config.batch_size * self.slots,
            row_stride=self.ffn_row_bytes,
        )
        self.attention_window = AttentionWindow(
            micro_batches=config.micro_batches,
            slots=config.batch_size * self.slots,
            row_stride=2 * hidden,
        )

    def local_ids(self, rank: int) -> int:
        """How many an FFN rank has. They go by layer, then by expert; the filler's is the last."""
        config = self.config
        return config.layers * len(config.experts_of(rank)) + (not config.shared_expert)

    @property
    def most_local_ids(self) -> int:
        return max(map(self.local_ids, range(self.config.attention_ranks, self.world_size)))

    def holder_sizes(self, rank: int) -> ContextFields:
        config = self.config
        sessions, micro_batches = config.attention_ranks, config.micro_batches
        is_ffn = rank >= sessions
        return ContextFields(
            schedule_mode=(FFN if is_ffn else ATTENTION).mode,
            session_num=sessions * micro_batches if is_ffn else sessions,
            micro_batch_num=1 if is_ffn else micro_batches,
            micro_batch_size=config.batch_size,
            selected_expert_num=self.slots,
            expert_num=config.experts + 1,
            attn_to_ffn_token_size=self.ffn_row_bytes,
            ffn_to_attn_token_size=aligned(2 * config.hidden_size),
        )

    def window_bytes(self, rank: int) -> int:
        is_ffn = rank >= self.config.attention_ranks
        window = self.ffn_window if is_ffn else self.attention_window
        return aligned(window.bytes_needed(window.row_stride))

    def expert_rank_tables(self, attention_rank: int) -> Tensor:
        """[layers, 1, experts + 1, 3]. The shared expert has one replica: this rank's."""
        config = self.config
        shared_rank = config.attention_ranks + attention_rank % config.ffn_ranks
        # An expert's step leads from its entry for one layer to its entry for the next.
        first_layer, step = [], []
        for rank in range(config.attention_ranks, self.world_size):
            own = config.experts_of(rank)
            for local_id in (i for i, expert in enumerate(own) if expert < config.experts):
                first_layer.append((1, rank, local_id))
                step.append((0, 0, len(own)))
        if config.shared_expert:
            count = len(config.experts_of(shared_rank))
            first_layer.append((1, shared_rank, count - 1))
            step.append((0, 0, count))
        else:
            first_layer.append((1, shared_rank, self.local_ids(shared_rank) - 1))
            step.append((0, 0, 0))
        first, steps = torch.tensor([first_layer, step], dtype=torch.int32, device="cpu")
        layers = torch.arange(config.layers, dtype=torch.int32, device="cpu")
        return first + layers.view(-1, 1, 1, 1) * steps
