"""What the Ascend routes are written against, so that one text serves eager and GE graphs.

The routes compute on "arrays": tensors in eager, and `GeArray`s in a converter. They use only the
methods that both have. A size may be an int, or under GE a 0-dim array.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torch_npu_ext.meta.attention.dropout import Dropout

Array = Any
Size = Any
ANY_DISTANCE = 2**31 - 1
STATISTIC_COLUMNS = 8
# The vendor's values of sparse_mode.
WHOLE_MASK, TOP_LEFT, BOTTOM_RIGHT, BAND, PREFIX = 0, 2, 3, 4, 6
# The pse_type by which the vendor takes ALiBi's slopes in place of a bias.
SLOPES = 2


class Layout(Protocol):
    """Rearranges `[B, H, length, X]` for one launch, and back. Only eager has layouts."""

    def settings(self) -> dict[str, Any]:
        """The op's arguments that describe the layout."""

    def queries_in(self, rows: Array) -> Array: ...

    def queries_out(self, rows: Array) -> Array: ...

    def statistic_in(self, rows: Array) -> Array: ...

    def statistic_out(self, rows: Array) -> Array: ...

    def keys_in(self, rows: Array) -> Array: ...

    def key_gradients_out(self, rows: Array) -> Array: ...


class Masking(NamedTuple):
    """The vendor's description of a mask and a bias. In `hidden`, True hides a pair.

    `prefixes` has one entry for the whole batch, or one for each batch entry. `empty_rows` marks
    the rows that see nothing, as `[..., rows, 1]`, and is None if there can be none. `extra_keys`
    is the difference of the two lengths, if a sparse mode was chosen for one value of it.
    Each score loses its head's entry of `slopes` times its distance from the diagonal. `hidden` is
    in the terms of `layout`, and `empty_rows` in those of the call.
    """

    hidden: Array | None = None
    bias: Array | None = None
    sparse_mode: int = WHOLE_MASK
    pre_tokens: int = ANY_DISTANCE
    next_tokens: int = ANY_DISTANCE
    prefixes: Sequence[int] | None = None
    empty_rows: Array | None = None
    extra_keys: int | None = None
    slopes: Array | None = None
    layout: Layout | None = None


class Launch(NamedTuple):
    """The operands of a vendor attention op, which computes `scale * (q @ k.T + bias)`."""

    query: Array
    key: Array
    value: Array
    scale: float
    masking: Masking
    dropout: Dropout | None = None

    @property
    def qkv(self) -> tuple[Array, Array, Array]:
        return self.query, self.key, self.value

    @property
    def keep_prob(self) -> float:
        return 1 - self.dropout.p if self.dropout else 1.0

    @property
    def inner_precise(self) -> int:
        """The value 2 keeps rows that see nothing from spoiling the result, at some cost."""
        return 0 if self.masking.empty_rows is None else 2

    @property
    def inner_precise_of_inference(self) -> int:
        """With one query, the inference op has no such value."""
        return 0 if is_one(self.query.shape[2]) else self.inner_precise


class PagedLaunch(NamedTuple):
    """The inference op on a cache of `[pages, page_size, Hkv, D]`. `query` is `[T, H, D]`.

    With `query_ends`, `table` and `key_lengths` have an entry for each sequence, and otherwise for
    each token. The lengths are lists, or under GE they may be arrays.
    """

    query: Array
    key: Array
    value: Array
    table: Array
    query_ends: Any
    key_lengths: Any
    scale: float
    masking: Masking

    def operands(self) -> tuple[Array, Array, Array]:
        tokens, heads, depth = self.query.shape
        shape = (tokens, heads, 1, depth) if self.query_ends is None else (tokens, heads, depth)
        pages, page_size, kv_heads, _ = self.key.shape
        key, value = (a.reshape(pages, page_size, kv_heads * depth) for a in (self.key, self.value))
        return self.query.reshape(*shape), key, value

    def settings(self) -> dict[str, Any]:
        return {
            "num_heads": self.query.shape[1],
            "num_key_value_heads": self.key.shape[2],
            "scale": self.scale,
            "input_layout": "BNSD" if self.query_ends is None else "TND",
            "block_size": self.key.shape[1],
            "sparse_mode": self.masking.sparse_mode,
            "pre_tokens": self.masking.pre_tokens,
            "next_tokens": self.masking.next_tokens,
            "inner_precise": 0,
            "softmax_lse_flag": True,
        }


class Target(Protocol):
    def scalar(self, number: Any, dtype: torch.dtype) -> Array: ...

    def full(self, shape: Sequence[Size], number: float, dtype: torch.dtype) -> Array: ...

    def arange(self, start: Size, length: Size) -> Array: ...

    def cat(self, parts: Sequence[Array], dim: int) -> Array: ...

    def apply(self, operation: str, *args: Array) -> Array:
        """An operation of the mods' closed set."""

    def cast(self, array: Array, dtype: torch.dtype) -> Array: ...

    def lookup(self, table: Array, indices: Sequence[Array]) -> Array:
        """Indexes the leading dimensions."""

    def segment_sum(self, values: Array, segments: Array, count: Size) -> Array:
        """Adds up the 1-D `values` that have the same number in `segments`."""

    def add_to_rows(self, total: Array, start: Size, part: Array) -> Array:
        """Adds `part` to `total[:, :, start:]`, which it may overwrite."""

    def compressed_mask(self, with_prefix: bool) -> Array: ...

    def attention(self, launch: Launch) -> tuple[Array, Array, Array]:
        """The output, and the rows' maxima and sums, which are the first column of each."""

    def attention_backward(
        self, launch: Launch, grad_out: Array, out: Array, row_max: Array, row_sum: Array
    ) -> tuple[Array, Array, Array]: ...

    def decode(self, launch: Launch) -> tuple[Array, Array]:
        """The inference op: the output, and lse as `[B, H, Sq, 1]`."""

    def paged(self, launch: PagedLaunch) -> tuple[Array, Array]:
        """The output as `[T, H, D]`, and lse as `[T, H]`."""


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def build_compressed_mask(target: Target, with_prefix: bool) -> Array:
    """The pattern that the vendor's sparse modes take at every length."""
    side = 2048
    columns = target.arange(0, side).reshape(1, side)
    triangle = columns > target.arange(0, side).reshape(side, 1)
    if not with_prefix:
        return triangle
    return target.cat([triangle, (columns >= side // 2).expand(side // 2, side)], 0)
