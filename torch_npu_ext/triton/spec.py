"""All that decides the source of a call's kernels. Other sizes and values are their arguments."""

from typing import Literal, NamedTuple

from torch_npu_ext.mods.graph import Program
from torch_npu_ext.mods.lowering import LoweredProgram, Safe, lower

FORWARD, ROW_TERMS = "attention_forward", "attention_row_terms"
GRAD_QUERY, GRAD_KEYS = "attention_grad_query", "attention_grad_key_value"
KERNELS = (FORWARD, ROW_TERMS, GRAD_QUERY, GRAD_KEYS)
# A tile has at most, and at least, this many queries and this many keys.
LARGEST_TILE, SMALLEST_TILE = 64, 16
MAX_DEPTH = 256


class TableLayout(NamedTuple):
    """How a captured tensor is read.

    `unit_dim` has a stride of 1. For each dimension, `rooms` has the size of an on-chip copy that
    would hold it, or 0 if it is too long for one.
    """

    unit_dim: int | None
    rooms: tuple[int, ...]


class KernelSpec(NamedTuple):
    """`walk` says how a kernel finds its tiles, and `keys` where their keys lie.

    "fine_lists" is for blocks that do not consist of tiles, so that each pair must look up the
    state of its block. "small_pages" is for pages that do not, so that each key looks up its page.
    """

    program: Program
    safe: Safe
    tables: tuple[TableLayout, ...]
    dtype: str
    depth: int
    value_depth: int
    walk: Literal["band", "lists", "fine_lists"]
    keys: Literal["batched", "packed", "pages", "small_pages"] = "batched"
    has_used_keys: bool = False
    has_whole_tiles: bool = False

    @property
    def mods(self) -> LoweredProgram:
        # Eager calls clamp too, and raise afterwards, so they share their kernels with graphs.
        return lower(self.program, True, self.safe)

    @property
    def is_paged(self) -> bool:
        return self.keys in ("pages", "small_pages")


def largest_tile_in(length: int) -> int:
    """The largest side of a tile that divides `length`. It may be below SMALLEST_TILE."""
    return min(length & -length, LARGEST_TILE)
