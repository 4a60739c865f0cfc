"""A model with its inputs, on the CPU, and a user's own class as one."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_npu_ext.bench.models.job import BadRequest, Settings, Source
from torch_npu_ext.bench.models.user_files import import_file
from torch_npu_ext.compat.dispatcher import tree_flatten


class Workload(NamedTuple):
    model: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    batch_size: int
    tolerance: float


def file_workload(source: Source, settings: Settings) -> Workload:
    classes = {
        name: value
        for name, value in vars(import_file(Path(source.location))).items()
        if isinstance(value, type) and issubclass(value, torch.nn.Module)
    }
    if source.name not in classes:
        near = difflib.get_close_matches(source.name, classes, cutoff=0)
        raise BadRequest(
            f"--only: {source.location} has no torch.nn.Module class {source.name}. "
            + (f"The nearest are: {', '.join(near)}." if near else "Define one there.")
        )
    if not hasattr(classes[source.name], "get_example_inputs"):
        raise BadRequest(
            f"--only: class {source.name} has no get_example_inputs(). "
            "Add that method, and return the arguments of forward from it."
        )
    model: Any = classes[source.name]()
    inputs = model.get_example_inputs()
    if isinstance(inputs, Mapping):
        args, kwargs = (), dict(inputs)
    else:
        args, kwargs = tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), {}
    leaves = tree_flatten((args, kwargs))[0]
    batch_size = next((len(x) for x in leaves if isinstance(x, torch.Tensor) and x.dim()), 1)
    loose = settings.precision in ("float16", "amp") or (
        settings.training and settings.device != "cpu"
    )
    return Workload(model, args, kwargs, batch_size, 1e-3 if loose else 1e-4)
