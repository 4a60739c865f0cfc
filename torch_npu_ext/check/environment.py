"""What `npu-ext doctor` reports about this machine."""

import platform
import shlex
import tempfile
from pathlib import Path

import click
import torch

from torch_npu_ext.check.device import why_absent
from torch_npu_ext.check.stack import Stack
from torch_npu_ext.compat.releases import installed
from torch_npu_ext.compat.torch_import import torch_npu_lacks_cann
from torch_npu_ext.cpu.launch import thread_pool_name
from torch_npu_ext.integrations import alias, redirect, torch_flex_on_npu
from torch_npu_ext.jit.cache import cache_folder, entry_files, folder_problem
from torch_npu_ext.jit.toolchain import (
    NO_BUILD_VARIABLE,
    BuildFailed,
    CompilerMissing,
    building_is_forbidden,
    host_instruction_set,
    host_toolchain,
)
from torch_npu_ext.meta.attention.routes import PORTABLE
from torch_npu_ext.ops.attention.routes import ROUTES
from torch_npu_ext.sim import start

_NEXT_LINE = "\n" + " " * 17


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
    return _NEXT_LINE.join(f"{name}: {state}" for name, state in states.items())


def _routes(can_build: bool, has_npu: bool) -> str:
    usable = {"npu": has_npu, "cpu": can_build}
    listed = []
    for device in filter(usable.__getitem__, usable):
        names = [
            f"{route.name} if {route.switch}=1" if route.switch else route.name
            for route in ROUTES[device]
            if route.family != PORTABLE
        ]
        listed.append(f"{', '.join(names)} ({device.upper()})")
    return ", ".join([*listed, f"{PORTABLE} (any device)"])


def cache_contents(folder: Path) -> str:
    files = entry_files(folder)
    kernels = sum(file.suffix in (".so", ".py") for file in files)
    mebibytes = sum(file.lstat().st_size for file in files) / 2**20
    return f"{kernels} kernel{'' if kernels == 1 else 's'} in {mebibytes:.1f} MiB"


def _compiler() -> tuple[str, bool]:
    """What to say of it, and whether C++ kernels can be had."""
    if building_is_forbidden():
        return f"not used: {NO_BUILD_VARIABLE}=1, so kernels come only from the cache", True
    try:
        toolchain = host_toolchain()
        with tempfile.TemporaryDirectory() as scratch:
            trial = Path(scratch) / "trial.cpp"
            trial.write_text("namespace trial {}\n")
            toolchain.build_library(trial, trial.with_suffix(".so"))
    except BuildFailed as failure:
        return f"found, but it cannot build C++.\n{failure}", False
    except CompilerMissing as missing:
        return f"none: {missing}. Install g++ or clang++, or point CXX at one.", False
    return f"{shlex.join(toolchain.command)} ({toolchain.version})", True


def print_environment() -> bool:
    """Returns whether C++ kernels can be had here."""
    compiler, can_build = _compiler()
    npu = _npu()
    folder = cache_folder()
    problem = folder_problem(folder)
    state = f"unusable: {problem}" if problem else cache_contents(folder)
    stack = Stack.of_this_process()
    facts = {
        "torch_npu_ext": installed("torch-npu-ext") or "not installed",
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": stack.torch,
        "torch_npu": stack.torch_npu or "not installed",
        "CANN": stack.cann_in_words(),
        "transformers": stack.transformers or "not installed",
        "stack": _NEXT_LINE.join(stack.verdicts()),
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
