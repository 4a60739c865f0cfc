"""The on-disk cache of built kernels.

An entry is `<key>.cpp`, `<key>.so` and `<key>.sha256`. The digest is written last, and a library
that does not match it is built again: loading a truncated one would crash the process.

A key is `<what was built>-<the compiler>`, so a server with no compiler can find an entry by the
first half. The source of Triton kernels is one file, `<hash of its text>.py`.
"""

import atexit
import ctypes
import functools
import hashlib
import os
import platform
import re
import shutil
import stat
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from torch_npu_ext._warnings import warn_once
from torch_npu_ext.jit.toolchain import NO_BUILD_VARIABLE, Toolchain, building_is_forbidden

FOLDER_VARIABLE = "TORCH_NPU_EXT_CACHE_DIR"
# Earlier releases wrote keys of one part.
_ENTRY_FILE = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{16})?\.(cpp|py|so|sha256|part|lock)")
_ROOT_USER = 0


class NotInCache(RuntimeError):
    """A kernel is needed, and building it is forbidden."""


def cache_folder() -> Path:
    import platformdirs

    root = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("torch_npu_ext")
    return Path(root).expanduser().absolute() / "kernels"


def cache_key(source: str, toolchain: Toolchain) -> str:
    compiler = _hashed(toolchain.command, toolchain.version)[:16]
    return f"{_product_key(source, toolchain)}-{compiler}"


def _product_key(source: str, toolchain: Toolchain) -> str:
    return _hashed(source, toolchain.flags, platform.machine())[:32]


def _hashed(*identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def load_library(source: str, toolchain: Toolchain) -> ctypes.CDLL:
    folder = cache_folder()
    if building_is_forbidden():
        return _load_prebuilt(folder, source, toolchain)
    problem = folder_problem(folder)
    if problem is None:
        try:
            return _load_from(folder, source, toolchain)
        except OSError as error:  # read-only, full, or mounted noexec
            problem = error.strerror or str(error)
    # A loaded library outlives its file. After a failed build the source stays, to be read.
    temporary = _temporary_folder(folder, problem)
    library = _load_from(temporary, source, toolchain)
    for file in temporary.iterdir():
        file.unlink()
    temporary.rmdir()
    return library


def stored_python(source: str) -> Path:
    """A file with this text. Triton keeps what it builds from it in a cache of its own."""
    folder, name = cache_folder(), f"{_hashed(source)[:32]}.py"
    problem = folder_problem(folder)
    if problem is None:
        try:
            return _stored(folder / name, source.encode())
        except OSError as error:
            problem = error.strerror or str(error)
    return _stored(_folder_of_process(folder, problem) / name, source.encode())


def _stored(file: Path, text: bytes) -> Path:
    if not (file.exists() and file.read_bytes() == text):
        with _lock_of(file):
            file.with_suffix(".part").write_bytes(text)
            file.with_suffix(".part").replace(file)
    return file


def _temporary_folder(unfit: Path, problem: str) -> Path:
    warn_once(
        f"torch_npu_ext: cannot keep kernels in {unfit} ({problem}), so each process builds "
        f"its own. Set {FOLDER_VARIABLE} to a folder that only you can write to."
    )
    return Path(tempfile.mkdtemp(prefix="torch_npu_ext-"))


@functools.cache
def _folder_of_process(unfit: Path, problem: str) -> Path:
    folder = _temporary_folder(unfit, problem)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def folder_problem(folder: Path) -> str | None:
    """Says why the folder is unfit, after creating it if building is allowed.

    Who can write there can run code as us. So can root anyway, who often fills an image's cache.
    """
    try:
        if not building_is_forbidden():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        return error.strerror
    if status.st_uid not in (os.geteuid(), _ROOT_USER):
        return "it belongs to another user"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "other users can write to it"
    if not os.access(folder, os.R_OK | os.X_OK):
        return "this user may not read it"
    return None


def entry_files(folder: Path) -> list[Path]:
    """Our files in the folder. Whatever else lies there is not ours to count or delete."""
    if not folder.exists():
        return []
    return sorted(file for file in folder.iterdir() if _ENTRY_FILE.fullmatch(file.name))


def clear(folder: Path) -> None:
    """A process that has loaded a library keeps it, and a build that is running finishes first."""
    for key in {file.stem for file in entry_files(folder)}:
        entry = folder / key
        with _lock_of(entry):
            for suffix in (".sha256", ".so", ".cpp", ".py", ".part", ".lock"):
                entry.with_suffix(suffix).unlink(missing_ok=True)


def _load_prebuilt(folder: Path, source: str, toolchain: Toolchain) -> ctypes.CDLL:
    """Takes the work of any compiler, and writes nothing."""
    problem = folder_problem(folder)
    if problem is None:
        libraries = sorted(folder.glob(f"{_product_key(source, toolchain)}-*.so"))
        try:
            for library in filter(_is_intact, libraries):
                return ctypes.CDLL(str(library))
        except OSError as error:  # unreadable, or mounted noexec
            problem = str(error)
        else:
            problem = "its entry is damaged" if libraries else "it has no such entry"
    raise NotInCache(
        f"torch_npu_ext: {NO_BUILD_VARIABLE}=1 forbids building, and a kernel for "
        f"{toolchain.instruction_set} cannot be loaded from {folder} ({problem}). Fill that folder "
        f"by making the same call once without {NO_BUILD_VARIABLE}, with the same instruction set."
    )


def _lock_of(entry: Path) -> AbstractContextManager[object]:
    import filelock

    return filelock.FileLock(entry.with_suffix(".lock"), mode=0o600)


def _load_from(folder: Path, source: str, toolchain: Toolchain) -> ctypes.CDLL:
    entry = folder / cache_key(source, toolchain)
    library = entry.with_suffix(".so")
    if not _is_intact(library):
        with _lock_of(entry):
            if not _is_intact(library):
                _build(entry, source, toolchain)
    return ctypes.CDLL(str(library))


def _build(entry: Path, source: str, toolchain: Toolchain) -> None:
    source_file, unfinished = entry.with_suffix(".cpp"), entry.with_suffix(".part")
    try:
        source_file.write_text(source, "utf-8")
        # If the compiler wrote here itself, a full disk would look like a fault of the compiler.
        with tempfile.TemporaryDirectory(prefix="torch_npu_ext-") as scratch:
            built = Path(scratch) / "library.so"
            toolchain.build_library(source_file, built)
            shutil.copyfile(built, unfinished)
    except OSError:
        source_file.unlink(missing_ok=True)
        unfinished.unlink(missing_ok=True)
        raise
    digest = _digest(unfinished)
    # Renaming leaves the old file whole for any process that has it mapped.
    unfinished.replace(entry.with_suffix(".so"))
    entry.with_suffix(".sha256").write_bytes(digest)


def _digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).hexdigest().encode()


def _is_intact(library: Path) -> bool:
    try:
        return library.with_suffix(".sha256").read_bytes() == _digest(library)
    except FileNotFoundError:
        return False
