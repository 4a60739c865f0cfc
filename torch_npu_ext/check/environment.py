"""What `npu-ext doctor` reports about this machine."""

import platform
import shlex
import tempfile
from importlib import metadata
from pathlib import Path

import click
import torch

from torch_npu_ext.check.device import why_absent
from torch_npu_ext.compat.torch_import import torch_npu_lacks_cann
from torch_npu_ext.cpu.launch import thread_pool_name
from torch_npu_ext.integrations import alias, redirect, torch_flex_on_npu
from torch_npu_ext.jit.cache import cache_folder, folder_problem
from torch_npu_ext.jit.toolchain import (
    BuildFailed,
    CompilerMissing,
    host_instruction_set,
    host_toolchain,
)
from torch_npu_ext.meta.attention.routes import PORTABLE
from torch_npu_ext.ops.attention.routes import ROUTES
from torch_npu_ext.sim import start


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _npu() -> str:
    """Imports torch_npu if it can load, so that the patches which wait for it are reported."""
    if start.is_enabled():
        return "simulated: it computes on the CPU"
    if (absence := why_absent()) is not None:
        return f"absent: {absence}"
    npu = torch.get_device_module("npu")
    return f"hardware: {npu.device_count()} x {npu.get_device_name(0)}"


def _simulator(can_build: bool) -> str:
    if start.is_enabled():
        return "running"
    if (reason := start.obstacle()) is not None:
        return f"cannot start: {reason}"
    return "can start: npu-ext sim script.py" if can_build else "cannot start: it needs a compiler."


def _patches() -> str:
    states = {
        **alias.states(),
        **torch_flex_on_npu.states(),
        "the redirect of torch's flex_attention": redirect.state(),
    }
    return ("\n" + " " * 17).join(f"{name}: {state}" for name, state in states.items())


def _routes(can_build: bool, has_npu: bool) -> str:
    usable = {"npu": has_npu, "cpu": can_build}
    listed = []
    for device in filter(usable.__getitem__, usable):
        names = [route.name for route in ROUTES[device] if route.family != PORTABLE]
        listed.append(f"{', '.join(names)} ({device.upper()})")
    return ", ".join([*listed, f"{PORTABLE} (any device)"])


def print_environment() -> bool:
    """Returns whether C++ can be built here."""
    can_build = False
    try:
        toolchain = host_toolchain()
        compiler = f"{shlex.join(toolchain.command)} ({toolchain.version})"
        with tempfile.TemporaryDirectory() as scratch:
            trial = Path(scratch) / "trial.cpp"
            trial.write_text("namespace trial {}\n")
            toolchain.build_library(trial, trial.with_suffix(".so"))
        can_build = True
    except BuildFailed as failure:
        compiler = f"found, but it cannot build C++.\n{failure}"
    except CompilerMissing as missing:
        compiler = f"none: {missing}. Install g++ or clang++, or point CXX at one."
    npu = _npu()
    folder = cache_folder()
    problem = folder_problem(folder)
    state = f"unusable: {problem}" if problem else f"{len(list(folder.glob('*.so')))} kernels"
    facts = {
        "torch_npu_ext": _version("torch-npu-ext"),
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "torch_npu": _version("torch-npu"),
        "transformers": _version("transformers"),
        "compiler": compiler,
        "instruction set": host_instruction_set(),
        "threads": f"{torch.get_num_threads()}, from {thread_pool_name()}",
        "cache folder": f"{folder} ({state})",
        "npu": npu,
        "simulator": _simulator(can_build),
        "patches": _patches(),
        "routes": _routes(can_build, has_npu=not npu.startswith("absent")),
    }
    for name, fact in facts.items():
        click.echo(f"{name:<16} {fact}")
    if torch_npu_lacks_cann():
        click.echo(
            "\ntorch_npu is installed but CANN is not, so a plain `import torch` fails while it "
            "loads torch_npu. Import torch_npu_ext first, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )
    return can_build
