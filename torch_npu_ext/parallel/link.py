"""Moves rows between the ranks of a ring: in a step, each sends to one and receives from one."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_npu_ext.compat.distributed import finished, start_all_to_all


class Link:
    """An all-to-all with one partner each way, which unlike a send every kind of graph can hold.

    The ranks' traced graphs differ, and only their edges fix the order of their collectives. So
    there each message carries a zero from the rank to itself, which depends on the work before it.
    That also keeps the compiler from reusing forward's keys in backward, and so from saving them.
    """

    def __init__(self, group: str, rank: int, ranks: int, is_traced: bool) -> None:
        self._group, self._rank, self._ranks = group, rank, ranks
        self._is_ordered = is_traced and ranks > 1
        self._zero: Tensor | None = None

    def after(self, work: Tensor) -> None:
        """The next message waits for this tensor."""
        if self._is_ordered:
            corner = work[(slice(0, 1),) * work.dim()].reshape(1)
            zero = (corner > 0).float() * 0
            self._zero = zero if self._zero is None else self._zero + zero

    def before(self, result: Tensor) -> Tensor:
        """The same values, which wait for all the messages."""
        return result if self._zero is None else result + self._zero.to(result.dtype)

    def start(
        self, sent: Tensor | None, like: Tensor, rows: int, distance: int
    ) -> Callable[[], Tensor | None]:
        """Sends to the rank `distance` places on, and expects `rows` from as many places back.

        Both tensors are as `like` but for their length. The function that it returns waits.
        """
        shape = (*like.shape[:2], rows, like.shape[3])
        parts, sizes_in = {}, [0] * self._ranks
        source = (self._rank - distance) % self._ranks
        sizes_in[source] = math.prod(shape)
        if sent is not None:
            parts[(self._rank + distance) % self._ranks] = sent.reshape(-1)
        if self._zero is not None:
            parts[self._rank], sizes_in[self._rank] = self._zero.to(like.dtype), 1
        sizes_out = [parts[n].shape[0] if n in parts else 0 for n in range(self._ranks)]
        flat = joined([parts[n] for n in sorted(parts)], 0) if parts else like.new_empty(0)
        if like.element_size() == 1:  # The backends know no float8.
            flat = flat.view(torch.uint8)
        pending = start_all_to_all(flat.contiguous(), sizes_in, sizes_out, self._group)

        def wait() -> Tensor | None:
            received = finished(pending)
            received = received.view(like.dtype) if like.element_size() == 1 else received
            if self._zero is not None:
                self._zero = self._zero + received.narrow(0, sum(sizes_in[: self._rank]), 1).float()
                received = received.narrow(0, sum(sizes_in[:source]), sizes_in[source])
            return received.view(shape) if rows else None

        return wait


def joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
