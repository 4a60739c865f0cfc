"""The root of the command tree."""

import click

from torch_npu_ext.cli.bench import bench
from torch_npu_ext.cli.cache import cache
from torch_npu_ext.cli.demo import demo
from torch_npu_ext.cli.doctor import doctor
from torch_npu_ext.cli.sim import sim


@click.group(
    commands=[bench, cache, demo, doctor, sim],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="torch-npu-ext")
def main() -> None:
    """flex_attention and the AFD schedulers, for Ascend NPUs and the CPU."""
