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

_RUNTIME = "libascendcl.so"
_OTHER_LIBRARIES = (
    *("libhccl.so", "libacl_op_compiler.so", "libacl_tdt_channel.so", "libge_runner.so"),
    *("libgraph.so", "libfmk_parser.so", "libascend_protobuf.so"),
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
    headers = (Path(__file__).parent / "csrc" / name for name in ("runtime.h", "aclgraph.h"))
    simulated = "".join(header.read_text() for header in headers)
    refused = sorted(imported_symbols() - set(_DEFINED.findall(simulated)))
    refusals = "".join(f'EXPORT void {name}() {{ refuse("{name}"); }}\n' for name in refused)
    library = _load(_RUNTIME, simulated + refusals, "-fexceptions", "-frtti")
    for soname in _OTHER_LIBRARIES:
        # These are empty. As ELF filters, they pass each lookup on to the runtime.
        _load(soname, "", f"-Wl,--auxiliary,{_RUNTIME}")
    library.sim_is_device_memory.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
    library.sim_is_device_memory.restype = ctypes.c_bool
    library.sim_host_reads.restype = ctypes.c_int64
    return library
