"""Builds kernels for random mods, and compares them with the oracle. A seed decides everything.

For a long run: python tests/fuzzing.py FIRST_SEED COUNT
"""

import collections
import functools
import operator
import platform
import random
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from emulation import Emulated
from harness import CPP, check, make_qkv
from oracle import over_all_pairs

import torch_npu_ext as ext
from torch_npu_ext.cpu import launch
from torch_npu_ext.cpu.source import LARGEST_INLINED
from torch_npu_ext.jit import toolchain
from torch_npu_ext.mods.lowering import lower
from torch_npu_ext.ops.attention import block_states

TABLE = 97


class Target(NamedTuple):
    compiler: str
    instruction_set: str
    emulator: tuple[str, ...] = ()

    def __str__(self):
        return f"{self.compiler.split()[0]}-{self.instruction_set}"


def targets():
    """Both compilers, on each instruction set that this machine can run or emulate."""
    host = toolchain.host_instruction_set()
    native = dict.fromkeys([host, *["avx2"] * ("avx512" in host), "baseline"])
    found = [Target(compiler, name) for name in native for compiler in ("g++", "clang++")]
    if platform.machine() == "x86_64":
        for compiler in ("aarch64-linux-gnu-g++", "clang++ --target=aarch64-linux-gnu"):
            found.append(Target(f"{compiler} -static", "neon_bf16", ("qemu-aarch64",)))
    return found


class RandomMods:
    """An expression is a function of a namespace, which holds the mod's arguments."""

    def __init__(self, rng, dtype):
        self.rng = rng
        self.is_wide, self.is_large = rng.random() < 0.6, rng.random() < 0.5
        self.weights = torch.randn(2, TABLE, dtype=dtype, requires_grad=True)
        ids = torch.randint(6, (2, TABLE)).sort().values
        self.tables = [ids, ids.int(), (ids * 50).to(torch.uint8), (ids - 3).to(torch.int8)]
        if self.is_wide:
            self.tables.append(torch.randint(-(2**62), 2**62, (6,))[ids])
        self.flags = torch.rand(TABLE) < 0.8

    def _call(self, functions, *operands):
        function = self.rng.choice(functions)
        return lambda at: function(*(o(at) if callable(o) else o for o in operands))

    def _choose(self, *makers):
        return self.rng.choice(makers)()

    def _name(self, names):
        return operator.itemgetter(self.rng.choice(names))

    def _id(self, table, position):
        return self._call([lambda b, x: table[b, x % TABLE]], self._name("b"), position)

    def integer(self, depth):
        if depth == 0:
            return self._name("ijijijbh")
        inner = functools.partial(self.integer, depth - 1)
        number = self.rng.choice([2, 3, 5, 7, 16, 50, -3, *[2**33 + 1, 2**61 - 1] * self.is_wide])
        binary = [operator.add, operator.sub, operator.xor, operator.and_, operator.mul]
        by_number = [operator.add, operator.mul, operator.floordiv, torch.fmod]
        return self._choose(
            lambda: self._call([*binary, torch.minimum, torch.maximum], inner(), inner()),
            lambda: self._call(by_number, inner(), number),
            lambda: self._call([operator.mod], inner(), number),
            lambda: self._call([operator.rshift, operator.lshift], inner(), self.rng.randrange(4)),
            lambda: self._call([operator.neg, operator.abs, operator.invert], inner()),
            lambda: self._call(
                [lambda x: x.long()], self._id(self.rng.choice(self.tables), inner())
            ),
            lambda: self._call([lambda x: x.int().long()], inner()),
            lambda: self._call([torch.where], self.boolean(depth - 1), inner(), inner()),
        )

    def boolean(self, depth):
        comparisons = [operator.lt, operator.le, operator.ge, operator.ne, operator.eq]
        table = self.rng.choice(self.tables)

        def compared():
            return self._call(comparisons, self.integer(depth), self.integer(depth))

        if depth == 0:
            return compared()
        inner = functools.partial(self.boolean, depth - 1)
        return self._choose(
            compared,
            compared,
            lambda: self._call([operator.and_, operator.or_, operator.xor], inner(), compared()),
            lambda: self._call(comparisons, *(self._id(table, self._name(n)) for n in "ij")),
            lambda: self._call([lambda x: self.flags[x % TABLE]], self.integer(depth - 1)),
        )

    def real(self, depth):
        def weight(h, x):
            return self.weights[h, x % TABLE]

        if depth == 0:
            return self._choose(
                lambda: self._name("s"),
                lambda: self._call([weight], self._name("h"), self.integer(1)),
                lambda: self._call(
                    [lambda x: (x % 19).to(self.weights.dtype) / 16], self.integer(1)
                ),
            )
        inner = functools.partial(self.real, depth - 1)
        return self._choose(
            lambda: self._call([operator.add, operator.sub, operator.mul], inner(), inner()),
            lambda: self._call([torch.tanh, torch.sin, torch.sigmoid, torch.erf], inner()),
            lambda: self._call([torch.where], self.boolean(1), inner(), inner()),
        )

    def mods(self):
        first, terms = self.boolean(self.rng.choice([1, 2])), [self.real(2)]
        banned = []
        if self.is_large and self.rng.random() < 0.7:
            banned = [self.rng.randrange(2000) for _ in range(self.rng.randrange(70, 100))]
        elif self.is_large:
            terms += [self.real(1) for _ in range(12)]
        index = self._name("jjji")

        def mask_mod(b, h, i, j):
            at = {"b": b, "h": h, "i": i, "j": j}
            visible = first(at)
            for position in banned:
                visible = visible & (index(at) != position)
            return visible & (j < 2**40) if self.is_wide else visible

        def score_mod(s, b, h, i, j):
            at = {"s": s, "b": b, "h": h, "i": i, "j": j}
            return s + sum(term(at) for term in terms) / len(terms)

        return score_mod, mask_mod


