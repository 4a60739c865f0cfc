"""Runs every check that this machine allows, and prints each row as soon as it is known."""

import textwrap
from collections import Counter
from collections.abc import Iterable

import click

from torch_npu_ext.check import assumptions, outcome, routes, serving, vendor_ops
from torch_npu_ext.check import device as npu
from torch_npu_ext.check.outcome import ERROR, MISMATCH, NOT_RUN, OK, Check, Outcome

_NAME_WIDTH = 64
_DETAIL_LINES = 12


def run_checks(can_build: bool) -> None:
    """Raises ClickException if any row fails."""
    no_compiler = None if can_build else "There is no working C++ compiler."
    statuses = _section("Routes on the CPU", routes.cpu_checks(no_compiler))
    statuses += _section("Serving on the CPU", serving.cpu_checks(no_compiler))
    if (absence := npu.why_absent()) is not None:
        verdict = (
            f"No NPU was checked: {absence}. To check the simulator, run: "
            "npu-ext sim -m torch_npu_ext doctor --check"
        )
    else:
        device = npu.device_name()
        statuses += _section(f"Assumptions about {device}", assumptions.checks())
        training_op = vendor_ops.attention_ops().forward.__name__
        click.echo(f"FA is {training_op}, and FIA is npu_fused_infer_attention_score.")
        statuses += _section(f"Routes on {device}", routes.npu_checks())
        statuses += _section(f"Serving on {device}", serving.npu_checks())
        statuses += _section(f"Known pitfalls of {device}", routes.pitfall_checks())
        verdict = (
            "The NPU was SIMULATED, so this confirms nothing about hardware."
            if npu.is_simulated()
            else f"The NPU was hardware: {npu.device_name()}."
        )
    failed = statuses[MISMATCH] + statuses[ERROR]
    click.echo("\nerror: the largest against float64, relative to the largest value.")
    click.echo(f"{statuses[OK]} ok, {failed} failed, {statuses[NOT_RUN]} not run. {verdict}")
    if failed:
        raise click.ClickException(
            f"{failed} of {statuses.total()} checks failed. Do not rely on a route that fails, or "
            "on `fused` if an assumption does: kernel_options={'route': 'portable'} avoids it."
        )


def _section(title: str, checks: Iterable[Check]) -> Counter[str]:
    click.echo(f"\n{title:<{_NAME_WIDTH + 2}} {'error':>6}  result")
    statuses: Counter[str] = Counter()
    for check in checks:
        if result := outcome.run(check):
            _print(result)
            statuses[result.status] += 1
    return statuses


def _print(result: Outcome) -> None:
    error = "-" if result.error is None else f"{result.error:.0e}"
    click.echo(f"  {result.name:<{_NAME_WIDTH}} {error:>6}  {result.status}")
    if result.detail:
        lines = result.detail.splitlines()[:_DETAIL_LINES]
        click.echo(textwrap.indent("\n".join(lines), " " * 6))
