"""npu-ext bench models"""

import sys
from pathlib import Path
from typing import Any

import click
import torch
from rich.console import Console

from torch_npu_ext import sim
from torch_npu_ext.bench.models import npu_backends
from torch_npu_ext.bench.models.built_in import BUILT_IN
from torch_npu_ext.bench.models.chart import check_chart, draw_chart
from torch_npu_ext.bench.models.job import BadRequest, Job, Settings
from torch_npu_ext.bench.models.profiling import FEWEST_ITERATIONS
from torch_npu_ext.bench.models.progress import run_all
from torch_npu_ext.bench.models.results import ResultFiles
from torch_npu_ext.bench.models.sources import find_source
from torch_npu_ext.bench.models.summary import as_table
from torch_npu_ext.check import device as npu

_DEFAULT = Settings()
_POSITIVE = click.IntRange(min=1)
_FILE = click.Path(dir_okay=False, path_type=Path)
_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.option("--accuracy", is_flag=True, help="Compare the compiled model with eager.")
@click.option("--performance", is_flag=True, help="Time the compiled step against eager.")
@click.option("--training", "--train", is_flag=True, help="Forward and backward.")
@click.option("--inference", is_flag=True, help="Forward alone.")
@click.option("--float32", is_flag=True, help="Cast the model and its inputs.")
@click.option("--float16", is_flag=True, help="Likewise.")
@click.option("--bfloat16", is_flag=True, help="Likewise.")
@click.option("--amp", is_flag=True, help="Autocast: float16 on an NPU, bfloat16 on the CPU.")
@click.option(
    "--only",
    multiple=True,
    metavar="MODEL",
    help=f"One of {', '.join(BUILT_IN)}; a hub name; a folder; or path:<file>,class:<Name>. "
    "Repeat it for several.  [default: all built in]",
)
@click.option("--batch-size", type=_POSITIVE, help="[default: 1 for text, 8 for images]")
@click.option(
    "--attention",
    type=click.Choice(["npu_ext", "sdpa", "flex_attention", "eager"]),
    default=_DEFAULT.attention,
    help="The attention of transformers models.",
)
@click.option("--devices", type=click.Choice(["cpu", "npu"]), help="[default: npu if there is one]")
@click.option("--backend", default=_DEFAULT.backend, help="A Dynamo backend; npu is torchair.")
@click.option(
    "--npu-backend",
    type=click.Choice([*npu_backends.NPU_BACKENDS, "default"]),
    default="default",
    help="Inductor's code generator on an NPU. default looks the model up in a table.",
)
@click.option("--npu-backend-config", type=_EXISTING_FILE, help="A JSON file with that table.")
@click.option("--mfusion", is_flag=True, help="Set TORCHINDUCTOR_ENABLE_MFUSION=1.")
@click.option(
    "--aclgraph-mode",
    type=click.Choice(["reduce-overhead", "max-autotune"]),
    default=_DEFAULT.aclgraph_mode,
    help="torch.compile's mode, for Inductor on an NPU.",
)
@click.option("--disable-aclgraph", is_flag=True, help="Compile with mode=None.")
@click.option("--dynamic-shapes", is_flag=True, help="Compile with dynamic=True.")
@click.option("--dynamic-batch-only", is_flag=True, help="Make only the batch axis dynamic.")
@click.option("--cold-start-latency", is_flag=True, help="An empty Inductor cache for each model.")
@click.option("--tweaks", type=_EXISTING_FILE, multiple=True, help="A Python file of tweaks.")
@click.option("--iterations", type=_POSITIVE, default=_DEFAULT.iterations, help="Accuracy steps.")
@click.option("--repeat", type=_POSITIVE, default=_DEFAULT.repeat, help="Timed steps.")
@click.option("--cosine", is_flag=True, help="Judge by cosine similarity in place of RMSE.")
@click.option("--timeout", type=_POSITIVE, default=2000, help="Seconds for each model.")
@click.option(
    "--enable-profiler",
    type=click.IntRange(0, 2),
    is_flag=False,
    flag_value=0,
    metavar="[LEVEL]",
    help="Profile the accuracy runs. The bare flag is level 0.",
)
@click.option("--prof-output-path", type=_FOLDER, default="profile", help="Where profiles go.")
@click.option("--output", type=_FILE, help="[default: accuracy_ or speedup_<backend>.csv]")
@click.option("--output-directory", type=_FOLDER, default=".", help="Where CSVs and the chart go.")
@click.option("--tag", help="Adds a CSV column with this text.")
@click.option("--chart", type=_FILE, help="Draw the speed-ups in a .png, .svg or .pdf file.")
def models(**flags: Any) -> None:
    """Check the accuracy of whole models under a compile backend, or measure their speed."""
    folder, chart = flags["output_directory"], flags["chart"]
    try:
        settings = _settings(flags)
        if chart:
            check_chart(chart, settings)
        jobs = _jobs(flags, settings)
        files = ResultFiles(settings, flags["output"], folder, flags["tag"])
        outcomes = run_all(jobs, flags["timeout"], files)
    except BadRequest as mistake:
        raise click.UsageError(str(mistake)) from None
    Console(width=None if sys.stdout.isatty() else 140).print(as_table(outcomes, settings))
    click.echo(f"Appended to {files.main}")
    if chart:
        try:
            draw_chart(folder / chart, outcomes, settings)
        except OSError as error:
            raise click.FileError(str(folder / chart), f"{error}. Pass another --chart.") from None
        click.echo(f"Drew {folder / chart}")
    if failed := [each for each in outcomes if not each.succeeded]:
        lines = [f"{each.name}: {each.status}: {each.reason}" for each in failed]
        count = f"{len(failed)} of {len(outcomes)} models failed."
        raise click.ClickException("\n".join([count, *lines]))


