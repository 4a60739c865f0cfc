"""The C++ structs of the exchange are held to their mirrors in Python."""

import ctypes
import re

import pytest

from torch_npu_ext.afd_runtime.cpu import structs
from torch_npu_ext.afd_runtime.cpu.library import render_source
from torch_npu_ext.jit.toolchain import BuildFailed, host_toolchain


def test_every_mirror_is_checked():
    kinds = [kind for kind in vars(structs).values() if isinstance(kind, type)]
    assert {kind for kind in kinds if issubclass(kind, ctypes.Structure)} == set(structs.MIRRORED)


def test_a_struct_that_gains_a_member_does_not_build(tmp_path):
    names = [*(mirror.__name__ for mirror in structs.MIRRORED), *structs.SIZES]
    source = re.sub(rf"struct ({'|'.join(names)}) {{", r"\g<0> int64_t added;", render_source())
    (tmp_path / "changed.cpp").write_text(source)
    with pytest.raises(BuildFailed) as failure:
        host_toolchain().build_library(tmp_path / "changed.cpp", tmp_path / "changed.so")
    assert [name for name in names if f"another size for {name}" not in str(failure.value)] == []


def test_two_members_in_the_wrong_order_do_not_build(tmp_path):
    swapped = render_source().replace("int64_t session, layer;", "int64_t layer, session;")
    (tmp_path / "changed.cpp").write_text(swapped)
    with pytest.raises(BuildFailed, match="another place for layer in TokenSend"):
        host_toolchain().build_library(tmp_path / "changed.cpp", tmp_path / "changed.so")
