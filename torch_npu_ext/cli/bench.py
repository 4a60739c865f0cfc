"""npu-ext bench"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, TextIO

import click
import torch
from rich.console import Console

from torch_npu_ext.bench import npu, npu_attention, npu_report, report
from torch_npu_ext.bench.attention import (
    COMPILED_FLEX,
    SDPA,
    TOLERANCES,
    Measurement,
    Problem,
    Setup,
    WrongResult,
    measure,
)
from torch_npu_ext.bench.first_call import measure_first_call
from torch_npu_ext.bench.variants import CPU_VARIANTS, VARIANTS
from torch_npu_ext.cli.bench_afd import afd
from torch_npu_ext.cli.bench_models import models
from torch_npu_ext.cli.device import open_npu
from torch_npu_ext.jit.toolchain import CompilerMissing, host_toolchain

_POSITIVE = click.IntRange(min=1)
_DEFAULT = Setup()
# The vendor's attention ops are made for 16 bits.
_NPU_DEFAULT = Setup(length=4096, dtype="bfloat16")


@click.group(commands=[afd, models])
def bench() -> None:
    """Measure speed."""


@bench.command()
@click.option(
    "--variant",
    "variants",
    type=click.Choice(list(VARIANTS)),
    multiple=True,
    help="Repeat it for several.  [default: all; cpu: not documents16]",
)
@click.option(
    "--phase",
    type=click.Choice(["forward", "forward_backward", "first_call"]),
    help="first_call times a new mod in a new process, compilation included.  "
    "[default: forward; npu: forward_backward]",
)
@click.option(
    "--device",
    type=click.Choice(["cpu", "npu"]),
    default="cpu",
    help="Without an Ascend device, npu is the simulator, which gives counts and no times.",
)
@click.option(
    "--mode",
    "modes",
    type=click.Choice(npu.MODES),
    multiple=True,
    help="How ours runs on npu. Repeat it for several.  [default: eager]",
)
@click.option(
    "--mask",
    "masks",
    type=click.Choice(npu_attention.MASKS),
    multiple=True,
    help="What ours gets on npu: a BlockMask from npu_ext or from torch, or the mask_mod itself. "
    "Repeat it for several.  [default: npu_ext]",
)
@click.option("--batch", type=_POSITIVE, default=_DEFAULT.batch)
@click.option("--heads", type=_POSITIVE, default=_DEFAULT.heads)
@click.option("--length", type=_POSITIVE, help="[default: 2048; npu: 4096]")
@click.option("--head-dim", type=_POSITIVE, default=_DEFAULT.head_dim)
@click.option(
    "--dtype", type=click.Choice(list(TOLERANCES)), help="[default: float32; npu: bfloat16]"
)
@click.option("--threads", type=_POSITIVE, help="[default: torch's]")
@click.option("--rounds", type=_POSITIVE, help="Samples of each.  [default: 21; first_call: 1]")
@click.option("--format", "form", type=click.Choice(["table", "csv", "json"]), default="table")
@click.option("--output", type=click.File("w", "utf-8", lazy=True), default="-", help="A file.")
def attention(
    variants: tuple[str, ...],
    phase: str | None,
    device: str,
    modes: tuple[str, ...],
    masks: tuple[str, ...],
    batch: int,
    heads: int,
    length: int | None,
    head_dim: int,
    dtype: str | None,
    threads: int | None,
    rounds: int | None,
    form: str,
    output: TextIO,
) -> None:
    """Compare flex_attention with torch's: compiled, and SDPA, on the CPU; eager on an NPU."""
    if threads:
        torch.set_num_threads(threads)
    default = _NPU_DEFAULT if device == "npu" else _DEFAULT
    setup = Setup(batch, heads, length or default.length, head_dim, dtype or default.dtype)
    measurements: Sequence[Any]
    if device == "npu":
        measurements, wrong = _on_npu(variants, phase, setup, modes, masks, rounds)
    elif modes or masks:
        raise click.UsageError("--mode and --mask choose how ours runs on npu. Add --device npu.")
    else:
        measurements, wrong = _on_cpu(variants, phase, setup, rounds)
    layout = npu_report if device == "npu" else report
    if measurements and form == "table":
        Console(file=output, width=100).print(layout.as_table(measurements, setup))
    elif measurements:
        rows = layout.records(measurements, setup)
        output.write(report.as_csv(rows) if form == "csv" else report.as_json(rows))
    if wrong:
        raise click.ClickException("\n".join(wrong))


def _on_cpu(
    variants: Sequence[str], phase: str | None, setup: Setup, rounds: int | None
) -> tuple[list[Measurement], list[str]]:
    """The measurements, and a message for each wrong result."""
    try:
        host_toolchain()
    except CompilerMissing as missing:
        raise click.ClickException(f"both sides need a C++ compiler, but {missing}.") from None
    measurements: list[Measurement] = []
    wrong = []
    for name in dict.fromkeys(variants or CPU_VARIANTS):
        click.echo(f"Measuring {name}", err=True)
        try:
            if phase == "first_call":
                measurements += measure_first_call(name, setup, rounds or 1)
            else:
                problem = Problem(name, setup, backward=phase == "forward_backward")
                measurements += measure(problem, (COMPILED_FLEX, SDPA), rounds or 21)
        except WrongResult as error:
            wrong.append(str(error))
    return measurements, wrong


def _on_npu(
    variants: Sequence[str],
    phase: str | None,
    setup: Setup,
    modes: Sequence[str],
    masks: Sequence[str],
    rounds: int | None,
) -> tuple[list[npu_attention.NpuMeasurement], list[str]]:
    if phase == "first_call":
        raise click.UsageError("--phase first_call times the CPU's builds. Leave out --device npu.")
    open_npu()
    modes = list(dict.fromkeys(modes or [npu.EAGER]))
    masks = list(dict.fromkeys(masks or [npu_attention.OUR_MASK]))
    for mode in modes:
        if (reason := npu.why_unavailable(mode)) is not None:
            raise click.ClickException(f"--mode {mode}: {reason}")
    measurements, wrong = [], []
    for name in dict.fromkeys(variants or VARIANTS):
        click.echo(f"Measuring {name}", err=True)
        problem = Problem(name, setup, backward=phase != "forward")
        ways = itertools.product(modes, masks if problem.variant.mask_mod else masks[:1])
        ours = [functools.partial(npu_attention.measure_ours, problem, *way) for way in ways]
        for take in (*ours, functools.partial(npu_attention.measure_torch, problem)):
            try:
                measurements.append(take(rounds or 21))
            except WrongResult as error:
                wrong.append(str(error))
    return measurements, wrong
