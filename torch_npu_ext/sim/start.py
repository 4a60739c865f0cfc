"""Decides whether the simulator may start, and starts it."""

import contextlib
import ctypes
import importlib
import io
import os
import sys
import threading
from pathlib import Path

import torch

from torch_npu_ext.compat import releases
from torch_npu_ext.compat.transformers import was_told_of_no_torch_npu
from torch_npu_ext.sim import chips, cuda_build, state

NOTICE = (
    "torch_npu_ext: `npu` is a simulated Ascend. It computes on the CPU, so its timings mean "
    "nothing and its results are not hardware results."
)
# Set for the processes under `npu-ext sim`, which has given the notice for them all.
_UNDER_COMMAND = "TORCH_NPU_EXT_SIM_COMMAND"

_lock = threading.RLock()


class CannotStart(RuntimeError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The simulated Ascend cannot start: {reason}")


def is_enabled() -> bool:
    """Whether `npu` tensors in this process are simulated."""
    return state.is_enabled


def _real_cann() -> str | None:
    """What shows that CANN is installed, if anything does."""
    with contextlib.suppress(OSError):
        if not hasattr(ctypes.CDLL("libascendcl.so"), "sim_host_reads"):
            return "libascendcl.so can be loaded"
    home = os.environ.get("ASCEND_HOME_PATH", "")
    return f"ASCEND_HOME_PATH is {home}" if os.path.isdir(home) else None


def obstacle() -> str | None:
    """Why the simulator cannot start in this process, and the way out."""
    if sys.platform != "linux":
        return "torch_npu is only published for Linux."
    if (sign := _real_cann()) is not None:
        return (
            f"a real CANN is present ({sign}). Use the device, or a shell that has not sourced "
            "CANN's set_env.sh."
        )
    if (chip := chips.requested_name()) not in chips.CHIPS:
        return f"{chips.VARIABLE} is {chip!r}. Set it to one of {', '.join(chips.CHIPS)}."
    if releases.installed("torch_npu") is None:
        command = releases.install_command_for_torch_npu(torch.__version__)
        return f"torch_npu is not installed. Install this package's npu extra, and run: {command}"
    if (mismatch := releases.torch_npu_mismatch()) is not None:
        return mismatch
    if "torch_npu" in sys.modules:
        return "torch_npu is already imported. Call sim.enable() first, or use `npu-ext sim`."
    if was_told_of_no_torch_npu():
        return (
            "transformers has already found no NPU, and keeps that answer. Call sim.enable() "
            "before you import transformers, or use `npu-ext sim`."
        )
    return None


def enable() -> None:
    """Imports torch_npu over the simulated runtime, for the rest of the process."""
    with _lock:
        if state.is_enabled:
            return
        if (reason := obstacle()) is not None:
            raise CannotStart(reason)
        if (rival := cuda_build.hide_gpus()) is not None:
            raise CannotStart(
                f"torch has found a {rival} device, and torch_npu refuses a second accelerator. "
                "Use `npu-ext sim`, call sim.enable() before anything asks for a GPU, or install "
                "torch's CPU build."
            )
        from torch_npu_ext.sim import aclgraph, cann, counting, dispatch, inductor, interpreter
        from torch_npu_ext.sim.ge import engine

        state.chip = chips.CHIPS[chips.requested_name()]
        cann.runtime().sim_set_chip(state.chip.soc_name.encode(), state.chip.cann.encode())
        aclgraph.install()
        interpreter.install()  # Before torch_npu, whose older releases import Triton.
        # With the queue on, torch_npu's own copies would run on another thread, after our kernels.
        os.environ["TASK_QUEUE_ENABLE"] = "0"
        # Otherwise a child process, such as a compile worker, would die in `import torch`.
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        cuda_build.drop_transfers()
        # On import, torch_npu prints that ASCEND_HOME_PATH is not set.
        with (
            contextlib.redirect_stdout(io.StringIO()),
            cuda_build.allocator_keys_set_aside(cann.runtime()),
        ):
            importlib.import_module("torch_npu")
        dispatch.install()
        counting.watch_stream_handles()
        engine.install()
        inductor.install()
        state.is_enabled = True
        if _UNDER_COMMAND not in os.environ:
            print(NOTICE, file=sys.stderr)


def command_environment() -> dict[str, str]:
    """The environment in which a Python process starts the simulator by itself."""
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH", "")]
    python_path = os.pathsep.join(filter(None, paths))
    return {
        **os.environ,
        cuda_build.VISIBLE_GPUS: "",
        "PYTHONPATH": python_path,
        _UNDER_COMMAND: "1",
    }
