"""Peak memory grows with the length, not with its square. Each peak is taken in a new process."""

import re
import sys
from pathlib import Path

import pytest
import torch
from harness import make_qkv, run_python

import torch_npu_ext as ext

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PREAMBLE = """
import re, sys, warnings, torch, torch_npu_ext as ext
from harness import Mode, causal, make_qkv

def peak_megabytes(work, samples=1, warm_up=True):
    def status(field):
        return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
    def sample():
        open("/proc/self/clear_refs", "w").write("5")
        before = status("VmRSS")
        work()
        return status("VmHWM") - before
    if warm_up:
        work()  # builds, imports and compilations are not the attention's
    # Linux counts resident pages in batches, and can miss most of a megabyte of a brief peak.
    return max(sample() for _ in range(samples))
"""
# Freed blocks go straight back to the system, so that they can neither hide nor inflate a peak.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "0"}


@pytest.mark.processes
@pytest.mark.parametrize(
    ("route", "backend", "mod", "length"),
    [
        ("cpp", "", "graph", 1024),
        ("portable", "", "graph", 512),
        ("cpp", "aot_eager", "graph", 1024),
        ("auto", "", "python", 512),
        ("auto", "aot_eager", "python", 256),
    ],
)
@pytest.mark.long_with("aot_eager-python")
def test_training_at_ten_times_the_length(route, backend, mod, length):
    code = """
route, backend, mod, length = sys.argv[1:]
depth = 128 if route == "cpp" else 32  # large enough for the short peak to be measured well
for length, samples in ((int(length), 5), (10 * int(length), 1)):
    qkv = make_qkv(length, heads=4, depth=depth)
    table = torch.randn(2 * length, requires_grad=True)
    squash = torch.tanh if mod == "graph" else lambda s: s.tanh().sum()
    score_mod = lambda s, b, h, i, j: squash(s) + table[i - j]
    mask = ext.create_block_mask(causal, None, None, length, length)
    torch.compiler.reset()
    attend = Mode(route, backend or None).attention()
    train = lambda: torch.autograd.grad(attend(*qkv, score_mod, mask).sum(), [*qkv, table])
    print(peak_megabytes(train, samples, warm_up=samples > 1 or bool(backend)))
"""
    done = run_python(PREAMBLE + code, route, backend, mod, length, **MALLOC)
    short, long = map(float, done.stdout.split())
    score_matrix = 4 * (10 * length) ** 2 * 4 / 2**20
    assert long < 13 * short
    assert long < score_matrix


@pytest.mark.processes
def test_a_tensor_that_a_python_mod_derives_is_not_kept_for_each_strip():
    code = """
for length, samples in ((800, 5), (8000, 1)):
    qkv, codes = make_qkv(length, heads=1), torch.randn(length, 64)
    score_mod = lambda s, b, h, i, j: s + torch.einsum("d,d", codes.sin()[i], codes.cos()[j])
    near = lambda b, h, i, j: (i - j).abs() < 32
    print(peak_megabytes(lambda: ext.flex_attention(*qkv, score_mod, mask_mod=near), samples))
"""
    short, long = map(float, run_python(PREAMBLE + code, **MALLOC).stdout.split())
    assert long < 13 * short


@pytest.mark.processes
def test_masks_for_65536_tokens_stay_under_200_megabytes():
    code = """
ids = torch.arange(65536) // 3001
for mask_mod in (causal, lambda b, h, i, j: ids[i] == ids[j]):
    print(peak_megabytes(lambda: ext.create_block_mask(mask_mod, None, None, 65536, 65536)))
"""
    causal, documents = map(float, run_python(PREAMBLE + code, **MALLOC).stdout.split())
    assert 0 < causal < 200
    assert 0 < documents < 200


@pytest.mark.processes
@pytest.mark.parametrize("route", ["cpp", "portable"])
def test_backward_over_shared_keys_takes_memory_of_their_order(route):
    code = """
query = torch.randn(256, 2, 1, 64, requires_grad=True)
key, value = (torch.randn(1, 2, 8192, 64, requires_grad=True) for _ in range(2))
attend = Mode(sys.argv[1]).attention()
own_pages = lambda b, h, i, j: j // 32 == b
qkv = query, key, value
train = lambda: torch.autograd.grad(attend(*qkv, mask_mod=own_pages).sum(), qkv)
print(peak_megabytes(train) * 2**20 / (key.nbytes + value.nbytes))
"""
    # A gradient for each batch entry would make this 256.
    assert 0.9 < float(run_python(PREAMBLE + code, route, **MALLOC).stdout) < 16


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs them")
@pytest.mark.parametrize("grad", [False, True])
def test_a_large_result_asks_for_huge_pages(grad):
    query, key, value = make_qkv(2**15, 1, heads=1, value_depth=256, grad=grad)
    out = ext.flex_attention(query, key, value)
    assert torch.equal(out, value.expand_as(out))
    middle = out.data_ptr() + out.nbytes // 2
    pattern = r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    (flags,) = [flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16)]
    assert "hg" in flags.split()
