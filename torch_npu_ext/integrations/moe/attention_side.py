"""An attention rank's model: transformers' own, with stand-ins for the experts."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_npu_ext.afd import AttentionWorker
from torch_npu_ext.integrations.moe.blueprint import Blueprint
from torch_npu_ext.integrations.moe.checkpoint import Checkpoint


class RemoteExperts(nn.Module):
    """Takes the arguments of transformers' experts modules, so each family routes as it does.

    An entry in `ExpertsInterface` would not serve: the module would still load all its weights.
    """

    worker: AttentionWorker

    def __init__(self, layer: int, batch_size: int) -> None:
        super().__init__()
        self.layer, self.batch_size = layer, batch_size

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if hidden_states.shape[0] <= self.batch_size:
            return self.worker(hidden_states, top_k_index, top_k_weights, self.layer)
        return self.worker._in_parts(hidden_states, top_k_index, top_k_weights, self.layer)


class RemoteSharedExpert(nn.Module):
    """Adds nothing, since the sums from `RemoteExperts` include the shared expert."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return hidden_states.new_zeros(1)


def load_without_experts(
    checkpoint: Checkpoint,
    blueprint: Blueprint,
    batch_size: int,
    device: torch.device,
    attn_implementation: str | None,
) -> Any:
    usual = type(blueprint.model)

    def replace_experts(model: Any) -> None:
        for layer, name in enumerate(blueprint.blocks):
            block = model.get_submodule(name)
            block.experts = RemoteExperts(layer, batch_size)
            for part in blueprint.shared_parts:
                setattr(block, part, RemoteSharedExpert())

    def initialize(model: Any, config: Any) -> None:
        usual.__init__(model, config)
        replace_experts(model)

    # from_pretrained allocates whatever the constructor leaves in the model. It looks up a model's
    # traits by the name and the module of its class, so those stay.
    members = {"__init__": initialize, "__module__": usual.__module__}
    without_experts: Any = type(usual.__name__, (usual,), members)
    model = without_experts.from_pretrained(
        None,
        config=checkpoint.config(),
        state_dict=_own_weights(checkpoint, blueprint),
        dtype=blueprint.dtype,
        attn_implementation=attn_implementation,
    )
    model.__class__ = usual
    model.name_or_path = model.config.name_or_path = checkpoint.name
    model.generation_config = checkpoint.generation_config()
    # No gradient comes back from the experts, and the worker refuses inputs that need one.
    return model.requires_grad_(False).to(device)


def connect(model: nn.Module, worker: AttentionWorker) -> None:
    for module in model.modules():
        if isinstance(module, RemoteExperts):
            module.worker = worker


def _own_weights(checkpoint: Checkpoint, blueprint: Blueprint) -> dict[str, Tensor]:
    parts = ("experts", *blueprint.shared_parts)
    remote = tuple(f"{block}.{part}." for block in blueprint.blocks for part in parts)
    shapes = {
        name: weight.shape
        for name, weight in blueprint.model.state_dict().items()
        if not name.startswith(remote)
    }
    # Either of two tied weights stands for both.
    for pair in blueprint.model.all_tied_weights_keys.items():
        if absent := [name for name in pair if not checkpoint.has(name)]:
            del shapes[absent[0]]
    return {name: checkpoint.read(name, shape) for name, shape in shapes.items()}
