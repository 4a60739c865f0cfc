"""An FFN rank's experts: their weights, and the function that `FfnWorker` calls."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_npu_ext.integrations.moe.blueprint import SHARED_GATE, Blueprint
from torch_npu_ext.integrations.moe.checkpoint import Checkpoint

# The arguments of npu_grouped_matmul for groups of rows, given by their sizes, and one result.
_GROUPS_OF_ROWS = {"group_type": 0, "group_list_type": 1, "split_item": 2}


class OwnExperts(nn.Module):
    """`own` is this rank's `Config.experts_of`."""

    def __init__(
        self, checkpoint: Checkpoint, blueprint: Blueprint, own: Sequence[int], device: torch.device
    ) -> None:
        super().__init__()
        self.dtype, self.shared_id = blueprint.dtype, blueprint.experts
        has_shared = own[-1] == self.shared_id
        ids = range(own[0], own[0] + len(own) - has_shared)
        self.routed, self.shared = nn.ModuleList(), nn.ModuleList()
        for name, block in blueprint.blocks.items():
            self.routed.append(RoutedExperts(checkpoint, name, block.experts, ids, device))
            if has_shared:
                parts = {part: getattr(block, part) for part in blueprint.shared_parts}
                self.shared.append(SharedExpert(checkpoint, name, parts, device))
        self.requires_grad_(False)

    def forward(self, x: Tensor, counts: dict[int, int], layer: int) -> Tensor:
        x = x.to(self.dtype)
        routed_rows = x.shape[0] - counts.get(self.shared_id, 0)
        if routed_rows == x.shape[0]:
            return self.routed[layer](x, counts)
        shared = self.shared[layer](x[routed_rows:])
        if not routed_rows:
            return shared
        return torch.cat([self.routed[layer](x[:routed_rows], counts), shared])


class RoutedExperts(nn.Module):
    """The experts `ids` of one layer, stacked as in `whole`, transformers' module for them all."""

    def __init__(
        self, checkpoint: Checkpoint, block: str, whole: Any, ids: range, device: torch.device
    ) -> None:
        super().__init__()
        self.ids, self.activation = ids, whole.act_fn
        self.gate_up = _stack(checkpoint, block, whole.gate_up_proj, ("gate", "up"), ids, device)
        self.down = _stack(checkpoint, block, whole.down_proj, ("down",), ids, device)

    def forward(self, x: Tensor, counts: dict[int, int]) -> Tensor:
        sizes = [counts.get(expert, 0) for expert in self.ids]
        if x.is_cpu:
            groups = ((idx, rows) for idx, rows in enumerate(x.split(sizes)) if sizes[idx])
            return torch.cat([self._one_expert(idx, rows) for idx, rows in groups])
        group_list = torch.tensor(sizes, dtype=torch.int64, device=x.device)
        hidden = self._gated(_grouped_linear(x, self.gate_up, group_list))
        return _grouped_linear(hidden, self.down, group_list)

    def _one_expert(self, idx: int, x: Tensor) -> Tensor:
        hidden = self._gated(functional.linear(x, self.gate_up[idx]))
        return functional.linear(hidden, self.down[idx])

    def _gated(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.activation(gate) * up


class SharedExpert(nn.Module):
    """transformers' own modules: the MLP, and then its gate if it has one."""

    def __init__(
        self, checkpoint: Checkpoint, block: str, parts: dict[str, nn.Module], device: torch.device
    ) -> None:
        super().__init__()
        self.parts = nn.ModuleDict(copy.deepcopy(parts)).to_empty(device=device)
        for name, weight in self.parts.state_dict().items():
            weight.copy_(checkpoint.read(f"{block}.{name}", weight.shape))

    def forward(self, x: Tensor) -> Tensor:
        y = next(iter(self.parts.values()))(x)
        return self.parts[SHARED_GATE](x).sigmoid() * y if SHARED_GATE in self.parts else y


def _grouped_linear(x: Tensor, weights: Tensor, group_list: Tensor) -> Tensor:
    product = torch.ops.npu.npu_grouped_matmul
    return product([x], [weights.mT], group_list=group_list, **_GROUPS_OF_ROWS)[0]


def _stack(
    checkpoint: Checkpoint,
    block: str,
    whole: Tensor,
    projections: tuple[str, ...],
    ids: range,
    device: torch.device,
) -> nn.Parameter:
    """`whole[ids]`, from one tensor for all experts or from one for each expert and projection."""
    stack = torch.empty(len(ids), *whole.shape[1:], dtype=whole.dtype, device=device)
    if checkpoint.has(fused := f"{block}.experts.{'_'.join(projections)}_proj"):
        stack.copy_(checkpoint.read(fused, whole.shape, slice(ids.start, ids.stop)))
        return nn.Parameter(stack)
    for expert, matrix in zip(ids, stack, strict=True):
        for projection, part in zip(projections, matrix.chunk(len(projections)), strict=True):
            name = f"{block}.experts.{expert}.{projection}_proj.weight"
            part.copy_(checkpoint.read(name, part.shape))
    return nn.Parameter(stack)
