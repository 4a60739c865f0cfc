"""Shared memory that has no name, so that nothing can be left behind or opened by another user.

A peer opens a segment through its owner's entry in /proc. The kernel frees it when the last
process that maps it ends, however it ends.
"""

import errno
import mmap
import os
import shutil
import tempfile
from pathlib import Path

import torch
from torch import Tensor

FOLDER = "/dev/shm"


def host_identity() -> str | None:
    """Equal for ranks that share memory. Containers and network namespaces count as hosts."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net", "user")]
    except OSError:  # not Linux
        return None
    return " ".join([boot, *spaces, str(os.geteuid())])


class Segment:
    """Its owner's handle. `close()` it once every peer has attached; the mappings live on."""

    def __init__(self, size: int) -> None:
        self._file = tempfile.TemporaryFile(dir=FOLDER)  # noqa: SIM115
        descriptor = self._file.fileno()
        try:
            # Unreserved pages would kill whichever rank first touches one too many, by SIGBUS.
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            self.close()
            if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EFBIG):
                raise
            raise RuntimeError(
                f"too little shared memory: the window takes {size} bytes, and {FOLDER} has "
                f"{shutil.disk_usage(FOLDER).free} free. Enlarge it (in Docker, with --shm-size), "
                "make the window smaller, or pass transport='gloo'."
            ) from error
        self.window = _mapped(descriptor, size)
        status = os.fstat(descriptor)
        self.locator = (os.getpid(), descriptor, status.st_dev, status.st_ino)

    def close(self) -> None:
        self._file.close()


def attach(locator: list[int], size: int) -> Tensor:
    process, descriptor, *identity = map(int, locator)
    with open(f"/proc/{process}/fd/{descriptor}", "r+b", buffering=0) as file:
        status = os.fstat(file.fileno())
        if [status.st_dev, status.st_ino] != identity:
            raise RuntimeError(
                f"/proc/{process} is not the peer's process here. Pass transport='gloo'."
            )
        return _mapped(file.fileno(), size)


def _mapped(descriptor: int, size: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.int8)
