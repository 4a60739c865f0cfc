"""npu-ext doctor"""

import click

from torch_npu_ext.check.environment import print_environment
from torch_npu_ext.check.report import run_checks


@click.command()
@click.option(
    "--check",
    is_flag=True,
    help="Also compare each route and mode with float64, test what they assume of the vendor's "
    "ops, and fail on a mismatch. It does not start the simulator.",
)
def doctor(check: bool) -> None:
    """Show versions, the compiler, the kernel cache, the NPU, the patches and the routes."""
    can_build = print_environment()
    if check:
        run_checks(can_build)
