"""Which releases are accepted, what is said of the others, and `doctor`'s verdict on a stack."""

import re
import sys

import pytest
import torch
import transformers
from harness import ROOT, run, run_python

import torch_npu_ext as ext
from torch_npu_ext.check.stack import Stack
from torch_npu_ext.compat import releases


@pytest.mark.quick
@pytest.mark.processes
def test_an_older_torch_is_refused():
    code = "import torch; torch.__version__ = '2.9.1+cpu'; import torch_npu_ext"
    assert "needs torch 2.10 or later, but torch 2.9.1+cpu" in run_python(code, status=1).stderr


@pytest.mark.quick
@pytest.mark.processes
def test_a_newer_torch_gets_one_warning_and_is_tried():
    code = """
        import torch, warnings
        warnings.simplefilter("always")
        torch.__version__ = "2.15.0a0+git1234567"
        import torch_npu_ext as ext
        from harness import causal, check, make_qkv
        check(ext.flex_attention, make_qkv(), None, causal)
    """
    assert run_python(code).stderr.count("will try the installed 2.15.0a0") == 1


def test_an_older_transformers_is_refused_and_a_newer_one_tried(monkeypatch):
    monkeypatch.setattr(sys.modules[transformers.__name__], "__version__", "4.57.1")
    with pytest.raises(ImportError, match=r"transformers 4\.57\.1 is older than 5\.5"):
        ext.register_transformers()
    monkeypatch.setattr(sys.modules[transformers.__name__], "__version__", "6.0.0.dev0")
    with pytest.warns(UserWarning, match=r"6\.0\.0\.dev0 is newer than the tested") as given:
        ext.register_transformers(), ext.register_transformers()
    assert len(given) == 1
    assert "npu_ext" in transformers.AttentionInterface()


@pytest.mark.processes
@pytest.mark.parametrize("is_for_this_torch", [True, False])
def test_importing_survives_a_torch_npu_that_fails_to_autoload(is_for_this_torch, tmp_path):
    version = torch.__version__.partition("+")[0] if is_for_this_torch else "2.7.1"
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so is missing')")
    metadata = tmp_path / f"torch_npu-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: torch-npu\nVersion: {version}\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:load\n")
    assert "libhccl.so" in run_python("import torch", status=1, PYTHONPATH=str(tmp_path)).stderr
    done = run(sys.executable, "-m", "torch_npu_ext", "doctor", PYTHONPATH=str(tmp_path))
    assert "Import torch_npu_ext first" in done.stdout
    for text in (done.stdout, done.stderr):
        assert ("torch_npu 2.7.1 is built for torch 2.7, but" in text) != is_for_this_torch


@pytest.mark.parametrize(
    ("stack", "doubts"),
    [
        (Stack("2.10.0+cpu", "2.10.0.post4", "9.1.0", "5.5.4"), []),
        (Stack("2.10.0", "2.10.0", "9.0.0.beta2", None), []),
        (Stack("2.14.0+cu130", None, None, "5.27.1"), []),
        (Stack("2.13.0", "2.13.0", "8.5.0", None, is_simulated=True), []),
        (Stack("2.13.0", "2.13.0", "8.3.RC1", None), ["DOES NOT FIT: .*CANN 9.2, not 8.3.RC1"]),
        (Stack("2.12.0", "2.12.0", None, None), ["DOES NOT FIT: .*CANN 9.1, and none is found"]),
        (Stack("2.12.0", "2.12.0", "", None), ["untested: .*release of this one is unknown"]),
        (Stack("2.12.0", "2.12.0.post9", "9.2.0", None), ["untested: we do not know which CANN"]),
        (Stack("2.12.1", "2.12.0", "9.1.0", None), ["untested: .* is built for torch 2.12.0"]),
        (Stack("2.12.0", "2.10.0", "9.0.0", None), [r"DOES NOT FIT: .*'torch_npu==2.12.\*'"]),
        (Stack("2.10.0+cu128", "2.10.0.post4", "9.1.0", None), ["untested: .* a CUDA build"]),
        (Stack("2.15.0", None, None, "6.1.0"), ["untested: torch 2.15", "untested: transformers"]),
        (Stack("2.11.0", None, None, "5.4.0"), ["DOES NOT FIT: transformers 5.4.0 is older"]),
    ],
    ids=lambda value: "-".join(map(str, value[:4])) if isinstance(value, Stack) else "",
)
def test_the_verdicts_on_a_stack(stack, doubts):
    found = [verdict for verdict in stack.verdicts() if not verdict.startswith("fits: ")]
    for doubt, verdict in zip(doubts, found, strict=True):
        assert re.match(doubt, verdict)


def test_the_docs_list_the_stacks_that_the_makefile_tests_and_the_code_accepts():
    stacks = re.findall(r"^STACK_(\S+) := (\S+) (\S+)$", (ROOT / "Makefile").read_text(), re.M)
    minors = range(releases.OLDEST_TORCH[1], releases.NEWEST_TORCH[1] + 1)
    assert [series for series, *_ in stacks] == [f"2.{minor}" for minor in minors]
    manual = (ROOT / "docs" / "install.md").read_text()
    for series, torch_npu, tested_transformers in stacks:
        cann = releases.spelled(releases.cann_paired_with(torch_npu))
        assert f"| {series}.0 | {torch_npu} | {tested_transformers} | {cann} |" in manual
