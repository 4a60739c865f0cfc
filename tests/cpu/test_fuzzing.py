"""A short run of tests/fuzzing.py, and the miscompilation that it is there to catch."""

import fuzzing
import pytest
import torch
from harness import CPP, check, make_qkv, require_compilers

from torch_npu_ext.afd_runtime.cpu.library import EXTRA_FLAGS
from torch_npu_ext.jit.toolchain import host_toolchain

SEEDS_FOR_EACH_TARGET = 3


@pytest.mark.parametrize("length", [1, 64])
def test_a_large_mask_with_64_bit_lanes_and_a_remainder(length):
    def mask_mod(b, h, i, j):
        visible = i % 7 >= j % 5
        for banned in range(1000, 1070):
            visible = visible & (j != banned)
        return visible & (j < 2**40)

    check(CPP.attention(), make_qkv(length, 64, dtype=torch.float32), None, mask_mod)


def test_the_exchange_is_built_with_the_same_cure():
    flags = host_toolchain()._replace(extra_flags=EXTRA_FLAGS).flags
    assert [flag for flag in flags if "null-pointer" in flag] == ["-fno-delete-null-pointer-checks"]


@pytest.mark.other_compilers
@pytest.mark.parametrize("target", fuzzing.targets(), ids=str)
def test_random_kernels_match_the_oracle(target, tmp_path):
    require_compilers(target.compiler.split()[0], *target.emulator)
    first = SEEDS_FOR_EACH_TARGET * fuzzing.targets().index(target)
    seeds = range(first, first + SEEDS_FOR_EACH_TARGET)
    kinds = {spec.kind for seed in seeds for spec in fuzzing.fuzz(seed, target, tmp_path)}
    assert kinds >= {"forward", "backward"}
