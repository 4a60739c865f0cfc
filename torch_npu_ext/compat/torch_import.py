"""Imports torch safely, and checks its release."""

import importlib
import importlib.util
import os
import sys

from torch_npu_ext._warnings import warn_once
from torch_npu_ext.compat import releases
from torch_npu_ext.compat.releases import NEWEST_TORCH, OLDEST_TORCH, Series, spelled


def torch_npu_lacks_cann() -> bool:
    """Whether `import torch` would die while autoloading a torch_npu that has no CANN below it."""
    if importlib.util.find_spec("torch_npu") is None:
        return False
    import ctypes

    try:
        ctypes.CDLL("libascendcl.so")
    except OSError:
        return True
    return False


def torch_npu_cannot_load() -> bool:
    """Whether torch_npu is installed, but importing it now would fail."""
    if "torch_npu" in sys.modules or importlib.util.find_spec("torch_npu") is None:
        return False
    return torch_npu_lacks_cann() or releases.torch_npu_mismatch() is not None


def _import_torch() -> Series:
    if torch_npu_cannot_load():
        # This stays set, since each child process, such as Inductor's workers, would die too.
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        if (mismatch := releases.torch_npu_mismatch()) is not None:
            warn_once(f"torch_npu_ext: torch_npu is not loaded. {mismatch}")
    version = str(importlib.import_module("torch").__version__)
    series = releases.series_of(version)
    if series < OLDEST_TORCH:
        raise ImportError(
            f"torch_npu_ext needs torch {spelled(OLDEST_TORCH)} or later, but torch {version} is "
            "installed. Upgrade torch, and torch_npu with it."
        )
    if series > NEWEST_TORCH:
        warn_once(
            f"torch_npu_ext is tested with torch {spelled(OLDEST_TORCH)} to "
            f"{spelled(NEWEST_TORCH)}, and will try the installed {version}. "
            "Run `npu-ext doctor --check` before you rely on it."
        )
    return series


# Where a difference between releases can be probed, compat/ probes it. This is for the rest.
TORCH = _import_torch()
