"""Writes GE graphs as text, one line for each node."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from torch_npu_ext.sim.ge.graph import Graph, Node, Value, describe

_INLINE_ELEMENTS = 16

# Not per thread: autograd compiles backward graphs on a thread of its own.
_destinations: dict[object, tuple[Path, list[Path]]] = {}


@contextlib.contextmanager
def dump_graphs(folder: str | os.PathLike[str]) -> Iterator[list[Path]]:
    """Writes each GE graph compiled inside the block to a new file in `folder`.

    Yields the list of the files written, which grows as graphs are compiled. torchair compiles a
    graph at its first run, so one that has run before is not written.
    """
    destination = Path(folder).absolute()
    destination.mkdir(parents=True, exist_ok=True)
    key = object()
    paths: list[Path] = []
    _destinations[key] = destination, paths
    try:
        yield paths
    finally:
        del _destinations[key]


def offer(graph: Graph) -> None:
    """Writes the graph for each open `dump_graphs` block."""
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", graph.name)[:64] or "graph"
    for folder, paths in list(_destinations.values()):
        for number in itertools.count(len(paths)):
            path = folder / f"{number:03}_{stem}.txt"
            with contextlib.suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
                file.write(render(graph))
                paths.append(path)
                break


def render(graph: Graph) -> str:
    lines = [f"graph {graph.name}", *(_render_node(graph, node) for node in graph.nodes.values())]
    return "\n".join(lines) + "\n"


def _render_node(graph: Graph, node: Node) -> str:
    inputs = [f"{name}={edge}" for name, edge in node.inputs if edge]
    attributes = [f"{name}={_render_value(value)}" for name, value in node.attributes.items()]
    line = f"{node.name} = {node.op_type}({', '.join(inputs)})"
    if attributes:
        line += f" {{{', '.join(attributes)}}}"
    if node.after:
        line += f" after {', '.join(node.after)}"
    if declared := graph.inputs.get(node.name):
        line += f" -> {declared} on {'host' if declared.on_host else 'device'}"
    if node is graph.sink:
        line += f" -> ({', '.join(map(str, graph.outputs))})"
    return line


def _render_value(value: Value) -> str:
    if value.kind != "Tensor":
        return repr(value.content)
    tensor = value.content
    elements = tensor.tolist() if tensor.numel() <= _INLINE_ELEMENTS else "..."
    return f"{describe(tensor.dtype, tensor.shape)} {elements}"
