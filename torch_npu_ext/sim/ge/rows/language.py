"""The vendor's ops for language models as GE ops, over the same code as in eager."""

from torch import Tensor

from torch_npu_ext.sim.ge.table import row
from torch_npu_ext.sim.vendor import norms, rotary, swiglu
from torch_npu_ext.sim.vendor.checks import Checks
from torch_npu_ext.sim.vendor.grouped_matmul import grouped_matmul
from torch_npu_ext.sim.vendor.moe_finalize import finalize_routing
from torch_npu_ext.sim.vendor.moe_gating import choose_experts
from torch_npu_ext.sim.vendor.moe_routing import route_tokens

_ROTARY_MUL_SPELLINGS = {"cos": "r1", "sin": "r2"}
_FINALIZE_SPELLINGS = {
    "expanded_permuted_rows": "expanded_x",
    "skip1": "x1",
    "skip2": "x2",
    "expanded_src_to_dst_row": "expanded_row_idx",
    "export_for_source_row": "expert_idx",
}


@row("RmsNorm")
def rms_norm(x: Tensor, gamma: Tensor, *, epsilon: float) -> tuple[Tensor, ...]:
    return norms.rms_norm(Checks("RmsNorm"), x, gamma, epsilon)


@row("RmsNormGrad")
def rms_norm_grad(dy: Tensor, x: Tensor, rstd: Tensor, gamma: Tensor) -> tuple[Tensor, ...]:
    return norms.rms_norm_backward(Checks("RmsNormGrad"), dy, x, gamma, rstd)


@row("AddRmsNorm")
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, *, epsilon: float) -> tuple[Tensor, ...]:
    return norms.add_rms_norm("AddRmsNorm", x1, x2, gamma, epsilon)


@row("SwiGlu")
def swi_glu(x: Tensor, *, dim: int) -> Tensor:
    return swiglu.swiglu(Checks("SwiGlu"), x, dim)


@row("SwiGluGrad")
def swi_glu_grad(y_grad: Tensor, x: Tensor, *, dim: int) -> Tensor:
    return swiglu.swiglu_backward(Checks("SwiGluGrad"), y_grad, x, dim)


@row("RotaryMul")
def rotary_mul(x: Tensor, r1: Tensor, r2: Tensor) -> Tensor:
    check = Checks("RotaryMul", _ROTARY_MUL_SPELLINGS)
    _check_rotary_mul(check, x)
    return rotary.rotary(check, x, r1, r2, "half")


@row("RotaryMulGrad")
def rotary_mul_grad(x: Tensor, r1: Tensor, r2: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    check = Checks("RotaryMulGrad", _ROTARY_MUL_SPELLINGS)
    _check_rotary_mul(check, x)
    return rotary.rotary_backward(check, dy, x, r1, r2, "half")


@row("RotaryPositionEmbedding")
def rotary_position_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, rotate: Tensor | None = None, *, mode: int
) -> Tensor:
    check = Checks("RotaryPositionEmbedding")
    return rotary.rotary(check, x, cos, sin, _rotary_mode(check, mode), rotate)


@row("RotaryPositionEmbeddingGrad")
def rotary_position_embedding_grad(
    dy: Tensor, cos: Tensor, sin: Tensor, x: Tensor | None, *, mode: int
) -> tuple[Tensor, ...]:
    check = Checks("RotaryPositionEmbeddingGrad")
    if x is None:
        check.not_simulated("x", None)
    return rotary.rotary_backward(check, dy, x, cos, sin, _rotary_mode(check, mode))


@row("GroupedMatmul")
def grouped_matmul_row(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor],
    scale: list[Tensor],
    offset: list[Tensor],
    antiquant_scale: list[Tensor],
    antiquant_offset: list[Tensor],
    group_list: Tensor | None,
    *,
    split_item: int,
    dtype: int,
    group_type: int,
    group_list_type: int,
    act_type: int,
    tuning_config: list[int] | None = None,
) -> list[Tensor]:
    """`dtype` counts only with quantisation. Without it, the result has the dtype of x."""
    return grouped_matmul(
        Checks("GroupedMatmul"),
        x,
        weight,
        group_type,
        bias=_unless_placeholder(bias),
        group_list=group_list,
        split_item=split_item,
        group_list_type=group_list_type,
        act_type=act_type,
        tuning_config=tuning_config,
        scale=_unless_placeholder(scale),
        offset=_unless_placeholder(offset),
        antiquant_scale=_unless_placeholder(antiquant_scale),
        antiquant_offset=_unless_placeholder(antiquant_offset),
    )


@row("MoeGatingTopKSoftmax")
def moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None, *, k: int) -> tuple[Tensor, ...]:
    return choose_experts("MoeGatingTopKSoftmax", x, finished, k)


@row("MoeInitRoutingV3")
def moe_init_routing_v3(
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None,
    *,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int],
    row_idx_type: int,
) -> tuple[Tensor, ...]:
    """This is what `npu_moe_init_routing_v2` becomes."""
    return route_tokens(
        "MoeInitRoutingV3",
        x,
        expert_idx,
        scale=scale,
        active_num=active_num,
        expert_capacity=expert_capacity,
        expert_num=expert_num,
        drop_pad_mode=drop_pad_mode,
        expert_tokens_num_type=expert_tokens_num_type,
        expert_tokens_num_flag=expert_tokens_num_flag,
        quant_mode=quant_mode,
        active_expert_range=active_expert_range,
        row_idx_type=row_idx_type,
    )


@row("MoeFinalizeRouting", same_dtype=("expanded_x", "scales"))
def moe_finalize_routing(
    expanded_x: Tensor,
    x1: Tensor,
    x2: Tensor | None,
    bias: Tensor,
    scales: Tensor,
    expanded_row_idx: Tensor,
    expanded_expert_idx: Tensor,
) -> Tensor:
    spellings = {**_FINALIZE_SPELLINGS, "export_for_source_row": "expanded_expert_idx"}
    check = Checks("MoeFinalizeRouting", spellings)
    return finalize_routing(
        check, expanded_x, x1, x2, bias, scales, expanded_row_idx, expanded_expert_idx
    )


@row("MoeFinalizeRoutingV2")
def moe_finalize_routing_v2(
    expanded_x: Tensor,
    expanded_row_idx: Tensor,
    x1: Tensor | None,
    x2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expert_idx: Tensor | None,
    *,
    drop_pad_mode: int,
    k: int,
) -> Tensor:
    check = Checks("MoeFinalizeRoutingV2", _FINALIZE_SPELLINGS)
    return finalize_routing(
        check, expanded_x, x1, x2, bias, scales, expanded_row_idx, expert_idx, drop_pad_mode, k
    )


def _check_rotary_mul(check: Checks, x: Tensor) -> None:
    """RotaryMul is older than the eager kernel, and the vendor avoids it for other head sizes."""
    check.rank("x", x, 4)
    check.require(x.size(3) % 64 == 0, "the head size", x.size(3), "64 must divide it")


def _rotary_mode(check: Checks, mode: int) -> str:
    if mode not in range(len(rotary.MODES)):
        check.not_simulated("mode", mode)
    return rotary.MODES[mode]


def _unless_placeholder(tensors: list[Tensor]) -> list[Tensor]:
    """The converter feeds one tensor of shape [0] in place of a list that is not given."""
    return [] if [tensor.shape for tensor in tensors] == [(0,)] else tensors
