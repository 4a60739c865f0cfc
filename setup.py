"""Installs the top-level ops/ and meta/ folders as subpackages. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

TOP_LEVEL = {"torch_npu_ext.ops": "ops", "torch_npu_ext.meta": "meta"}

# A checkout reaches the two folders through symlinks, which an sdist does not keep.
inside = find_packages(include=["torch_npu_ext", "torch_npu_ext.*"], exclude=list(TOP_LEVEL))

setup(packages=[*inside, *TOP_LEVEL], package_dir=TOP_LEVEL)
