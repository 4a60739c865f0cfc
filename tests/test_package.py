"""Importing, layering, installing, and the examples."""

import graphlib
import os
import runpy
import shutil
import site
import sys
from pathlib import Path

import pytest
from harness import ROOT, run, run_python, skip_outside_ci

import torch_npu_ext as ext


def test_the_public_names_are_those_in_the_docs():
    api = (ROOT / "docs" / "api.md").read_text()
    documented = [line.split("`")[1] for line in api.splitlines() if line.startswith("## `")]
    assert sorted(documented) == ext.__all__


@pytest.mark.processes
@pytest.mark.quick
def test_the_import_rules_hold():
    done = run(Path(sys.executable).with_name("lint-imports"), "--no-cache", cwd=ROOT)
    assert "4 kept, 0 broken" in done.stdout


def test_no_module_imports_itself_through_others():
    import grimp

    graph = grimp.build_graph("torch_npu_ext", cache_dir=None)
    # The forwarders in redirect.py run inside torch's module, and import their own.
    imports = {n: graph.find_modules_directly_imported_by(n) - {n} for n in graph.modules}
    # A circle would raise here, with its modules.
    in_order = list(graphlib.TopologicalSorter(imports).static_order())
    assert "torch_npu_ext.ops.afd.exchange" in in_order


@pytest.mark.quick
@pytest.mark.processes
def test_importing_writes_nothing_and_eager_training_never_loads_dynamo(tmp_path):
    code = """
        import os, sys, torch.nn.attention.flex_attention
        by_torch = set(sys.modules)  # From 2.14 on, the home of BlockMask imports sympy.
        import torch_npu_ext as ext
        assert os.listdir(sys.argv[1]) == []
        x = torch.randn(1, 2, 8, 16, requires_grad=True)
        mask = ext.create_block_mask(lambda b, h, i, j: i >= j, None, None, 8, 8)
        ext.flex_attention(x, x, x, lambda s, b, h, i, j: s.tanh(), mask).sum().backward()
        heavy = {"torch._dynamo", "torch.distributed.tensor", "transformers"} | {"sympy"} - by_torch
        print(sorted(heavy & set(sys.modules)))
    """
    assert run_python(code, tmp_path, TORCH_NPU_EXT_CACHE_DIR=str(tmp_path)).stdout == "[]\n"


@pytest.mark.processes
@pytest.mark.parametrize(
    ("first_import", "backend"), [("torch._dynamo", "aot_eager"), ("torch_npu_ext", "inductor")]
)
def test_a_compiled_call_can_be_the_very_first(first_import, backend, tmp_path):
    code = f"""
        import {first_import}, torch
        from harness import Mode, causal, check, make_qkv
        bias = torch.randn(8, requires_grad=True)
        attend = Mode(backend={backend!r}).attention()
        check(attend, make_qkv(), lambda s, b, h, i, j: s + bias[j], causal, learned=[bias])
        print("right")
    """
    assert run_python(code, TORCH_NPU_EXT_CACHE_DIR=str(tmp_path)).stdout == "right\n"


# Each of those that are left out has a test of its own.
EXAMPLES = sorted(
    path
    for path in (ROOT / "examples").glob("*.py")
    if path.stem
    not in (
        "afd_moe",
        "torchair_graph",
        "train_context_parallel",
        "train_distributed",
        "train_packed",
    )
)


@pytest.mark.npu
@pytest.mark.compiles
@pytest.mark.quick
def test_the_torchair_example_runs_on_a_fused_route(capsys):
    runpy.run_path(str(ROOT / "examples" / "torchair_graph.py"))
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first.startswith("route fused_band:")
    assert last == "The graph gives eager's output and gradients."


@pytest.mark.npu
@pytest.mark.simulator
@pytest.mark.processes
def test_the_trainer_gets_sdpas_losses_on_packed_sequences_in_one_launch_each_way(tmp_path):
    example = ROOT / "examples" / "train_packed.py"
    printed = run(sys.executable, "-m", "torch_npu_ext", "sim", example, cwd=tmp_path).stdout
    assert printed.splitlines()[-3:] == [
        "  19 launches of npu::npu_fusion_attention",  # 6 steps of 3 layers, and the trial
        "  19 launches of npu::npu_fusion_attention_grad",
        "The losses are SDPA's.",
    ]


@pytest.mark.npu
@pytest.mark.simulator
@pytest.mark.processes
@pytest.mark.parametrize("graph", ["torchair", "aclgraph"])
@pytest.mark.long_with("aclgraph")
def test_the_server_gives_the_tokens_of_generate_with_one_graph_for_decoding(graph, tmp_path):
    command = (ROOT / "examples" / "serve.py", "--device", "npu", "--graph", graph)
    printed = run(sys.executable, "-m", "torch_npu_ext", "sim", *command, cwd=tmp_path).stdout
    assert printed.splitlines()[-3:] == [
        "Steps: 5 with prefill, 9 decoding",
        "Graphs: 1, with 9 runs",
        "The tokens are those of generate.",
    ]


@pytest.mark.processes
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_examples_run(example, tmp_path):
    assert run(sys.executable, example, cwd=tmp_path).stdout


@pytest.mark.processes
def test_the_readmes_example_runs():
    code = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    assert "route cpp" in run_python(code).stdout


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    """A git repository, an sdist and a wheel of the working tree."""
    if not (ROOT / ".git").exists():
        skip_outside_ci("needs a git checkout")
    folder = tmp_path_factory.mktemp("artifacts")
    repository = folder / "repository"
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in filter(lambda name: os.path.lexists(ROOT / name), listed.splitlines()):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name, follow_symlinks=False)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]):
        run("git", *command, cwd=repository)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{repository}"}


def installed(source, target):
    """The package's files, by name."""
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--no-compile")
    run(sys.executable, "-m", "pip", "install", *options, "--target", target, source)
    files = filter(Path.is_file, (target / "torch_npu_ext").rglob("*"))
    return {str(file.relative_to(target)): file.read_bytes() for file in files}


@pytest.mark.processes
def test_every_kind_of_install_is_the_same_and_runs_the_demo_outside_the_checkout(
    artifacts, tmp_path
):
    wheel, sdist, git = (installed(source, tmp_path / kind) for kind, source in artifacts.items())
    assert wheel == sdist == git
    tracked = run("git", "ls-files", "torch_npu_ext/*.*", "ops", "meta", cwd=ROOT).stdout.split()
    assert {f"torch_npu_ext/{name.removeprefix('torch_npu_ext/')}" for name in tracked} <= set(
        wheel
    )
    # -S leaves out the hook of the editable install, which would serve any missing file.
    path = os.pathsep.join([str(tmp_path / "wheel"), *site.getsitepackages()])
    command = (sys.executable, "-S", tmp_path / "wheel" / "bin" / "npu-ext", "demo", "--no-model")
    assert run(*command, cwd=tmp_path, PYTHONPATH=path).stdout.count(" cpp ") == 5