def compare(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16])
    generated = RandomMods(rng, torch.promote_types(dtype, torch.float32))
    score_mod, mask_mod = generated.mods()
    lengths = rng.choice([1, 3, 64, 70]), rng.choice([64, 97, 300])
    qkv = make_qkv(*lengths, batch=2, depth=rng.choice([4, 16, 40]), dtype=dtype)
    score_mod = score_mod if rng.random() < 0.7 else None
    check(CPP.attention(), qkv, score_mod, mask_mod, learned=[generated.weights])
    if rng.random() < 0.3:
        extents, size = (2, 2, 60, 120), rng.choice([1, 5, 20])
        pairs = over_all_pairs(mask_mod, extents).unflatten(3, (-1, size)).unflatten(2, (-1, size))
        mask = ext.create_block_mask(mask_mod, *extents, BLOCK_SIZE=size)
        assert torch.equal(mask.to_dense().bool(), pairs.any((3, 5)))
        assert torch.equal(mask.full_kv_num_blocks.long(), pairs.all((3, 5)).sum(-1))


def fuzz(seed, target, folder):
    """Returns the specs of the kernels that it built."""
    chosen = toolchain.Toolchain(tuple(target.compiler.split()), "", target.instruction_set)
    specs = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_NPU_EXT_CACHE_DIR", str(folder))
        patch.setattr(block_states, "PAIRS_WORTH_A_BUILD", 0)
        patch.setattr(launch, "host_toolchain", lambda: chosen)
        patch.setattr(
            launch, "kernel_function", functools.cache(launch.kernel_function.__wrapped__)
        )
        if target.emulator:
            Emulated(folder, chosen, target.emulator).install(patch)
        built = launch.kernel_function
        patch.setattr(launch, "kernel_function", lambda spec: specs.add(spec) or built(spec))
        compare(seed)
    return specs


def traits(spec):
    is_large = sum(len(mod.nodes) for mod in lower(spec.program) if mod) > LARGEST_INLINED
    lanes = "32-bit" if spec.integers_fit_32_bits else "64-bit"
    return spec.kind, lanes, "large" if is_large else "small"


def main(first_seed, count):
    kernels, wrong, every_target = collections.Counter(), [], targets()
    for seed in range(first_seed, first_seed + count):
        target = every_target[seed % len(every_target)]
        with tempfile.TemporaryDirectory() as folder:
            try:
                for spec in fuzz(seed, target, Path(folder)):
                    kernels.update(["kernels", str(target), *traits(spec)])
            # A miscompiled kernel may also report a fault that the mod does not have.
            except (AssertionError, IndexError, ZeroDivisionError) as error:
                wrong.append(seed)
                print(f"Seed {seed} is wrong with {target}: {error}")
        print(f"After seed {seed}: {len(wrong)} wrong, {dict(kernels)}", flush=True)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
