"""CPU work where torch_npu is installed and CANN is not, so that a plain `import torch` fails."""

import sys

import pytest
from harness import ROOT, run, run_python

pytestmark = [pytest.mark.simulator, pytest.mark.processes]
# The simulator of this process has switched the autoload off, and a user's shell has not.
AS_IN_A_SHELL = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
ONLY_FOR_NPU = ("torchair_graph", "train_distributed", "train_packed")
# torchrun itself imports torch first, so it cannot start here.
LEFT_OUT = (*ONLY_FOR_NPU, "train_context_parallel")
EXAMPLES = sorted(p for p in (ROOT / "examples").glob("*.py") if p.stem not in LEFT_OUT)


def test_a_plain_import_of_torch_does_fail_here():
    assert "torch_npu" in run_python("import torch", status=1, **AS_IN_A_SHELL).stderr


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(path, id=path.name, marks=[pytest.mark.quick] * ("transformers" in path.name))
        for path in EXAMPLES
    ],
)
@pytest.mark.long_with("afd_moe", "serve")
def test_the_examples_run(example, tmp_path):
    assert run(sys.executable, example, cwd=tmp_path, **AS_IN_A_SHELL).stdout


def test_the_readmes_example_runs():
    code = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    assert "route cpp" in run_python(code, **AS_IN_A_SHELL).stdout


def test_the_simulator_refuses_once_transformers_has_found_no_npu():
    code = """
        import torch_npu_ext.sim
        torch_npu_ext.register_transformers()
        torch_npu_ext.sim.enable()
    """
    refusal = run_python(code, status=1, **AS_IN_A_SHELL).stderr
    assert "Call sim.enable() before you import transformers" in refusal


def test_transformers_sees_a_simulator_that_started_first():
    code = """
        import torch_npu_ext.sim
        torch_npu_ext.sim.enable()
        import transformers
        print(transformers.utils.is_torch_npu_available())
    """
    assert run_python(code, **AS_IN_A_SHELL).stdout == "True\n"
