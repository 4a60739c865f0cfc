"""Remembers how we made a mask's lists, such as from which band. Dynamo traces this file.

Block lists are binding, and a graph cannot read them. Only this mark lets it use the vendor's
causal and band modes for a BlockMask.
"""

from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask


def _lists(mask: BlockMask) -> tuple[Tensor | None, ...]:
    return mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices


def _layout(mask: BlockMask) -> tuple[int, ...]:
    return *mask.seq_lengths, *mask.BLOCK_SIZE


def set_mark(mask: BlockMask, mark: str) -> None:
    mask._npu_ext_mark = (mark, _lists(mask), _layout(mask))  # type: ignore[attr-defined]


def mark_of(mask: BlockMask) -> str:
    """The mark, unless a list or a size has been replaced since."""
    if not hasattr(mask, "_npu_ext_mark"):
        return ""
    mark, lists, layout = mask._npu_ext_mark
    for then, now in zip(lists, _lists(mask), strict=True):
        if then is not now:
            return ""
    return str(mark) if layout == _layout(mask) else ""
