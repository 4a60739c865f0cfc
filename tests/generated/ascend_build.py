"""Takes kernels through triton-ascend and Huawei's compiler, with no device and no CANN.

Usage: ascend_build.py KERNELS.json FOLDER COMPILER...

It needs triton-ascend as `triton`, so it runs in a process of its own. For each kernel and compiler
it leaves the final HIVM module in FOLDER, or else the compiler's complaint.
"""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend

CHIP = "Ascend910B3"
FLAGS = ("auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile")
# The last stage, which makes the binary, comes only with CANN. This stands in and keeps its input.
LAST_STAGE = '#!/bin/sh\n[ "$1" = --version ] || cp "$1" "$HIVM_COPY"\n'


def linalg_of(file, name, signature, constants):
    backend = make_backend(GPUTarget("npu", CHIP, 0))
    options, context, stages = backend.parse_options({}), ir.context(), {}
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(runpy.run_path(file)[name], signature, constants)
    module = source.make_ir(
        options, backend.get_codegen_implementation(), backend.get_module_map(), context
    )
    backend.add_stages(stages, options)
    settings = dict(vars(options))
    for stage in ("ttir", "ttadapter"):
        module = stages[stage](module, settings)
    return module


def main(kernels, folder, *compilers):
    folder = Path(folder)
    (folder / "hivmc").write_text(LAST_STAGE)
    (folder / "hivmc").chmod(0o755)
    flags = [f"--enable-{flag}=true" for flag in (*FLAGS, "triton-kernel-compile")]
    for number, kernel in enumerate(json.loads(Path(kernels).read_text())):
        (linalg := folder / f"{number}.mlir").write_text(linalg_of(**kernel))
        for place, compiler in enumerate(compilers):
            result = folder / f"{number}-{place}"
            path = f"{folder}{os.pathsep}{os.environ['PATH']}"
            done = subprocess.run(
                [compiler, linalg, f"--target={CHIP}", *flags, "-o", result],
                env={**os.environ, "PATH": path, "HIVM_COPY": f"{result}.hivm"},
                capture_output=True,
                text=True,
                cwd=folder,
            )
            Path(f"{result}.log").write_text(done.stdout + done.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
