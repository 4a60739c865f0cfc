"""Takes an eager call on the CPU straight to its kernel, if one of its form has been checked."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from torch_npu_ext.attention.arguments import Operands, route_in, unpacked
from torch_npu_ext.attention.layout import in_order_of
from torch_npu_ext.attention.op_call import call_eagerly, with_mods
from torch_npu_ext.compat.tracing import never_compiled
from torch_npu_ext.mods.recording import OutsideClosedSet
from torch_npu_ext.mods.tracer import Mod, trace
from torch_npu_ext.ops.attention.direct_forward import known_form
from torch_npu_ext.ops.attention.routes import AUTO, FLEX

_CPU = torch.device("cpu")


@never_compiled
def attend_again(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None,
    block_mask: BlockMask | None,
    scale: float | None,
    enable_gqa: bool,
    kernel_options: Mapping[str, Any] | None,
    mask_mod: Mod | None,
    dropout_p: float,
    only_out: bool,
) -> Sequence[Tensor] | None:
    """None unless all that `prepare` checks is known to hold, or is checked here in its order."""
    if (
        (form := known_form(query, key, value)) is None
        or (form.is_grouped and not enable_gqa)
        or (scale is not None and type(scale) is not float)
        or type(dropout_p) not in (float, int)
        or dropout_p
    ):
        return None
    lists: list[Tensor] = []
    grid: list[int] = []
    if block_mask is not None:
        mask_mod, lists, grid = unpacked(block_mask, mask_mod)
    if mask_mod is None and form.shares_keys:
        return None
    route = AUTO if kernel_options is None else route_in(FLEX, kernel_options)
    try:
        mods, captures = trace(score_mod, mask_mod, form.score_dtype, _CPU)
    except OutsideClosedSet:
        return None
    results = form.run(query, key, value, mods, captures, lists, grid, scale, route, only_out)
    if results is None:
        # Starting again would run the mods twice. Only the NPU reads the hint and the mark.
        operands = Operands(query, key, value, lists, grid, scale, route, False, "", dropout_p)
        results = [*call_eagerly(with_mods(operands, mods, captures), only_out)]
    results[0] = in_order_of(query, results[0])
    return results
