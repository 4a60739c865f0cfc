"""A fresh copy of a model and its inputs, which takes steps."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.bench.models.compiling import mark_batch_axis
from torch_npu_ext.bench.models.job import Settings
from torch_npu_ext.bench.models.workload import Workload
from torch_npu_ext.compat.dispatcher import tree_flatten, tree_unflatten

_AUTOCAST_DTYPES = {"cpu": torch.bfloat16, "npu": torch.float16}


class Stepper:
    def __init__(
        self, workload: Workload, settings: Settings, learning_rate: float, reference: bool = False
    ) -> None:
        """The reference is in float64, and so on the CPU: an NPU would compute it in float32."""
        self.device = "cpu" if reference else settings.device
        self.training = settings.training
        self.autocast = settings.precision == "amp" and not reference
        self.model = copy.deepcopy(workload.model).train(settings.training)
        self.forward: Callable[..., Any] = self.model

        precision = settings.precision
        dtypes = [] if precision is None or precision == "amp" else [getattr(torch, precision)]
        # The reference starts from the rounded values, so that it solves the same problem.
        dtypes += [torch.float64] * reference
        for dtype in dtypes:
            self.model.to(dtype)
        self.model.to(self.device)

        def copied(tensor: Tensor) -> Tensor:
            result = tensor.detach().clone()
            for dtype in dtypes if tensor.is_floating_point() else ():
                result = result.to(dtype)
            return result.to(self.device).requires_grad_(tensor.requires_grad)

        leaves, layout = tree_flatten((workload.args, workload.kwargs))
        leaves = [copied(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.args, self.kwargs = tree_unflatten(leaves, layout)
        self.inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if settings.dynamic == "batch":
            for tensor in self.inputs:
                mark_batch_axis(tensor, workload.batch_size)

        parameters = list(self.model.parameters())
        self.leaves = [*parameters, *self.inputs]
        self.optimizer = None
        if settings.training and settings.device != "cpu" and parameters:
            self.optimizer = torch.optim.SGD(parameters, learning_rate, foreach=False)

    def step(self) -> tuple[Any, Tensor | None]:
        """The prediction, and in training the loss."""
        if not self.training:
            with torch.no_grad(), self._precision():
                return self.forward(*self.args, **self.kwargs), None
        self.clear_gradients()
        with self._precision():
            prediction = self.forward(*self.args, **self.kwargs)
            loss = _loss(prediction)
        loss.backward()
        if self.optimizer is not None:
            self.optimizer.step()
        return prediction, loss

    def clear_gradients(self) -> None:
        for leaf in self.leaves:
            leaf.grad = None

    def wait(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device, _AUTOCAST_DTYPES[self.device], enabled=self.autocast)


def named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """The tensors and numbers in nested containers, each with its path."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, (int, float)):
        yield name, torch.tensor(value)
    elif isinstance(value, Mapping):
        for key, entry in value.items():
            yield from named_tensors(f"{name}.{key}", entry)
    elif isinstance(value, (list, tuple)):
        for index, entry in enumerate(value):
            yield from named_tensors(f"{name}.{index}", entry)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from named_tensors(f"{name}.{field.name}", getattr(value, field.name))


def _loss(prediction: Any) -> Tensor:
    if isinstance(prediction, Mapping) and prediction.get("loss") is not None:
        return prediction["loss"]
    means = [tensor.mean() for _, tensor in named_tensors("", prediction) if tensor.requires_grad]
    if not means:
        raise ValueError("--training: no output of the model has a gradient. Use --inference.")
    return sum(means[1:], means[0]) / len(means)
