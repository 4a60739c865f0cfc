"""A cache that is filled once and then only read, and `npu-ext cache`."""

import os
import shutil

import pytest
from click.testing import CliRunner
from harness import run_python

from torch_npu_ext.cli.main import main
from torch_npu_ext.jit.cache import cache_folder, load_library
from torch_npu_ext.jit.toolchain import host_toolchain

SOURCE = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_EXT_CACHE_DIR", str(tmp_path / "[a] *folder*"))
    return cache_folder()


@pytest.fixture
def filled(folder, monkeypatch):
    load_library(SOURCE, host_toolchain())
    monkeypatch.setenv("TORCH_NPU_EXT_NO_BUILD", "1")
    return folder


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def invoke(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.quick
@pytest.mark.processes
def test_a_filled_cache_trains_elsewhere_with_no_compiler_and_no_write(tmp_path):
    code = """
        import torch_npu_ext as ext
        from harness import causal, check, make_qkv, routes_taken
        with routes_taken() as taken:
            check(ext.flex_attention, make_qkv({}), lambda s, b, h, i, j: s.tanh(), causal)
        print(taken.forward, taken.backward)
    """
    built, deployed = tmp_path / "built", tmp_path / "deployed"
    run_python(code.format(40), TORCH_NPU_EXT_CACHE_DIR=str(built))
    shutil.move(built, deployed)
    for path in (*deployed.rglob("*"), deployed):
        path.chmod(0o555)
    before = listing(deployed)
    server = {"TORCH_NPU_EXT_NO_BUILD": "1", "PATH": str(tmp_path), "CXX": "no-such-compiler"}
    done = run_python(code.format(300), TORCH_NPU_EXT_CACHE_DIR=str(deployed), **server)
    assert (done.stdout, done.stderr) == ("['cpp'] ['cpp']\n", "")
    assert listing(deployed) == before


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda folder: next(folder.glob("*.so")).unlink(), "it has no such entry"),
        (lambda folder: next(folder.glob("*.sha256")).write_text("0"), "its entry is damaged"),
        (lambda folder: folder.chmod(0o777), "other users can write to it"),
        (shutil.rmtree, "No such file or directory"),
    ],
    ids=["missing", "damaged", "shared", "no-folder"],
)
def test_a_miss_is_an_error_that_says_why_and_builds_nothing(filled, spoil, reason):
    spoil(filled)
    before = listing(filled.parent)
    with pytest.raises(RuntimeError, match=rf"NO_BUILD=1 forbids building.*\({reason}\). Fill"):
        load_library(SOURCE, host_toolchain())
    assert listing(filled.parent) == before


def test_another_instruction_set_is_a_miss(filled):
    other = "neon" if host_toolchain().instruction_set != "neon" else "avx2"
    assert load_library(SOURCE, host_toolchain()).answer() == 42
    with pytest.raises(RuntimeError, match=f"a kernel for {other} cannot be loaded"):
        load_library(SOURCE, host_toolchain()._replace(instruction_set=other))


def test_another_user_may_load_what_root_built(filled, monkeypatch):
    stat = type(filled).stat

    def as_roots(path, **options):
        found = stat(path, **options)
        return os.stat_result((*found[:4], 0, *found[5:])) if path == filled else found

    monkeypatch.setattr(type(filled), "stat", as_roots)
    monkeypatch.setattr("os.geteuid", lambda: 1234)
    assert load_library(SOURCE, host_toolchain()).answer() == 42


def test_a_setting_that_is_not_1_or_0_is_refused(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_EXT_NO_BUILD", "yes")
    with pytest.raises(ValueError, match="NO_BUILD is 'yes'"):
        host_toolchain()


def test_doctor_says_that_it_only_loads(filled):
    report = " ".join(invoke("doctor").split())
    assert "compiler not used: TORCH_NPU_EXT_NO_BUILD=1" in report
    assert "(1 kernel in 0.0 MiB)" in report


def test_the_command_counts_and_clears_our_files_alone(folder):
    assert invoke("cache") == f"{folder} holds 0 kernels in 0.0 MiB\n"
    assert not folder.exists()
    library = load_library(SOURCE, host_toolchain())
    (folder / f"{'0' * 32}.so").write_bytes(bytes(3 * 2**20))  # as earlier releases named it
    (folder / "mine.so").write_bytes(bytes(2**20))
    assert invoke("cache") == f"{folder} holds 2 kernels in 3.0 MiB\n"
    assert invoke("cache", "--clear") == f"Deleted 2 kernels in 3.0 MiB from {folder}\n"
    assert [file.name for file in folder.iterdir()] == ["mine.so"]
    assert library.answer() == load_library(SOURCE, host_toolchain()).answer() == 42


def test_the_command_says_why_it_cannot_read_the_folder(folder):
    folder.parent.mkdir()
    folder.write_text("")
    assert "Not a directory" in invoke("cache", "--clear", status=1)
