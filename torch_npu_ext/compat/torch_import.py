"""Imports torch safely, and refuses a release whose private APIs we have not tested."""

import importlib
import importlib.util
import os
import sys

SUPPORTED_TORCH = "2.13"
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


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


def import_supported_torch() -> None:
    hold_autoload = "torch" not in sys.modules and torch_npu_lacks_cann()
    setting = os.environ.get(_AUTOLOAD)
    if hold_autoload:
        os.environ[_AUTOLOAD] = "0"
    try:
        version = str(importlib.import_module("torch").__version__)
    finally:
        if hold_autoload:
            del os.environ[_AUTOLOAD]
            os.environ.update({} if setting is None else {_AUTOLOAD: setting})
    if not version.startswith(f"{SUPPORTED_TORCH}."):
        raise ImportError(
            f"torch_npu_ext needs torch {SUPPORTED_TORCH}, but torch {version} is installed. "
            f"Run: pip install torch=={SUPPORTED_TORCH}.0"
        )


import_supported_torch()
