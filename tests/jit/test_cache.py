"""The build cache, and what happens without a compiler."""

import os
import shutil
import stat
import types
import warnings

import pytest
from harness import check, make_qkv, run_python

import torch_npu_ext as ext
from torch_npu_ext.jit.cache import cache_folder, cache_key, load_library
from torch_npu_ext.jit.toolchain import host_toolchain

SOURCE = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'
LOAD = f"""
from torch_npu_ext.jit.cache import load_library
from torch_npu_ext.jit.toolchain import host_toolchain
print(load_library({SOURCE!r}, host_toolchain()).answer())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_EXT_CACHE_DIR", str(tmp_path / "a folder; $(with) 'text'"))
    return cache_folder()


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Counts the runs of a compiler that is slow enough for processes to meet."""
    log, compiler = tmp_path / "builds", tmp_path / "compiler"
    log.touch()
    real = host_toolchain().command[0]
    compiler.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] || {{ echo >> {log}; sleep 2; }}\nexec {real} "$@"\n'
    )
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    return lambda: len(log.read_text())


def test_the_folder_is_private_and_keeps_the_source(folder):
    assert load_library(SOURCE, host_toolchain()).answer() == 42
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert [file.read_text() for file in folder.glob("*.cpp")] == [SOURCE]


def test_the_key_covers_source_flags_compiler_and_cpu(monkeypatch):
    toolchain = host_toolchain()
    keys = {
        cache_key(SOURCE, toolchain),
        cache_key(SOURCE + " ", toolchain),
        cache_key(SOURCE, toolchain._replace(command=(*toolchain.command, "-O0"))),
        cache_key(SOURCE, toolchain._replace(version="another")),
        cache_key(
            SOURCE,
            toolchain._replace(
                instruction_set="neon" if toolchain.instruction_set != "neon" else "avx2"
            ),
        ),
    }
    monkeypatch.setattr("platform.machine", lambda: "another")
    assert len({*keys, cache_key(SOURCE, toolchain)}) == 6


@pytest.mark.processes
def test_eight_processes_that_start_at_once_build_once(folder, builds):
    # Forked before anything is looked up or loaded, so that the imports are paid for once.
    code = f"""
import multiprocessing, os, torch_npu_ext
forking = multiprocessing.get_context("fork")
barrier = forking.Barrier(8)

def load():
    barrier.wait(300)
    exec({LOAD!r}, {{"print": lambda answer: os.write(1, b"%d\\n" % answer)}})

processes = [forking.Process(target=load) for _ in range(8)]
[process.start() for process in processes]
assert [process.join() or process.exitcode for process in processes] == [0] * 8
"""
    assert run_python(code).stdout == "42\n" * 8
    assert builds() == 1


@pytest.mark.processes
@pytest.mark.parametrize("damaged", ["so", "sha256"])
def test_a_truncated_entry_heals(folder, builds, damaged):
    run_python(LOAD)
    (file,) = folder.glob(f"*.{damaged}")
    os.truncate(file, file.stat().st_size // 2)
    for _ in range(2):
        assert load_library(SOURCE, host_toolchain()).answer() == 42
        assert builds() == 2


def give_away(folder, patch):
    """Root's folders are trusted, and only root can really give one away."""
    folder.mkdir(0o700, parents=True)
    if os.geteuid() == 0:
        os.chown(folder, 1234, -1)
    else:
        patch.setattr("os.geteuid", lambda: os.getuid() + 1)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda folder, patch: folder.parent.write_text(""), "Not a directory"),
        (lambda folder, patch: (folder.mkdir(parents=True), folder.chmod(0o777)), "other users"),
        (give_away, "another user"),
        (
            lambda folder, patch: (folder / f"{cache_key(SOURCE, host_toolchain())}.cpp").mkdir(
                0o700, parents=True
            ),
            "Is a directory",
        ),
    ],
    ids=["cannot-create", "shared", "foreign", "cannot-write"],
)
def test_an_unfit_folder_does_not_stop_the_call(folder, spoil, reason, monkeypatch):
    spoil(folder, monkeypatch)
    with pytest.warns(UserWarning, match=f"{reason}.*TORCH_NPU_EXT_CACHE_DIR"):
        assert load_library(SOURCE, host_toolchain()).answer() == 42
    assert not list(folder.glob("*.so"))


@pytest.mark.parametrize("fills_at", [".cpp", ".part"])
def test_a_full_disk_gives_one_warning_and_keeps_no_scraps(folder, fills_at):
    folder.mkdir(0o700, parents=True)
    sources = [SOURCE, SOURCE + " "]
    for source in sources:
        (folder / cache_key(source, host_toolchain())).with_suffix(fills_at).symlink_to("/dev/full")
    with pytest.warns(UserWarning, match="No space left.*TORCH_NPU_EXT_CACHE_DIR") as given:
        assert [load_library(source, host_toolchain()).answer() for source in sources] == [42, 42]
    assert len(given) == 1
    assert {file.suffix for file in folder.iterdir()} <= {".lock"}


def test_a_full_temporary_folder_is_not_blamed_on_the_compiler(folder, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: types.SimpleNamespace(free=0))
    failing = host_toolchain()._replace(command=("false",))
    with pytest.warns(UserWarning, match="too little"), pytest.raises(OSError, match="set TMPDIR"):
        load_library(SOURCE, failing)


def test_a_failed_build_shows_the_command_its_output_and_the_source(folder):
    with pytest.raises(RuntimeError, match=r"(?s)Command: .*-O2.*Source: .*\.cpp.*no_such_type"):
        load_library("no_such_type x;", host_toolchain())


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        ("no-such-compiler", "'no-such-compiler', which was not found"),
        ('g++ "', "not a command"),
        (shutil.which("false"), "does not run"),
    ],
)
def test_without_a_compiler_one_warning_says_why(compiler, reason, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (8, 9):
            check(ext.flex_attention, make_qkv(length))
    (message,) = (str(warning.message) for warning in caught)
    assert reason in message
    assert ext.explain(*make_qkv()).route == "portable"
    with pytest.raises(ValueError, match=r"'cpp', which cannot serve this call: there is no C\+\+"):
        ext.flex_attention(*make_qkv(), kernel_options={"route": "cpp"})


@pytest.mark.quick
@pytest.mark.processes
def test_a_machine_with_no_compiler_on_its_path(tmp_path):
    code = """
        import torch_npu_ext as ext
        from harness import causal, check, make_qkv
        check(ext.flex_attention, make_qkv(), None, causal)
    """
    done = run_python(code, PATH=str(tmp_path), CXX="")
    assert done.stderr.count("none of g++, clang++ and c++ is on PATH") == 1
