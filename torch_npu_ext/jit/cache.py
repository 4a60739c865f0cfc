"""The on-disk cache of built kernels.

An entry is `<key>.cpp`, `<key>.so` and `<key>.sha256`. The digest is written last, and a library
that does not match it is built again: loading a truncated one would crash the process.
"""

import ctypes
import hashlib
import os
import platform
import shutil
import stat
import tempfile
from pathlib import Path

from torch_npu_ext._warnings import warn_once
from torch_npu_ext.jit.toolchain import Toolchain

FOLDER_VARIABLE = "TORCH_NPU_EXT_CACHE_DIR"


def cache_folder() -> Path:
    import platformdirs

    root = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("torch_npu_ext")
    return Path(root).expanduser().absolute() / "kernels"


def cache_key(source: str, toolchain: Toolchain) -> str:
    identity = (source, toolchain.command, toolchain.version, toolchain.flags, platform.machine())
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def load_library(source: str, toolchain: Toolchain) -> ctypes.CDLL:
    folder = cache_folder()
    problem = folder_problem(folder)
    if problem is None:
        try:
            return _load_from(folder, source, toolchain)
        except OSError as error:  # read-only, full, or mounted noexec
            problem = error.strerror or str(error)
    warn_once(
        f"torch_npu_ext: cannot keep kernels in {folder} ({problem}), so each process builds "
        f"its own. Set {FOLDER_VARIABLE} to a folder that only you can write to."
    )
    # A loaded library outlives its file. After a failed build the source stays, to be read.
    temporary = Path(tempfile.mkdtemp(prefix="torch_npu_ext-"))
    library = _load_from(temporary, source, toolchain)
    for file in temporary.iterdir():
        file.unlink()
    temporary.rmdir()
    return library


def folder_problem(folder: Path) -> str | None:
    """Creates the folder, and says why it is unfit. Who can write there can run code as us."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        return error.strerror
    if status.st_uid != os.geteuid():
        return "it belongs to another user"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "other users can write to it"
    return None


def _load_from(folder: Path, source: str, toolchain: Toolchain) -> ctypes.CDLL:
    entry = folder / cache_key(source, toolchain)
    library = entry.with_suffix(".so")
    if not _is_intact(library):
        import filelock

        with filelock.FileLock(entry.with_suffix(".lock"), mode=0o600):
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
