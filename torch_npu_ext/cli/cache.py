"""npu-ext cache"""

import click

from torch_npu_ext.check.environment import cache_contents
from torch_npu_ext.jit import cache as kernels


@click.command()
@click.option("--clear", is_flag=True, help="Delete the kernels. Each is built again when needed.")
def cache(clear: bool) -> None:
    """Show the folder and the size of the kernel cache, or clear it."""
    folder = kernels.cache_folder()
    try:
        contents = cache_contents(folder)
        if clear:
            kernels.clear(folder)
    except OSError as error:
        action = "clear" if clear else "read"
        raise click.ClickException(f"Cannot {action} {folder}: {error.strerror}.") from None
    click.echo(f"Deleted {contents} from {folder}" if clear else f"{folder} holds {contents}")