def _one_of(flags: dict[str, Any], *names: str, required: bool) -> str | None:
    given = [name for name in names if flags[name]]
    if len(given) > 1:
        raise BadRequest(f"--{' and --'.join(given)} conflict. Pass only one of them.")
    if required and not given:
        raise BadRequest(f"Pass --{' or --'.join(names)}.")
    return given[0] if given else None


def _device(flag: str | None) -> str:
    if flag == "cpu":
        return flag
    if (absence := npu.why_absent()) is None:
        return "npu"
    if flag is None:
        return "cpu"
    raise BadRequest(
        f"--devices npu: there is no NPU ({absence}). Pass --devices cpu, or ask for the "
        "simulator: npu-ext sim -m torch_npu_ext bench models ..."
    )


def _settings(flags: dict[str, Any]) -> Settings:
    _one_of(flags, "accuracy", "performance", required=True)
    _one_of(flags, "training", "inference", required=True)
    precision = _one_of(flags, "float32", "float16", "bfloat16", "amp", required=False)
    if flags["enable_profiler"] is not None:
        if flags["performance"]:
            raise BadRequest("--enable-profiler would distort --performance. Use --accuracy.")
        if flags["iterations"] < FEWEST_ITERATIONS:
            raise BadRequest(
                f"--iterations {flags['iterations']} leaves --enable-profiler no step to record, "
                f"because the first is a warm-up. Pass {FEWEST_ITERATIONS} or more."
            )
    device = _device(flags["devices"])
    return Settings(
        accuracy=flags["accuracy"],
        training=flags["training"],
        precision=precision,
        device=device,
        simulated=device == "npu" and sim.is_enabled(),
        backend=flags["backend"],
        mfusion=flags["mfusion"],
        aclgraph_mode=None if flags["disable_aclgraph"] else flags["aclgraph_mode"],
        # Upstream's scripts pass both flags to mean the batch alone.
        dynamic=(
            "batch" if flags["dynamic_batch_only"] else "all" if flags["dynamic_shapes"] else None
        ),
        cold_start=flags["cold_start_latency"],
        attention=flags["attention"],
        batch_size=flags["batch_size"],
        iterations=flags["iterations"],
        repeat=flags["repeat"],
        cosine=flags["cosine"],
        profiler_level=flags["enable_profiler"],
        profile_folder=flags["prof_output_path"],
        tweak_files=flags["tweaks"],
    )


def _jobs(flags: dict[str, Any], settings: Settings) -> list[Job]:
    sources = [find_source(only) for only in dict.fromkeys(flags["only"] or BUILT_IN)]
    from_files = [source.name for source in sources if source.kind == "file"]
    if from_files and settings.batch_size:
        raise BadRequest(
            f"--batch-size {settings.batch_size} conflicts with {from_files[0]}, whose "
            "get_example_inputs() sets the batch. Change it there."
        )
    _check_backend(settings, may_be_users=bool(from_files or settings.tweak_files))

    choice, table_file = flags["npu_backend"], flags["npu_backend_config"]
    table = npu_backends.read_table(table_file or npu_backends.SHIPPED_TABLE)
    if settings.backend != "inductor":
        if choice != "default" or table_file or settings.mfusion:
            click.echo("--npu-backend and --mfusion act only with --backend inductor.", err=True)
    elif choice != "default" and settings.device == "cpu":
        raise BadRequest(f"--npu-backend {choice} cannot run on the CPU. Pass --devices npu.")
    if settings.simulated and settings.profiler_level is not None:
        click.echo("The simulator is profiled by torch: read the ops, not their times.", err=True)
    return [
        Job(source, settings, npu_backends.choose(choice, table, source.name, settings))
        for source in sources
    ]


def _check_backend(settings: Settings, may_be_users: bool) -> None:
    """A backend that a user's file registers is only known once a model's process has run it."""
    if settings.backend == "npu" and settings.device == "cpu":
        raise BadRequest("--backend npu is torchair, which needs --devices npu.")
    if may_be_users or settings.backend in ("inductor", "npu"):
        return
    if settings.backend not in torch.compiler.list_backends(exclude_tags=()):
        usual = sorted({"eager", "aot_eager", "npu", *torch.compiler.list_backends()})
        raise BadRequest(f"--backend {settings.backend} is unknown. Try {', '.join(usual)}.")
