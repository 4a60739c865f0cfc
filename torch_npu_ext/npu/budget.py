"""How large one temporary over pairs of queries and keys may be."""

import functools
import math
import os
from collections.abc import Sequence

from torch_npu_ext.mods.graph import dependencies, needed_for
from torch_npu_ext.mods.lowering import LoweredMod
from torch_npu_ext.mods.operations import DTYPES
from torch_npu_ext.mods.products import longest_row
from torch_npu_ext.npu.targets.interface import Size

VARIABLE = "TORCH_NPU_EXT_BUDGET_MIB"
_DEFAULT_MIB = "256"


def budget_bytes() -> int:
    text = os.environ.get(VARIABLE) or _DEFAULT_MIB
    try:
        size = float(text) * 2**20
    except ValueError:
        size = math.nan
    if not 1 <= size < math.inf:
        raise ValueError(
            f"flex_attention: {VARIABLE} is {text!r}. Set it to a positive number of MiB, such as "
            f"{_DEFAULT_MIB}."
        )
    return int(size)


def planes(varies_with: frozenset[str], extents: Sequence[Size]) -> Size:
    """The number of [queries, keys] matrices in a value that varies with these arguments."""
    batches = extents[0] if "batch" in varies_with else 1
    return batches * (extents[1] if "head" in varies_with else 1)


def bytes_per_pair(mod: LoweredMod | None, extents: Sequence[int]) -> int:
    """Of the largest temporary that evaluating the mod makes, if the score is one number.

    The values of a row are alive together, so they count as one temporary.
    """
    widths = (size * planes(varies_with, extents) for size, varies_with in _over_pairs(mod))
    return max(widths, default=1)


@functools.lru_cache(maxsize=1024)
def _over_pairs(mod: LoweredMod | None) -> set[tuple[int, frozenset[str]]]:
    if mod is None:
        return set()
    varies = dependencies(mod.nodes)
    return {
        (DTYPES[mod.nodes[at].dtype].itemsize * longest_row(mod), varies[at])
        for at in needed_for(mod.nodes, [mod.result])
        if varies[at] >= {"q_idx", "kv_idx"}
    }
