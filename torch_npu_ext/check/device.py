"""Finds the `npu` device for the commands, and compiles for it."""

import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch

from torch_npu_ext.attention.explanation import EAGER, INDUCTOR, TORCHAIR
from torch_npu_ext.compat.torch_import import torch_npu_lacks_cann
from torch_npu_ext.sim import start


def why_absent() -> str | None:
    """Imports torch_npu if it can load. It never starts the simulator."""
    if start.is_enabled():
        return None
    if importlib.util.find_spec("torch_npu") is None:
        return "torch_npu is not installed"
    if torch_npu_lacks_cann():
        return "CANN is not installed"
    try:
        npu = importlib.import_module("torch_npu").npu
    except ImportError as error:
        return f"torch_npu fails to load: {error}"
    return None if npu.is_available() else "CANN finds no device"


def is_simulated() -> bool:
    return start.is_enabled()


def device_name() -> str:
    name = str(torch.get_device_module("npu").get_device_name())
    return f"simulated {name}" if is_simulated() else name


def why_unavailable(mode: str) -> str | None:
    """Inductor needs a compiler for Ascend kernels, and torch_npu does not bring one."""
    backend = os.environ.get("TORCHINDUCTOR_NPU_BACKEND", "default")
    if mode != INDUCTOR or is_simulated() or backend not in ("default", "triton_experimental"):
        return None
    try:
        metadata.version("triton-ascend")
    except metadata.PackageNotFoundError:
        return "Inductor's compiler for Ascend is not installed. Run: pip install triton-ascend"
    return None


def in_mode(function: Callable[..., Any], mode: str, dynamic: bool = False) -> Callable[..., Any]:
    """Compiles it whole, and drops what was compiled before, which counts towards a limit."""
    if mode == EAGER:
        return function
    torch.compiler.reset()
    backend = importlib.import_module("torchair").get_npu_backend() if mode == TORCHAIR else mode
    # torch says this of each backward graph from torchair, and the user can do nothing about it.
    warnings.filterwarnings("ignore", "Your compiler for AOTAutograd is returning")
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
