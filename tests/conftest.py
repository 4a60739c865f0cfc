import gc
import os
import sys
from importlib import import_module
from importlib.util import find_spec

# Test processes share the cores, and threads that spin while they wait would starve the others.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# torch would make a GPU the default device of a mask, and torch_npu refuses to load beside one.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest

# Ours comes first: with torch_npu installed but no CANN, a plain `import torch` fails.
from torch_npu_ext import _warnings, sim
from torch_npu_ext.compat.torch_import import TORCH, torch_npu_lacks_cann

# isort: split
import torch
from torch._subclasses import FakeTensorMode

# Tracing makes millions of objects, and at the usual rate the collector takes a sixth of the time.
gc.set_threshold(100_000, 20, 20)
pytest.register_assert_rewrite("harness", "afd_faults", "afd_oracle", "afd_ranks")
pytest_plugins = ["tiers"]

HAS_TORCH_NPU = find_spec("torch_npu") is not None
SIMULATED = sim.is_enabled() or torch_npu_lacks_cann()
NPU_FOLDERS = ["generated", "npu", "sim"]
collect_ignore = [] if HAS_TORCH_NPU else NPU_FOLDERS


def pytest_configure(config):
    os.environ["TORCH_NPU_EXT_CACHE_DIR"] = str(config.cache.mkdir("npu_ext"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(config.cache.mkdir("inductor"))
    # A cached graph would hide a change to our fake kernels or autograd formulas.
    os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # Inductor's own loops are not under test. Scalar ones build in half the time, with no probes.
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
    only_distributes = config.getoption("dist", "no") != "no"
    if SIMULATED and not only_distributes:
        sim.enable()
    elif HAS_TORCH_NPU and not SIMULATED:
        import torch_npu  # noqa: F401
    if TORCH < (2, 13) and not only_distributes:
        do_on_this_thread_what_torch_does_once()


def do_on_this_thread_what_torch_does_once():
    """Many tests compile in a thread. Older releases crash after it ends, if it was the first.

    They go on using a device guard and two dicts that were freed with that thread.
    """
    with FakeTensorMode():
        pass
    import_module("torch._inductor.cudagraph_trees")


def pytest_report_header():
    if HAS_TORCH_NPU:
        return f"npu: {'SIMULATED' if SIMULATED else 'hardware'}"
    return "npu: torch_npu is not installed here, so the NPU tests are left out"


@pytest.hookimpl(tryfirst=True)  # -m must see the new mark.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.parent.name in NPU_FOLDERS:
            item.add_marker("npu")
    absent = "simulator" if HAS_TORCH_NPU else "npu"
    if not SIMULATED:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(absent)])
        items[:] = [item for item in items if not item.get_closest_marker(absent)]


@pytest.fixture(scope="session")
def npu():
    """The device of every NPU test: the hardware where CANN is installed, else the simulator."""
    return torch.device("npu", torch.npu.current_device())


@pytest.fixture(autouse=True)
def _isolated():
    torch.manual_seed(0)
    _warnings._given.clear()
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
