"""Takes kernels through triton-ascend and Huawei's compiler, with no device and no CANN.

Usage: ascend_build.py KERNELS.json FOLDER COMPILER...

It needs triton-ascend as `triton`, so it runs in a process of its own. Each kernel comes with one
tile after another. For each compiler, it leaves in FOLDER what that said of each tile, up to the
first that built, and that one's final HIVM module.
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
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    for number, attempts in enumerate(json.loads(Path(kernels).read_text())):
        waiting = dict(enumerate(compilers))
        for attempt, kernel in enumerate(attempts):
            if not waiting:
                break
            (linalg := folder / f"{number}-{attempt}.mlir").write_text(linalg_of(**kernel))
            for place, compiler in list(waiting.items()):
                result = folder / f"{number}-{place}"
                done = subprocess.run(
                    [compiler, linalg, f"--target={CHIP}", *flags, "-o", result],
                    env={**os.environ, "PATH": path, "HIVM_COPY": f"{result}.hivm"},
                    capture_output=True,
                    text=True,
                    cwd=folder,
                    timeout=300,
                )
                Path(f"{result}-{attempt}.log").write_text(done.stdout + done.stderr)
                # Its exit status says nothing: 1.0.0 gives 0 even without a last stage.
                if Path(f"{result}.hivm").exists():
                    del waiting[place]


if __name__ == "__main__":
    main(*sys.argv[1:])
