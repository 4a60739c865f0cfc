"""Starts the simulator in each Python process under `npu-ext sim`, which puts this on PYTHONPATH.

It waits for the first import of torch, so that a process which needs none pays nothing.
"""

from __future__ import annotations  # the Python of another environment may be older

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_TRIGGERS = ("torch", "torch_npu", "torchair", "npugraph_ex", "torch_npu_ext")


class _StartOnImport:
    """A finder, and the loader of the first trigger that is imported."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in _TRIGGERS:
            return None
        sys.meta_path.remove(self)
        try:
            if importlib.util.find_spec("torch_npu_ext") is None:
                return None  # the Python of another environment
            # torchair has no spec until torch_npu is imported.
            spec = importlib.util.find_spec(name) or importlib.machinery.ModuleSpec(name, None)
        finally:
            sys.meta_path.insert(0, self)
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.meta_path.remove(self)
        # The import statement takes whatever sys.modules holds once this returns.
        del sys.modules[placeholder.__name__]
        importlib.import_module("torch_npu_ext.sim").enable()
        importlib.import_module(placeholder.__name__)


def _run_shadowed_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    others = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _StartOnImport())
_run_shadowed_sitecustomize()
