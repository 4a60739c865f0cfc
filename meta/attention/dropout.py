"""Dropout as the ops take it: a probability, and a seed that the caller has drawn.

Given the seed an op is a pure function, so backward, a checkpoint and a compiler may all repeat it.
"""

from typing import Any, NamedTuple

import torch

SEED_SHAPE = (2,)
_ODD_FACTOR = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio: its multiples lie far apart


class Dropout(NamedTuple):
    """`seed` holds a seed and an offset, as a Philox generator's state does.

    The last two fields are for a call that is run in parts, which must not repeat their bits.
    `entries` has the number that each batch entry has in the whole call.
    """

    p: float
    seed: Any
    salt: int = 0
    entries: Any = None

    @classmethod
    def of(cls, args: Any) -> "Dropout | None":
        return cls(args.dropout_p, args.dropout_seed) if args.dropout_p else None

    @property
    def threshold(self) -> int:
        """A weight is dropped if its 32 random bits are below this."""
        return int(self.p * 2**32)

    @property
    def factor(self) -> float:
        return 1 / (1 - self.p)

    def for_part(self, number: int) -> "Dropout":
        """Part 0 of a whole call keeps its seed, and so has the bits of the vendor's own op."""
        return self._replace(salt=(self.salt + number) * _ODD_FACTOR % 2**63)


def check_probability(op: str, dropout_p: Any) -> None:
    if not 0 <= dropout_p < 1:
        raise ValueError(f"{op}: dropout_p is {dropout_p}. Pass a probability in [0, 1).")


def check_dropout(op: str, args: Any) -> None:
    check_probability(op, args.dropout_p)
    if not args.dropout_p:
        return
    seed = args.dropout_seed
    if (
        seed is None
        or (seed.dtype, tuple(seed.shape)) != (torch.int64, SEED_SHAPE)
        or not (seed.is_cpu or seed.device == args.query.device)
    ):
        raise ValueError(
            f"{op}: dropout_p is {args.dropout_p}, so dropout_seed must be two int64 numbers, on "
            "the CPU or on the query's device."
        )
