"""The fields of a Config without its checks, which need the Layout that these give."""

import dataclasses

import torch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    hidden_size: int
    experts: int
    top_k: int
    batch_size: int
    layers: int = 1
    shared_expert: bool = False
    attention_ranks: int = 1
    ffn_ranks: int = 1
    micro_batches: int = 1
    dtype: torch.dtype = torch.bfloat16
    quantize: bool = False

    def experts_of(self, rank: int) -> tuple[int, ...]:
        """This rank's experts in every layer, ascending. An attention rank has none.

        The number `experts` stands for the shared expert, of which several ranks may hold a copy.
        """
        ranks = self.attention_ranks + self.ffn_ranks
        if not 0 <= rank < ranks:
            raise ValueError(f"Config.experts_of: rank is {rank}, but there are {ranks} ranks.")
        if (index := rank - self.attention_ranks) < 0:
            return ()
        first, end = (self.experts * part // self.ffn_ranks for part in (index, index + 1))
        has_shared = self.shared_expert and index < self.attention_ranks
        return (*range(first, end), *[self.experts] * has_shared)
