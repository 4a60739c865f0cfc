"""npu_ext::block_states: whether each block of a mask is hidden (0), partial (1) or full (2)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu_ext.cpu import kernels as cpp_kernels
from torch_npu_ext.meta.block_lists import MAX_LENGTH, BlockGrid
from torch_npu_ext.meta.block_states import empty_states
from torch_npu_ext.mods.graph import Captures
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.ops import ascend, ascend_converters
from torch_npu_ext.ops.library import LIBRARY, define, register_converter
from torch_npu_ext.ops.routes import AUTO, plan_route
from torch_npu_ext.portable import classify as portable

# Below this, ATen is done in a few milliseconds, long before a kernel could be built.
PAIRS_WORTH_A_BUILD = 1 << 22


def _kernel(
    like: Tensor,
    mods: str,
    tensors: Sequence[Tensor],
    ints: Sequence[int],
    floats: Sequence[float],
    sizes: Sequence[int],
    hints: str = "",
) -> Tensor:
    if max(sizes, default=0) > MAX_LENGTH:
        raise ValueError(
            f"create_block_mask: got the sizes {list(sizes)}. Keep each at most {MAX_LENGTH}."
        )
    states = empty_states(like, mods, tensors, ints, floats, sizes, hints)
    arguments = (parse(mods), Captures(tensors, ints, floats), BlockGrid(*sizes[2:]), states)
    pairs = math.prod(sizes[:4])
    if pairs and like.device.type == "npu" and not ascend.may_read_host(hints):
        states.copy_(ascend.classify_in_graph(mods, arguments[1], sizes, like.device))
    elif pairs > PAIRS_WORTH_A_BUILD:
        route = plan_route(like.device, AUTO)
        route.warn_if_unexpected()
        (cpp_kernels if route.name == "cpp" else portable).classify(*arguments)
    elif pairs:
        portable.classify(*arguments)
    return states


# `like` gives the device. `sizes` is [B, H, Q_LEN, KV_LEN, *BLOCK_SIZE].
block_states = define(
    "block_states(Tensor like, str mods, Tensor[] tensors, SymInt[] ints, float[] floats, "
    'SymInt[] sizes, str hints="") -> Tensor',
    _kernel,
    empty_states,
)
LIBRARY.impl(block_states, torch.library.fallthrough_kernel, "Autograd")
register_converter(block_states, ascend_converters.convert_block_states)
