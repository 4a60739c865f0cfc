"""Finds the kernels that a call would launch, and builds them for devices that are not here."""

import json
import math
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from harness import ROOT, run, skip_outside_ci

from torch_npu_ext.npu.generated import first_use
from torch_npu_ext.triton import launch
from torch_npu_ext.triton.source import parameters

TOOLS = ROOT / ".venv-ascend"
COMPILERS = ("1.0.0", "1.1.0")
TYPES = {"tl.int32": "i32", "tl.int64": "i64", "tl.float32": "fp32"}
POINTERS = {
    **{torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"},
    **{getattr(torch, f"int{bits}"): f"*i{bits}" for bits in (8, 16, 32, 64)},
}


def launches_of(call):
    """Forward's, and backward's if the result has a gradient. None of them runs."""
    found = []
    with mock.patch.object(first_use, "serve", lambda _, __, new, *___: not found.extend(new)):
        if (out := call()).requires_grad:
            out.sum().backward()
    return found


def described(each, tile=None):
    """With the tile that the route tries first, unless another is given."""
    rows, keys = tile or launch.tiles_to_try(each.spec, each.largest_tile)[0]
    return {
        "file": str(launch.source_file(each.spec)),
        "name": each.kernel,
        "signature": {
            name: TYPES[kind] if kind else POINTERS[each.arguments[name].dtype]
            for name, kind in parameters(each.spec, each.kernel).items()
        },
        "constants": {"ROWS": rows, "KEYS": keys},
    }


class Build(NamedTuple):
    """`logs` has one for each tile that was tried. `hivm` is None if none of them built."""

    kernel: str
    compiler: str
    tile: tuple[int, int]
    hivm: str | None
    logs: list[str]

    def longest_scalar_loop(self):
        """The most trips of a nest of loops with constant bounds. Ours have run-time bounds."""
        constants = dict(re.findall(r"(%\w+) = arith\.constant (-?\d+) :", self.hivm))
        loops, longest = [], 0  # Each open loop's indent and trips.
        for line in self.hivm.splitlines():
            if match := re.search(r"scf\.for %\w+ = (%\w+) to (%\w+) step (%\w+)", line):
                indent, bounds = len(line) - len(line.lstrip()), map(constants.get, match.groups())
                trips = 1 if None in (ends := list(bounds)) else len(range(*map(int, ends)))
                loops = [*(loop for loop in loops if loop[0] < indent), (indent, trips)]
                longest = max(longest, math.prod(trips for _, trips in loops))
        return longest


def for_ascend(kernels, parent):
    """Each kernel is a list of its descriptions with ever smaller tiles."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    if not (TOOLS / "tools.stamp").exists():
        skip_outside_ci("needs Huawei's compilers: make .venv-ascend/tools.stamp")
    (listed := folder / "kernels.json").write_text(json.dumps(kernels))
    compilers = [TOOLS / each / "ascendnpuir" / "bin" / "bishengir-compile" for each in COMPILERS]
    run(
        *(sys.executable, ROOT / "tests" / "generated" / "ascend_build.py", listed, folder),
        *compilers,
        PYTHONPATH=str(TOOLS / "front"),
        TRITON_INTERPRET="0",
        TRITON_CACHE_DIR=str(folder),
    )
    builds = []
    for number, attempts in enumerate(kernels):
        for place, compiler in enumerate(COMPILERS):
            logs = [log.read_text() for log in sorted(folder.glob(f"{number}-{place}-*.log"))]
            last, hivm = attempts[len(logs) - 1], folder / f"{number}-{place}.hivm"
            text = hivm.read_text() if hivm.exists() else None
            tile = tuple(last["constants"].values())
            builds.append(Build(last["name"], compiler, tile, text, logs))
    return builds
