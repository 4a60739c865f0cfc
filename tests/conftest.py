import os
import sys

# Test processes share the cores, and threads that spin while they wait would starve the others.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

from torch_npu_ext import _warnings

pytest.register_assert_rewrite("harness")


def pytest_configure(config):
    os.environ["TORCH_NPU_EXT_CACHE_DIR"] = str(config.cache.mkdir("npu_ext"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(config.cache.mkdir("inductor"))
    # A cached graph would hide a change to our fake kernels or autograd formulas.
    os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _isolated():
    torch.manual_seed(0)
    _warnings._given.clear()
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
