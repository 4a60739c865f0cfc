"""Builds and loads the libraries that stand in for CANN."""

import ctypes
import functools
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from torch_npu_ext.jit.cache import load_library
from torch_npu_ext.jit.toolchain import host_toolchain
from torch_npu_ext.sim import missing

_HEADERS = (
    *("status.h", "devices.h", "streams.h", "memory.h", "options.h", "aclgraph.h"),
    *("single_ops.h", "links.h", "reductions.h", "communicators.h", "collectives.h"),
)
_RUNTIME = "libascendcl.so"
_OTHER_LIBRARIES = (
    *("libhccl.so", "libacl_op_compiler.so", "libacl_tdt_channel.so", "libge_runner.so"),
    *("libgraph.so", "libfmk_parser.so", "libascend_protobuf.so", "libhcomm.so"),
)
# CANN's C functions, its `ge` namespace, and the bounds-checked string functions that it brings.
_CANN_SYMBOL = re.compile(r"(?:acl|Hccl|Msprof|rt[A-Z]|_ZNK?2ge)\w*|[a-z]+_s")
_DEFINED = re.compile(r"^EXPORT [^(]*?(\w+)\(", re.MULTILINE)


def imported_symbols() -> set[str]:
    """What the installed wheel's libraries expect from CANN when they are loaded."""
    if (nm := shutil.which("nm")) is None:
        raise RuntimeError("The simulated Ascend needs `nm`. Install binutils.")
    root = Path(str(metadata.distribution("torch_npu").locate_file("torch_npu")))
    libraries = [file for folder in (".", "lib", "dynamo/torchair/core")
                 for file in (root / folder).glob("*.so")]  # fmt: skip
    command = [nm, "--dynamic", "--undefined-only", *map(str, libraries)]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return set(filter(_CANN_SYMBOL.fullmatch, listing.split()))


def _load(soname: str, source: str, *flags: str) -> ctypes.CDLL:
    """The loader finds a loaded library by its soname, so no search path has to change."""
    load_library(source, host_toolchain()._replace(extra_flags=(*flags, f"-Wl,-soname,{soname}")))
    return ctypes.CDLL(soname, ctypes.RTLD_GLOBAL)


@functools.cache
def runtime() -> ctypes.CDLL:
    """Loads all the stand-ins, and returns the one that holds every function."""
    simulated = "".join((Path(__file__).parent / "csrc" / name).read_text() for name in _HEADERS)
    refused = sorted((imported_symbols() | missing.LOOKED_UP) - set(_DEFINED.findall(simulated)))
    refusals = "".join(
        f'EXPORT void {name}() {{ refuse("{missing.feature_of(name)}"); }}\n' for name in refused
    )
    library = _load(_RUNTIME, simulated + refusals, "-O1", "-fexceptions", "-frtti")
    for soname in _OTHER_LIBRARIES:
        # These are empty. As ELF filters, they pass each lookup on to the runtime.
        _load(soname, "", f"-Wl,--auxiliary,{_RUNTIME}")
    library.sim_is_device_memory.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
    library.sim_is_device_memory.restype = ctypes.c_bool
    library.sim_host_reads.restype = ctypes.c_int64
    library.sim_op_timeout_s.restype = ctypes.c_double
    library.sim_window.restype = ctypes.c_size_t
    library.aclGetRecentErrMsg.restype = ctypes.c_char_p
    return library


def check(status: int) -> None:
    """Raises what the function that returned `status` has left as its reason."""
    if status:
        raise RuntimeError(runtime().aclGetRecentErrMsg().decode(errors="replace"))
