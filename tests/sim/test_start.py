"""Starting the simulator: when it does, when it refuses, and the `npu-ext sim` command."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from harness import run, run_python, skip_outside_ci

from torch_npu_ext.compat import releases
from torch_npu_ext.sim import start

pytestmark = pytest.mark.simulator
COMMAND = (Path(sys.executable).with_name("npu-ext"), "sim")


@pytest.mark.processes
def test_it_starts_only_when_asked_says_so_once_and_builds_into_the_cache(tmp_path):
    code = """
        import os, sys
        from torch_npu_ext import sim
        assert not sim.is_enabled() and "torch_npu" not in sys.modules
        assert os.listdir(sys.argv[1]) == []
        sim.enable(), sim.enable()
        from torch_npu_ext.compat.torch_import import TORCH
        assert "torch._dynamo" not in sys.modules or TORCH < (2, 13)  # whose torch_npu imports it
        import torchair, torch_npu, torch
        double = torch.compile(lambda x: x + x, backend=torchair.get_npu_backend())
        print(double(torch.ones(2).npu()).tolist())
    """
    done = run_python(code, tmp_path, TORCH_NPU_EXT_CACHE_DIR=str(tmp_path))
    assert done.stdout == "[2.0, 2.0]\n"
    assert done.stderr.count("simulated Ascend") == 1
    assert len(list(tmp_path.glob("kernels/*.so"))) == 9


@pytest.mark.processes
def test_the_command_runs_an_unchanged_script_and_its_children(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.site_ran = True")
    (tmp_path / "test_child.py").write_text(
        "import torch\ndef test_it(): assert torch.ones(2, device='npu').sum().item() == 2"
    )
    (tmp_path / "script.py").write_text(
        "import torch_npu, torch, subprocess, sys\n"
        "print(__name__, sys.argv[1:], site_ran, (torch.ones(1).npu() + 1).item(), flush=True)\n"
        "subprocess.run([sys.executable, '-m', 'pytest', '-q', 'test_child.py'], check=True)\n"
        "check = 'import sys; print(\"torch\" in sys.modules)'\n"
        "subprocess.run([sys.executable, '-c', check], check=True)\n"
        "sys.exit(7)\n"
    )
    arguments = ("script.py", "--help", "a b")
    done = run(*COMMAND, *arguments, cwd=tmp_path, status=7, PYTHONPATH=str(tmp_path))
    assert done.stdout.startswith("__main__ ['--help', 'a b'] True 2.0\n")
    assert "1 passed" in done.stdout
    assert done.stdout.endswith("False\n")
    assert done.stderr.count("simulated Ascend") == 1


@pytest.mark.processes
def test_the_command_runs_a_module_that_imports_torchair_first(tmp_path):
    (tmp_path / "first.py").write_text(
        "import torchair, torch, torch.distributed as dist\n"
        "dist.init_process_group('hccl', store=dist.HashStore(), rank=0, world_size=1)\n"
        "dist.all_reduce(torch.ones(1).npu())\n"
        "torch.npu.utilization()\n"
    )
    done = run(*COMMAND, "-m", "first", cwd=tmp_path, status=1)
    assert "line 4" in done.stderr
    assert "does not simulate the utilisation" in done.stderr


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (None, "torch_npu is not installed"),
        ("2.9.0.post1", "torch_npu 2.9.0.post1 is built for torch 2.9, but torch"),
    ],
)
def test_a_missing_or_unfit_torch_npu_says_what_to_install(monkeypatch, version, message):
    monkeypatch.setattr(
        releases, "installed", {"torch": torch.__version__, "torch_npu": version}.get
    )
    monkeypatch.setattr("torch_npu_ext.sim.state.is_enabled", False)
    series = ".".join(torch.__version__.split(".")[:2])
    with pytest.raises(RuntimeError, match=rf"{message}.*--no-deps 'torch_npu=={series}\.\*'"):
        start.enable()


# torch asks CUDA for the number of devices once, and CUDA reads the variable then.
A_GPU = """
import functools, os, torch_npu_ext, torch
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
is_visible = functools.cache(lambda: os.environ["CUDA_VISIBLE_DEVICES"] != "")
usual = torch._C._get_accelerator
torch._C._get_accelerator = lambda *args: torch.device("cuda") if is_visible() else usual(*args)
from torch_npu_ext import sim
"""


@pytest.mark.processes
@pytest.mark.quick
def test_it_hides_a_gpu_that_nobody_has_asked_for():
    code = A_GPU + "sim.enable(); print((torch.ones(1).npu() + 1).item())"
    assert run_python(code).stdout == "2.0\n"


@pytest.mark.processes
def test_it_names_the_way_out_once_torch_has_found_a_gpu():
    code = f"""{A_GPU}
is_visible()
try:
    sim.enable()
except RuntimeError as refusal:
    print(refusal, os.environ["CUDA_VISIBLE_DEVICES"])
"""
    printed = run_python(code).stdout
    assert "found a cuda device" in printed
    assert printed.endswith("install torch's CPU build. 0\n")


def test_the_command_hides_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert start.command_environment()["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.processes
@pytest.mark.quick
@pytest.mark.parametrize("first", ["import triton", "import sys; sys.modules['triton'] = None"])
def test_inductor_works_with_triton_and_without(first):
    if first == "import triton" and find_spec("triton") is None:
        skip_outside_ci("needs Triton, which comes with a CUDA build of torch")
    code = f"""
        {first}
        from torch_npu_ext import sim
        sim.enable()
        import torch
        x = torch.ones(2, device="npu", requires_grad=True)
        torch.compile(lambda x: (x * x).sum(), fullgraph=True)(x).backward()
        print(x.grad.tolist())
    """
    assert run_python(code).stdout == "[2.0, 2.0]\n"


def test_it_refuses_after_torch_npu_off_linux_and_beside_an_installed_cann(monkeypatch, tmp_path):
    monkeypatch.setattr("torch_npu_ext.sim.state.is_enabled", False)
    with pytest.raises(RuntimeError, match="torch_npu is already imported"):
        start.enable()
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="a real CANN is present"):
        start.enable()
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(RuntimeError, match="only published for Linux"):
        start.enable()


@pytest.mark.quick
@pytest.mark.processes
def test_the_command_refuses_where_canns_library_loads(tmp_path):
    build = ["g++", "-shared", "-xc++", "-", "-o", tmp_path / "libascendcl.so"]
    subprocess.run(build, input=b"", check=True)
    variables = {"LD_LIBRARY_PATH": str(tmp_path), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    done = run(*COMMAND, "-c", "print('ran')", status=1, **variables)
    assert "a real CANN is present (libascendcl.so can be loaded)" in done.stderr
    assert done.stdout == ""
