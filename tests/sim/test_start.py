"""Starting the simulator: when it does, when it refuses, and the `npu-ext sim` command."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from harness import run, run_python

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
        assert "torch._dynamo" not in sys.modules
        import torchair, torch_npu, torch
        double = torch.compile(lambda x: x + x, backend=torchair.get_npu_backend())
        print(double(torch.ones(2).npu()).tolist())
    """
    done = run_python(code, tmp_path, TORCH_NPU_EXT_CACHE_DIR=str(tmp_path))
    assert done.stdout == "[2.0, 2.0]\n"
    assert done.stderr.count("simulated Ascend") == 1
    assert len(list(tmp_path.glob("kernels/*.so"))) == 8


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
    )
    done = run(*COMMAND, "-m", "first", cwd=tmp_path, status=1)
    assert "line 3" in done.stderr
    assert "HcclGet" in done.stderr


@pytest.mark.parametrize(
    ("version", "message"),
    [(None, "torch_npu is not installed"), ("2.14.0", "knows torch_npu 2.13.0, but 2.14.0")],
)
def test_a_missing_or_unknown_torch_npu_says_what_to_install(monkeypatch, version, message):
    def installed(name):
        if version is None:
            raise metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(metadata, "version", installed)
    monkeypatch.setattr("torch_npu_ext.sim.state.is_enabled", False)
    with pytest.raises(RuntimeError, match=rf'{message}.*pip install "\.\[npu\]"'):
        start.enable()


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
