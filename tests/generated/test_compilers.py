"""The generated kernels, through the compilers of Ascend and of CUDA. No device runs them."""

import json

import pytest
import torch
import varlen_oracle as varlen
from harness import TRITON, causal, make_qkv, run_python
from operations_oracle import ON_FLOATS, ON_INTEGERS
from triton_builds import described, for_ascend, launches_of
from triton_variants import LENGTH, VARIANTS, documents, soft_cap

import torch_npu_ext as ext
from torch_npu_ext.triton import launch
from torch_npu_ext.triton.spec import KERNELS, ROW_TERMS

pytestmark = [pytest.mark.processes, pytest.mark.other_compilers, pytest.mark.simulator]


def flex(score_mod, mask_mod=None, block_size=None, length=LENGTH, **sizes):
    masking = {"mask_mod": mask_mod}
    if block_size:
        shape = (2, None, length, length, "cpu")
        masking = {"block_mask": ext.create_block_mask(mask_mod, *shape, BLOCK_SIZE=block_size)}
    qkv = make_qkv(length, batch=2, **{"dtype": torch.bfloat16, "depth": 128, **sizes})
    return launches_of(lambda: TRITON.attention()(*qkv, score_mod, **masking))


def fitted(launches, folder):
    """The first build that fits, for each kernel and compiler, as the route would find it."""
    kernels = [
        [described(each, tile) for tile in launch.tiles_to_try(each.spec, each.largest_tile)]
        for each in launches
    ]
    builds = for_ascend(kernels, folder)
    for build in builds:
        assert build.hivm, f"{build.kernel} on {build.compiler}: {build.logs[-1][-2000:]}"
        assert all(map(launch.is_overflow, build.logs[:-1])), build.logs
    return builds


@pytest.mark.parametrize("depth", [64, 128])
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_kernel_fits_the_910b_with_no_scalar_loop_over_a_tile(variant, depth, tmp_path):
    has_lists = variant in ("documents", "neighbourhood")
    launches = flex(*VARIANTS[variant], block_size=has_lists and 128, depth=depth)
    assert [each.kernel for each in launches] == list(KERNELS)
    if variant != "documents":  # That kernel has no mod in it.
        launches = [each for each in launches if each.kernel != ROW_TERMS]
    for build in fitted(launches, tmp_path):
        rows, keys = build.tile
        assert rows * keys >= (32 * 32 if variant == "bucketed bias" else 32 * 64)
        assert build.longest_scalar_loop() <= 2  # Each of two vector cores takes half a tile.


def test_those_checks_can_fail(tmp_path):
    long_table = torch.randn(9000)
    (scattered,) = flex(lambda s, b, h, i, j: s + long_table[i - j + LENGTH], grad=False)
    assert [build.longest_scalar_loop() for build in fitted([scattered], tmp_path)] == [64 * 64] * 2
    (capped,) = flex(soft_cap, causal, grad=False)
    for build in for_ascend([[described(capped, (128, 256))]], tmp_path):
        assert build.hivm is None
        assert launch.is_overflow(build.logs[0])


def sequences(batch):
    options = {"score_mod": soft_cap, "window_size": varlen.CAUSAL}
    return launches_of(lambda: varlen.attention(TRITON)(**batch.arguments, **options)[0])


SHOWN = torch.ones(300, 300, dtype=torch.bool)
SIZES = {"dtype": torch.float16, "depth": 128}
OTHERS = {
    "whole tiles": lambda: flex(soft_cap, documents, 64, length=128),
    "offsets": lambda: flex(None, lambda b, h, i, j: SHOWN[b, j + 5] | SHOWN[i, j + 1], grad=False),
    "odd blocks": lambda: flex(None, documents, 50),
    "head dim 256": lambda: flex(soft_cap, causal, depth=256, value_depth=80),
    "float32": lambda: flex(soft_cap, causal, dtype=torch.float32),
    "packed": lambda: sequences(varlen.packed([70, 9], spare=1, **SIZES)),
    "pages": lambda: sequences(varlen.paged([(70, 90)], page_size=128, **SIZES)),
    "decoding": lambda: sequences(varlen.paged([(1, 70)], **SIZES)),
    "small pages": lambda: sequences(varlen.paged([(1, 70)], page_size=4, **SIZES)),
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.long_with("whole", "odd", "head dim", "float", "packed", "pages")
def test_every_other_form_of_the_kernels_builds_for_the_910b(name, tmp_path):
    for build in fitted(OTHERS[name](), tmp_path):
        assert build.longest_scalar_loop() <= max(build.tile)


@pytest.mark.long
@pytest.mark.parametrize(
    ("functions", "dtype"),
    [(ON_FLOATS, torch.float32), (ON_INTEGERS, torch.int64)],
    ids=["float", "int"],
)
@pytest.mark.parametrize("part", range(16))
def test_every_operation_is_vector_code_on_the_910b(functions, dtype, part, tmp_path):
    """A few at a time, since the compiler takes many minutes over a mod that has them all."""
    x, chosen = torch.ones(LENGTH, dtype=dtype), list(functions.values())[part::16]

    def score_mod(score, b, h, i, j):
        return score + sum(function(x[i] + x[j], x[j]).float() for function in chosen)

    for build in fitted(flex(score_mod, grad=False), tmp_path):
        assert build.longest_scalar_loop() <= 2


@pytest.mark.parametrize("name", ["soft-cap", "bucketed bias", "odd blocks", "packed", "pages"])
@pytest.mark.long_with("bucketed", "odd", "packed", "pages")
def test_the_same_source_builds_for_sm_90(name, tmp_path):
    launches = OTHERS[name]() if name in OTHERS else flex(*VARIANTS[name], depth=64)
    done = run_python(
        """
        import json, runpy, sys
        import triton
        from triton.backends.compiler import GPUTarget

        for each in json.loads(sys.argv[1]):
            signature = each["signature"] | dict.fromkeys(each["constants"], "constexpr")
            kernel = runpy.run_path(each["file"])[each["name"]]
            source = triton.compiler.ASTSource(kernel, signature, each["constants"])
            built = triton.compile(source, GPUTarget("cuda", 90, 32))
            assert built.asm["cubin"] and "atom." not in built.asm["ptx"]
            print(each["name"])
        """,
        json.dumps([described(each) for each in launches]),
        TRITON_INTERPRET="0",
        TRITON_CACHE_DIR=str(tmp_path),
    )
    assert done.stdout.split() == [each.kernel for each in launches]
