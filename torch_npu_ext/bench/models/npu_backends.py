"""Picks one of torch_npu's Inductor backends for a model, and the environment that selects it."""

import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch_npu_ext.bench.models.job import BadRequest, Job, Settings

SHIPPED_TABLE = Path(__file__).with_name("npu_backend_config.json")
_FOR_UNLISTED = "dvm"
_BACKEND = "TORCHINDUCTOR_NPU_BACKEND"
_AKG = "TORCHINDUCTOR_USE_AKG"
_MFUSION = "TORCHINDUCTOR_ENABLE_MFUSION"


class NpuBackend(NamedTuple):
    variables: dict[str, str]
    packages: dict[str, str]  # its compiler: what to install, for each module that it imports


NPU_BACKENDS = {
    "mlir": NpuBackend({_BACKEND: "mlir"}, {"torch_mlir": "torch-mlir"}),
    "dvm": NpuBackend({_BACKEND: "dvm"}, {}),  # built into torch_npu
    "akg": NpuBackend({_BACKEND: "mlir", _AKG: "1"}, {"torch_mlir": "torch-mlir", "akg": "akg"}),
    "triton": NpuBackend({_BACKEND: "default"}, {"triton": "triton-ascend"}),
    "triton_experimental": NpuBackend(
        {_BACKEND: "triton_experimental"}, {"triton": "triton-ascend"}
    ),
}


def read_table(file: Path) -> dict[str, str]:
    def malformed(problem: str) -> BadRequest:
        return BadRequest(
            f"--npu-backend-config {file}: {problem}. Write a JSON object such as "
            f'{{"llama": "mlir"}}, with backends from {", ".join(NPU_BACKENDS)}.'
        )

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for model, backend in pairs:
            if entries.setdefault(model.strip(), backend) != backend:
                raise malformed(f"{model!r} is listed twice, with different backends")
        return entries

    try:
        # Given bytes, json recognises a BOM and UTF-16.
        table = json.loads(file.read_bytes(), object_pairs_hook=unambiguous)
    except (OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise malformed(f"it cannot be read as JSON ({error})") from None
    if not isinstance(table, dict):
        raise malformed(f"it holds a {type(table).__name__}")
    for model, backend in table.items():
        if not isinstance(backend, str) or backend not in NPU_BACKENDS:
            raise malformed(f"{model!r} has the unknown backend {backend!r}")
    return table


def choose(flag: str, table: Mapping[str, str], model: str, settings: Settings) -> str | None:
    """The backend that will run, or None if none of the vendor's has a part in the run."""
    if not settings.uses_npu_inductor:
        return None
    named = table.get(model) if flag == "default" else flag
    if named is None:
        return None if settings.simulated else _FOR_UNLISTED
    asked = f"the table's {named} for {model}" if flag == "default" else f"--npu-backend {named}"
    packages = NPU_BACKENDS[named].packages
    if missing := [packages[name] for name in packages if not importlib.util.find_spec(name)]:
        raise BadRequest(
            f"{asked} needs a compiler that is not installed. "
            f"Install {' and '.join(missing)}, or pick another backend."
        )
    if settings.simulated:
        raise BadRequest(
            f"{asked} builds kernels that the simulator cannot run. Use an NPU, or name no "
            "backend: Inductor then calls each op's ATen kernel."
        )
    return named


def environment_for(job: Job, inherited: Mapping[str, str]) -> dict[str, str]:
    variables = {k: v for k, v in inherited.items() if k not in (_BACKEND, _AKG, _MFUSION)}
    if job.npu_backend is not None:
        variables |= NPU_BACKENDS[job.npu_backend].variables
    if job.settings.mfusion and job.settings.backend == "inductor":
        variables[_MFUSION] = "1"
    return variables
