"""npu-ext sim"""

import os
import sys

import click

from torch_npu_ext.sim import start


@click.command(
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
    no_args_is_help=True,
)
@click.argument("python_arguments", nargs=-1, required=True, type=click.UNPROCESSED)
def sim(python_arguments: tuple[str, ...]) -> None:
    """Run Python, and the Pythons that it starts, on the simulated Ascend.

    \b
    npu-ext sim train.py --steps 10
    npu-ext sim -m pytest tests
    """
    if not start.is_enabled():
        if (reason := start.obstacle()) is not None:
            raise click.ClickException(f"The simulated Ascend cannot start: {reason}")
        click.echo(start.NOTICE, err=True)
    # Replacing this process leaves signals and the exit status to the script.
    os.execve(sys.executable, [sys.executable, *python_arguments], start.command_environment())
