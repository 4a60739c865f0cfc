"""Refuses a command that this machine cannot run."""

import click

from torch_npu_ext.check import device as npu
from torch_npu_ext.jit.cache import NotInCache
from torch_npu_ext.jit.toolchain import BuildFailed, CompilerMissing, host_toolchain
from torch_npu_ext.sim import start


def require_compiler(who_needs: str) -> None:
    try:
        host_toolchain()
    except CompilerMissing as missing:
        raise click.ClickException(f"{who_needs} a C++ compiler, but {missing}.") from None


def open_npu() -> None:
    """`--device npu` means the hardware if there is any, and else the simulator."""
    if (absence := npu.why_absent()) is None:
        return
    refusal = f"--device npu: there is no NPU ({absence}), and the simulator cannot start"
    if (obstacle := start.obstacle()) is not None:
        raise click.ClickException(f"{refusal}: {obstacle}")
    click.echo(f"There is no NPU ({absence}), so this asks for the simulator.", err=True)
    try:
        start.enable()
    except (BuildFailed, CompilerMissing) as error:
        raise click.ClickException(f"{refusal}: it needs a working C++ compiler. {error}") from None
    except (NotInCache, start.CannotStart) as error:
        raise click.ClickException(f"--device npu: there is no NPU ({absence}). {error}") from None
