"""Imports the Python files that flags name."""

import hashlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType


def import_file(file: Path) -> ModuleType:
    """Runs a file once, even if it holds both a model and its tweaks."""
    file = file.resolve()
    # Its own name could hide an installed module, and Dynamo finds globals through sys.modules.
    name = f"npu_ext_user_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(file))
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        sys.path.append(str(file.parent))  # for the modules beside it
        sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    return sys.modules[name]
