"""Runs kernels in another process, under an emulator or a sanitizer."""

import ctypes
import functools
import struct
import subprocess
from pathlib import Path

import torch
from harness import run

from torch_npu_ext.cpu import launch, route, varlen
from torch_npu_ext.cpu.call_layout import Report
from torch_npu_ext.cpu.source import render_source


class Emulated:
    """Runs each launch in another process: memory goes there through a file, and comes back."""

    def __init__(self, folder, toolchain, emulator=()):
        self.folder, self.toolchain, self.emulator = folder, toolchain, emulator
        self.programs, self.storages = {}, {}

    def install(self, monkeypatch):
        monkeypatch.setattr(route, "launch", self.launch)
        monkeypatch.setattr(varlen, "launch", self.launch)
        monkeypatch.setattr(launch, "kernel_function", self.kernel_function)
        monkeypatch.setattr(launch, "openmp_entry", lambda: 0)

    def launch(self, spec, arguments, captures, pairs):
        tensors = [
            t for t in (*arguments.values(), *captures.tensors) if isinstance(t, torch.Tensor)
        ]
        self.storages = {
            t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors
        }
        return launch.launch(spec, arguments, captures, 0)  # There is no Python to interrupt.

    def kernel_function(self, spec):
        if spec not in self.programs:
            program = self.programs[spec] = self.folder / f"kernel{len(self.programs)}"
            program.with_suffix(".cpp").write_text(render_source(spec))
            sources = (program.with_suffix(".cpp"), Path(__file__).parent / "cpu" / "replay.cpp")
            run(*self.toolchain.command, *self.toolchain.flags, *sources, "-o", program)
        return functools.partial(self.replay, self.programs[spec])

    def replay(self, program, packed):
        _, _, report = struct.unpack_from("3q", packed)
        regions = {**self.storages, report: ctypes.sizeof(Report)}
        request = struct.pack("2q", len(packed), len(regions)) + packed
        for address, size in regions.items():
            request += struct.pack("2q", address, size) + ctypes.string_at(address, size)
        reply = subprocess.run(
            [*self.emulator, program], input=request, stdout=subprocess.PIPE, check=True
        ).stdout
        for address, size in regions.items():
            ctypes.memmove(address, reply, size)
            reply = reply[size:]
