"""npu-ext bench"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import click
import torch
from click.core import ParameterSource

from torch_npu_ext.attention.explanation import EAGER, MODES
from torch_npu_ext.bench.attention import npu_cost, running
from torch_npu_ext.bench.attention.chart import draw_chart, why_no_chart
from torch_npu_ext.bench.attention.engines import ENGINES, why_not
from torch_npu_ext.bench.attention.language_model import DEFAULT_MODEL
from torch_npu_ext.bench.attention.problem import Setup
from torch_npu_ext.bench.attention.suites import ALL_PHASES, PHASES, SUITES, Case
from torch_npu_ext.bench.attention.variants import CPU_VARIANTS, VARIANTS
from torch_npu_ext.check import device as npu
from torch_npu_ext.check.reference import TOLERANCES
from torch_npu_ext.cli.bench_afd import afd
from torch_npu_ext.cli.bench_models import models
from torch_npu_ext.cli.bench_parallel import parallel
from torch_npu_ext.cli.device import open_npu, require_compiler
from torch_npu_ext.npu.generated.planning import NOT_INSTALLED
from torch_npu_ext.triton.launch import is_installed as triton_is_installed

_POSITIVE = click.IntRange(min=1)
_DEFAULT = Setup()
# The vendor's attention ops are made for 16 bits.
_NPU_DEFAULT = Setup(length=4096, dtype="bfloat16")
_PEERS = sorted({peer for each in ALL_PHASES.values() for peer in (*each.peers, *each.other_peers)})
_SHAPE_OPTIONS = ("batch", "heads", "kv_heads", "length", "queries", "head_dim", "dtype")


@click.group(commands=[afd, models, parallel])
def bench() -> None:
    """Measure speed."""


@bench.command()
@click.option(
    "--suite",
    "suites",
    type=click.Choice(list(SUITES)),
    multiple=True,
    help="The cases of a published table, in place of variant, phase and shape. "
    "Repeat it for several.",
)
@click.option(
    "--variant",
    "variants",
    type=click.Choice(list(VARIANTS)),
    multiple=True,
    help="Repeat it for several.  [default: all; cpu: not documents16, causal_alibi "
    "or neighbourhood]",
)
@click.option(
    "--phase",
    type=click.Choice(list(PHASES)),
    help="first_call times a new mod in a new process, compilation included; block_mask times "
    "create_block_mask; model times prefill and decoding.  "
    "[default: forward; npu: forward_backward]",
)
@click.option(
    "--peer",
    "peers",
    type=click.Choice(_PEERS),
    multiple=True,
    help="What ours is compared with. All but compiled_flex, sdpa, onnxruntime and openvino are "
    "ours again. Repeat it for several.  [default: those four, where they can run]",
)
@click.option("--model", help=f"For --phase model: a name or a folder.  [default: {DEFAULT_MODEL}]")
@click.option(
    "--device",
    type=click.Choice(["cpu", "npu"]),
    default="cpu",
    help="Without an Ascend device, npu is the simulator, which gives counts and no times.",
)
@click.option(
    "--mode",
    "modes",
    type=click.Choice(MODES),
    multiple=True,
    help="How ours runs on npu. Repeat it for several.  [default: eager]",
)
@click.option(
    "--mask",
    "masks",
    type=click.Choice(npu_cost.MASKS),
    multiple=True,
    help="What ours gets on npu: a BlockMask from npu_ext or from torch, or the mask_mod itself. "
    "Repeat it for several.  [default: npu_ext]",
)
@click.option(
    "--triton/--no-triton",
    default=None,
    help="On npu, also force the triton route. The simulator takes seconds for each 256 by 256 "
    "scores.  [default: on hardware, if Triton is installed]",
)
@click.option("--batch", type=_POSITIVE, default=_DEFAULT.batch)
@click.option("--heads", type=_POSITIVE, default=_DEFAULT.heads)
@click.option("--kv-heads", type=_POSITIVE, help="[default: as --heads]")
@click.option("--length", type=_POSITIVE, help="[default: 2048; npu: 4096]")
@click.option("--queries", type=_POSITIVE, help="Only the last so many positions, as in decoding.")
@click.option("--head-dim", type=_POSITIVE, default=_DEFAULT.head_dim)
@click.option(
    "--dtype", type=click.Choice(list(TOLERANCES)), help="[default: float32; npu: bfloat16]"
)
@click.option("--threads", type=_POSITIVE, help="[default: torch's]")
@click.option(
    "--rounds", type=_POSITIVE, help="Samples of each.  [default: 21; first_call: 1; model: 5]"
)
@click.option(
    "--format", "form", type=click.Choice(["table", "markdown", "csv", "json"]), default="table"
)
@click.option("--output", type=click.File("w", "utf-8", lazy=True), default="-", help="A file.")
@click.option(
    "--chart",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also draw the first table, into a .svg, .png or .pdf file.",
)
def attention(
    suites: tuple[str, ...],
    variants: tuple[str, ...],
    phase: str | None,
    peers: tuple[str, ...],
    model: str | None,
    device: str,
    modes: tuple[str, ...],
    masks: tuple[str, ...],
    triton: bool | None,
    threads: int | None,
    rounds: int | None,
    form: str,
    output: TextIO,
    chart: Path | None,
    **shape: Any,
) -> None:
    """Compare flex_attention with torch's, with SDPA and with other libraries' attention."""
    if threads:
        torch.set_num_threads(threads)
    default = _NPU_DEFAULT if device == "npu" else _DEFAULT
    setup = default._replace(**{name: size for name, size in shape.items() if size is not None})
    if device == "npu":
        _refuse("--device npu", "suites", "peers", "model", "kv_heads", "queries", "chart")
        if form == "markdown":
            raise click.UsageError("--device npu has no --format markdown. Use table, csv or json.")
        measurements, wrong = _on_npu(variants, phase, setup, modes, masks, rounds, triton)
        running.write_npu_table(measurements, setup, form, output)
    else:
        if modes or masks:
            raise click.UsageError(
                "--mode and --mask choose how ours runs on npu. Add --device npu."
            )
        _refuse("--device cpu", "triton")
        if chart and (reason := why_no_chart(chart)):
            raise click.UsageError(f"--chart {chart}: {reason}")
        if suites:
            _refuse("--suite", "variants", "phase", "model", *_SHAPE_OPTIONS)
            cases = {name: SUITES[name] for name in suites}
        else:
            cases = {"": _cases(variants, phase or "forward", model, setup)}
        cases = {name: [_as_asked(c, peers, rounds) for c in own] for name, own in cases.items()}
        if any(case.needs_compiler() for own in cases.values() for case in own):
            require_compiler("both sides need")
        tables, wrong = running.on_cpu(cases)
        running.write_tables(tables, form, output)
        if chart and tables:
            draw_chart(chart, next(iter(tables.values())))
    if wrong:
        raise click.ClickException("\n".join(wrong))


def _refuse(chosen: str, *names: str) -> None:
    """Options that `chosen` leaves without effect."""
    context = click.get_current_context()
    for option in context.command.params:
        name = option.name or ""
        if name in names and context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"{option.opts[0]} does not go with {chosen}. Leave one out.")


def _cases(variants: Sequence[str], phase: str, model: str | None, setup: Setup) -> list[Case]:
    if phase == "model":
        _refuse("--phase model", "variants", "heads", "kv_heads", "queries", "head_dim")
        return [Case(model or DEFAULT_MODEL, setup, phase)]
    if model:
        raise click.UsageError("--model names the model to time. Add --phase model.")
    if setup.heads % setup.key_shape[1]:
        raise click.UsageError(f"--kv-heads is {setup.kv_heads}. Use a divisor of {setup.heads}.")
    if setup.query_shape[2] > setup.length:
        raise click.UsageError(f"--queries is {setup.queries}. Use at most {setup.length}.")
    usable = list(VARIANTS)
    if phase == "block_mask":
        usable = [name for name, make in VARIANTS.items() if make(1, 1, "cpu").mask_mod]
    if maskless := [name for name in variants if name not in usable]:
        raise click.UsageError(f"{maskless[0]} has no mask. Use one of {', '.join(usable)}.")
    names = dict.fromkeys(variants or CPU_VARIANTS)
    return [Case(name, setup, phase) for name in names if name in usable]


def _as_asked(case: Case, peers: Sequence[str], rounds: int | None) -> Case:
    possible = (*ALL_PHASES[case.phase].peers, *ALL_PHASES[case.phase].other_peers)
    if impossible := [peer for peer in peers if peer not in possible]:
        raise click.UsageError(
            f"--peer {impossible[0]} cannot run {case.phase}. Use {' or '.join(possible)}."
        )
    for peer in peers:
        if peer in ENGINES and (reason := why_not(peer, case.variant, case.setup.dtype)):
            raise click.UsageError(f"--peer {peer} {reason}")
    return case._replace(peers=tuple(peers) or case.peers, rounds=rounds or case.rounds)


def _on_npu(
    variants: Sequence[str],
    phase: str | None,
    setup: Setup,
    modes: Sequence[str],
    masks: Sequence[str],
    rounds: int | None,
    triton: bool | None,
) -> tuple[list[npu_cost.NpuMeasurement], list[str]]:
    if phase == "first_call":
        raise click.UsageError("--phase first_call times the CPU's builds. Leave out --device npu.")
    if phase in ("block_mask", "model"):
        raise click.UsageError(f"--phase {phase} only runs on the CPU. Leave out --device npu.")
    open_npu()
    modes = list(dict.fromkeys(modes or [EAGER]))
    masks = list(dict.fromkeys(masks or [npu_cost.OUR_MASK]))
    for mode in modes:
        if (reason := npu.why_unavailable(mode)) is not None:
            raise click.ClickException(f"--mode {mode}: {reason}")
    if triton and not triton_is_installed():
        raise click.ClickException(f"--triton: {NOT_INSTALLED.reason}.")
    if triton is None:
        triton = triton_is_installed() and not npu.is_simulated()
    return running.on_npu(variants, setup, phase != "forward", modes, masks, rounds or 21, triton)
