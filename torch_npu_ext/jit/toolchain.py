"""Finds the C++ compiler, and the flags for this machine's instruction set."""

import errno
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

NO_BUILD_VARIABLE = "TORCH_NPU_EXT_NO_BUILD"
_COMMON_FLAGS = (
    *("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-pthread"),
    "-fno-fast-math",  # even if CXX asks for it: the kernels rely on inf and on exact rounding
    *("-fno-exceptions", "-fno-rtti", "-fno-math-errno", "-ffp-contract=fast"),
    "-fwrapv",  # integers in mods wrap, as torch's do
    # gcc's induction-variable pass may rewrite an address as 0 + offset. Later passes take that
    # for a null dereference, decide that the function never gets past it, and drop its stores.
    "-fno-delete-null-pointer-checks",
    "-w",
    "-Wno-psabi",
)
_BYTES_FOR_A_BUILD = 4 << 20
_CPUINFO = Path("/proc/cpuinfo")
_AVX512 = (
    *("-DVECTOR_BYTES=64", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"),
    "-mprefer-vector-width=512",
)
_NEON = ("-DVECTOR_BYTES=16", "-march=armv8-a")
INSTRUCTION_SETS = {
    "avx512_bf16": (*_AVX512, "-DBFLOAT16_PRODUCTS"),
    "avx512": _AVX512,
    "avx2": ("-DVECTOR_BYTES=32", "-mavx2", "-mfma"),
    "neon_bf16": (*_NEON, "-DBFLOAT16_PRODUCTS"),
    "neon": _NEON,
    "baseline": ("-DVECTOR_BYTES=16",),
}


class CompilerMissing(RuntimeError):
    """There is no working C++ compiler. The message says what was tried."""


class BuildFailed(RuntimeError):
    """The message has the command, its output and the path of the source."""


class Toolchain(NamedTuple):
    command: tuple[str, ...]  # It is empty where building is forbidden.
    version: str
    instruction_set: str
    extra_flags: tuple[str, ...] = ()

    @property
    def flags(self) -> tuple[str, ...]:
        return (*_COMMON_FLAGS, *INSTRUCTION_SETS[self.instruction_set], *self.extra_flags)

    def build_library(self, source: Path, library: Path) -> None:
        command = [*self.command, *self.flags, "-shared", str(source), "-o", str(library)]
        built = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if built.returncode != 0 or not library.exists():
            if shutil.disk_usage(library.parent).free < _BYTES_FOR_A_BUILD:
                advice = "too little space to build a kernel. Free some, or set TMPDIR"
                raise OSError(errno.ENOSPC, advice, str(library.parent))
            raise BuildFailed(
                f"torch_npu_ext: building a kernel failed.\nCommand: {shlex.join(command)}\n"
                f"Source: {source}\nOutput:\n{built.stdout}{built.stderr}\n"
                "Set CXX to a working gcc or clang, or pass kernel_options={'route': 'portable'}."
            )


def host_instruction_set() -> str:
    """Follows torch, so that ATEN_CPU_CAPABILITY lowers our choice as well."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "neon_bf16" if "bf16" in processor_features() else "neon"
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if capability == "avx512":
        # Intel's cores with AMX have this instruction too, but there it is slower than float32.
        is_fast = "avx512_bf16" in processor_features() and "amx_bf16" not in processor_features()
        return "avx512_bf16" if is_fast else "avx512"
    return capability if capability in INSTRUCTION_SETS else "baseline"


@functools.cache
def processor_features() -> frozenset[str]:
    """As Linux names them for x86 and for Arm. Other systems give none."""
    if not _CPUINFO.exists():
        return frozenset()
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", _CPUINFO.read_text(), re.MULTILINE)
    return frozenset(listed[1].split() if listed else ())


def configured_compiler() -> str:
    return os.environ.get("CXX", "")


def building_is_forbidden() -> bool:
    setting = os.environ.get(NO_BUILD_VARIABLE, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"torch_npu_ext: {NO_BUILD_VARIABLE} is {setting!r}. Set it to 1 or 0.")
    return setting == "1"


def host_toolchain() -> Toolchain:
    """Where building is forbidden no compiler is needed, and none is looked for or run."""
    if building_is_forbidden():
        return Toolchain(command=(), version="", instruction_set=host_instruction_set())
    found = _find(configured_compiler())
    if isinstance(found, str):
        raise CompilerMissing(found)
    return found


@functools.cache
def _find(configured: str) -> Toolchain | str:
    """The toolchain, or why there is none."""
    try:
        words = shlex.split(configured)
    except ValueError as error:
        return f"CXX is {configured!r}, which is not a command ({error})"
    if words:
        path = shutil.which(words[0])
        if path is None:
            return f"CXX is {configured!r}, which was not found"
    else:
        path = next(filter(None, map(shutil.which, ("g++", "clang++", "c++"))), None)
        if path is None:
            return "none of g++, clang++ and c++ is on PATH"
    command = (path, *words[1:])
    try:
        answer = subprocess.run(
            [*command, "--version"], capture_output=True, text=True, errors="replace", check=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        return f"{shlex.join(command)} does not run ({error})"
    return Toolchain(command, answer.stdout.partition("\n")[0], host_instruction_set())
