"""npu_ext::block_states: whether each block of a mask is hidden (0), partial (1) or full (2)."""

import math
from collections.abc import Sequence

from torch import Tensor

from torch_npu_ext.compat.torchair import register_converter
from torch_npu_ext.cpu import route as cpp
from torch_npu_ext.meta.attention.arguments import is_on_npu
from torch_npu_ext.meta.attention.block_lists import MAX_LENGTH
from torch_npu_ext.meta.attention.block_states import MaskSizes, empty_states
from torch_npu_ext.meta.attention.hints import parse_hints
from torch_npu_ext.mods.graph import Captures
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.npu import classify as npu
from torch_npu_ext.npu.pairs import Renderer
from torch_npu_ext.npu.targets.eager import EagerTarget
from torch_npu_ext.ops.attention import converters
from torch_npu_ext.ops.attention.jobs import may_read_host
from torch_npu_ext.ops.attention.routes import warn_of_portable
from torch_npu_ext.ops.library import define, register_vmap_by_loop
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
    program, named_sizes = parse(mods), MaskSizes(*sizes)
    captures = Captures(tensors=tensors, ints=ints, floats=floats)
    if not (pairs := math.prod(named_sizes.extents)):
        return states
    if is_on_npu(like) and not may_read_host(parse_hints(hints)):
        renderer = Renderer(captures, like.device, EagerTarget(like.device), named_sizes.extents)
        return states.copy_(npu.block_states(renderer, program, named_sizes, under_ge=False))
    classify = portable.classify
    if like.is_cpu and pairs > PAIRS_WORTH_A_BUILD:
        if obstacle := cpp.obstacle():
            warn_of_portable(obstacle)
        else:
            classify = cpp.classify
    classify(program, captures, named_sizes.grid, states)
    return states


# `like` gives the device. MaskSizes names the entries of `sizes`.
block_states = define(
    "block_states(Tensor like, str mods, Tensor[] tensors, SymInt[] ints, float[] floats, "
    'SymInt[] sizes, str hints="") -> Tensor',
    _kernel,
    empty_states,
)
register_vmap_by_loop(block_states)
register_converter(block_states, converters.convert_block_states)
