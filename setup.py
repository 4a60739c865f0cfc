"""Installs the top-level ops/ and meta/ folders as subpackages. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

TOP_LEVEL = {"torch_npu_ext.ops": "ops", "torch_npu_ext.meta": "meta"}

# A checkout reaches the two folders through symlinks, which an sdist does not keep. So they are
# searched where they really lie.
linked = [pattern for package in TOP_LEVEL for pattern in (package, f"{package}.*")]
inside = find_packages(include=["torch_npu_ext", "torch_npu_ext.*"], exclude=linked)
outside = find_packages(
    include=[f"{top}{rest}" for top in TOP_LEVEL.values() for rest in ("", ".*")]
)

setup(packages=[*inside, *(f"torch_npu_ext.{name}" for name in outside)], package_dir=TOP_LEVEL)
