"""npu-ext doctor"""

import platform
import shlex
import tempfile
from importlib import metadata
from pathlib import Path

import click
import torch

from torch_npu_ext._torch_import import torch_npu_lacks_cann
from torch_npu_ext.cpu.launch import thread_pool_name
from torch_npu_ext.jit.cache import cache_folder, folder_problem
from torch_npu_ext.jit.toolchain import (
    BuildFailed,
    CompilerMissing,
    host_instruction_set,
    host_toolchain,
)


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


@click.command()
def doctor() -> None:
    """Show versions, the compiler, the kernel cache and the available routes."""
    try:
        toolchain = host_toolchain()
        compiler = f"{shlex.join(toolchain.command)} ({toolchain.version})"
        with tempfile.TemporaryDirectory() as scratch:
            trial = Path(scratch) / "trial.cpp"
            trial.write_text("namespace trial {}\n")
            toolchain.build_library(trial, trial.with_suffix(".so"))
        routes = "cpp (CPU), portable (any device)"
    except BuildFailed as failure:
        compiler = f"found, but it cannot build C++.\n{failure}"
        routes = "portable (any device)"
    except CompilerMissing as missing:
        compiler = f"none: {missing}. Install g++ or clang++, or point CXX at one."
        routes = "portable (any device)"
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
        "routes": routes,
    }
    for name, fact in facts.items():
        click.echo(f"{name:<16} {fact}")
    if torch_npu_lacks_cann():
        click.echo(
            "\ntorch_npu is installed but CANN is not, so a plain `import torch` fails while it "
            "loads torch_npu. Import torch_npu_ext first, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )
