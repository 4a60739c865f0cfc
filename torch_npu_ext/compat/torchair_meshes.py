"""Lets torchair compile a function that takes or returns DTensors.

Newer releases of torch make each DTensor's mesh an input or an output of the graph, where torchair
expects only tensors and numbers. No op reads a mesh, so it can go around the graph.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
import wrapt

_COMPILER = "torchair.npu_fx_compiler"


def install_with_torchair() -> None:
    def wrap(module: Any) -> None:
        wrapt.wrap_function_wrapper(module._NpuFxCompiler, "__call__", _compile)

    wrapt.register_post_import_hook(wrap, _COMPILER)


def _is_mesh(value: Any) -> bool:
    return type(getattr(value, "real_obj", value)).__name__ == "DeviceMesh"


def _compile(compile_graph: Callable[..., Any], _compiler: Any, args: Any, kwargs: Any) -> Any:
    if kwargs or not any(map(_is_mesh, args[1])):
        return compile_graph(*args, **kwargs)
    module, examples = args
    graph, is_kept = copy.deepcopy(module.graph), [not _is_mesh(each) for each in examples]
    inputs = graph.find_nodes(op="placeholder")
    meshes = {node: place for place, node in enumerate(inputs) if not is_kept[place]}
    (output,) = graph.find_nodes(op="output")
    sources = [meshes.get(result) for result in output.args[0]]
    output.args = (tuple(result for result in output.args[0] if result not in meshes),)
    for node in meshes:
        graph.erase_node(node)
    kept_examples = list(itertools.compress(examples, is_kept))
    compiled = compile_graph(torch.fx.GraphModule(module, graph), kept_examples)

    def run(*values: Any) -> list[Any]:
        results = iter(compiled(*itertools.compress(values, is_kept)))
        return [next(results) if place is None else values[place] for place in sources]

    return run
