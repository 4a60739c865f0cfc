"""Pieces of a C++ source: the package's headers, and checks of the structs that Python mirrors."""

import ctypes
import functools
from importlib import resources

SHARED_HEADERS = "torch_npu_ext.jit"


@functools.cache
def header(package: str, name: str) -> str:
    """The text of `csrc/<name>.h` in that package."""
    return (resources.files(package) / "csrc" / f"{name}.h").read_text("utf-8")


def assert_size(struct: str, size: int) -> str:
    return f'static_assert(sizeof({struct}) == {size}, "Python has another size for {struct}");'


def assert_member(struct: str, member: str, offset: int, size: int) -> str:
    return (
        f"static_assert(__builtin_offsetof({struct}, {member}) == {offset} && "
        f"sizeof((({struct}*)0)->{member}) == {size}, "
        f'"Python has another place for {member} in {struct}");'
    )


def assert_mirrored(mirror: type[ctypes.Structure]) -> list[str]:
    """Lines that compile only if the C++ struct of the same name has this layout."""
    struct = mirror.__name__
    fields = {name: getattr(mirror, name) for name, *_ in mirror._fields_}
    members = [assert_member(struct, name, f.offset, f.size) for name, f in fields.items()]
    return [*members, assert_size(struct, ctypes.sizeof(mirror))]
