"""balanced_order: an order of the tokens that gives each rank the same share of causal work."""

import numbers

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.sharding import head_and_tail


def balanced_order(length: int, ranks: int, device: torch.device | str | None = None) -> Tensor:
    """The position of each token, `[length]`, in the order that `balanced=True` stands for.

    Each rank's shard of `tokens[:, order]` is an early and a late part of the sequence, and
    `order.argsort()` undoes it. This is the order of torch's head-tail load balancer, which needs
    a length that is a multiple of `2 * ranks`. Here any length will do.
    """
    for name, number, lowest in (("length", length, 0), ("ranks", ranks, 1)):
        if not isinstance(number, (numbers.Integral, torch.SymInt)):
            raise TypeError(f"balanced_order: {name} is {type(number).__name__}. Pass an int.")
        if number < lowest:
            raise ValueError(f"balanced_order: {name} is {number}. Pass at least {lowest}.")
    spans = head_and_tail(length, ranks)
    return torch.cat([torch.arange(span.start, span.stop, device=device) for span in spans])
