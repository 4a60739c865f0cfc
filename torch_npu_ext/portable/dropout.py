"""Dropout's bits in ordinary ops. They are those of cpu/csrc/dropout.h.

Each weight's bits are a hash of the seed and of its four indices, so nothing is stored, and the
order of the work does not matter. The words have 32 bits, in int64, and no product overflows.
"""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torch_npu_ext.meta.attention.dropout import Dropout

BYTES_PER_PAIR = 8
_WORD = 2**32 - 1
_STARTS = (0x243F6A88, 0x85A308D3)  # digits of pi


def _shifted(word: Any, bits: int) -> Any:
    # On an NPU, shifting int64 leaves the AI cores, and dividing does not.
    return word >> bits if isinstance(word, Tensor) and word.is_cpu else word // 2**bits


def _mixed(word: Any, key: Any = None) -> Any:
    word = (word ^ _shifted(word, 16)) * 0x21F0AAAD & _WORD
    word = word if key is None else word ^ key
    word = (word ^ _shifted(word, 15)) * 0x735A2D97 & _WORD
    return word ^ _shifted(word, 15)


def seed_numbers(dropout: Dropout, on_host: bool) -> list[Any]:
    """The seed and the offset, as ints or as arrays of one element."""
    seed = dropout.seed
    return seed.tolist() if on_host else [seed.narrow(0, place, 1) for place in (0, 1)]


def dropped(dropout: Dropout, indices: Mapping[str, Any]) -> Any:
    """True for each weight to drop. `indices` are the mods' arguments."""
    batch, seed = indices["batch"], dropout.seed
    if dropout.entries is not None:
        batch = dropout.entries.reshape(*batch.shape)
    numbers = seed_numbers(dropout, isinstance(seed, Tensor) and seed.device != batch.device)
    halves = [half & _WORD for number in numbers for half in (number, _shifted(number, 32))]
    words = (*halves, batch, indices["head"], indices["q_idx"])
    first, second = (
        functools.reduce(lambda state, word: _mixed(word ^ state), words, start)
        for start in _STARTS
    )
    return _mixed(indices["kv_idx"] ^ first, second) < dropout.threshold


def dropping(dropout: Dropout | None, indices: Mapping[str, Any]) -> Any:
    """A function that applies the dropout to the weights of these pairs, or to their gradient."""
    if dropout is None:
        return lambda weights: weights
    is_dropped = dropped(dropout, indices)
    return lambda weights: weights.masked_fill(is_dropped, 0) * dropout.factor
