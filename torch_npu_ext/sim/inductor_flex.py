"""Turns torch's two flex_attention ops into ATen ops, where Inductor would use Triton templates."""

from typing import Any, cast

import torch
from torch import Tensor, fx
from torch._higher_order_ops.flex_attention import sdpa_dense, sdpa_dense_backward
from torch._inductor.custom_graph_pass import CustomGraphModulePass, get_hash_for_files
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx

_JOINT_GRAPH, _SCORE_CAPTURES = 8, 12  # their places among the arguments of the backward op


class _Mod(fx.Interpreter):
    """Runs the graph of a mod under vmap, which would cast with `prims` one score at a time."""

    def __call__(self, *inputs: Any) -> Any:
        result = self.run(*inputs)
        return list(result) if isinstance(result, list) else result  # vmap refuses fx's own list

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.prims.convert_element_type.default:
            return args[0].to(args[1])
        return super().call_function(target, args, kwargs)


def _dense_backward(*args: Any) -> Any:
    """The reference gives a gradient only to captures that require one, which here none does."""
    captures = args[_SCORE_CAPTURES]
    # The joint graph returns the gradients of the score and of four indices, then of the captures.
    gradients = args[_JOINT_GRAPH].graph.output_node().args[0][5:]
    learned = tuple(
        capture if gradient is None else capture.detach().requires_grad_()
        for capture, gradient in zip(captures, gradients, strict=True)
    )
    args = (*args[:_SCORE_CAPTURES], learned, *args[_SCORE_CAPTURES + 1 :])
    return sdpa_dense_backward(*args)


_REFERENCES = {
    torch.ops.higher_order.flex_attention: sdpa_dense,
    torch.ops.higher_order.flex_attention_backward: _dense_backward,
}


class InlineDenseReference(CustomGraphModulePass):
    def __call__(self, module: fx.GraphModule) -> None:
        for op in _REFERENCES:
            for node in module.graph.find_nodes(op="call_function", target=op):
                query = node.all_input_nodes[0].meta["val"]
                if isinstance(query, Tensor) and query.device.type == "npu":
                    _inline(module, node)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _inline(module: fx.GraphModule, node: fx.Node) -> None:
    mods = {
        source: _Mod(getattr(module, str(source.target)))
        for source in node.all_input_nodes
        if _is_mod(module, source)
    }
    inputs = [source for source in node.all_input_nodes if source not in mods]

    def reference(*values: Any) -> Any:
        known = {**mods, **dict(zip(inputs, values, strict=True))}
        return _REFERENCES[node.target](*fx.map_arg(node.args, known.__getitem__))

    with V.fake_mode, torch.no_grad():
        traced = make_fx(reference)(*[source.meta["val"] for source in inputs])
    for copy in traced.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        # Inductor expects no mutation here. Each of these fills a new tensor.
        copy.target = torch.ops.aten.copy.default
    traced.graph.eliminate_dead_code()
    for constant in traced.graph.find_nodes(op="get_attr"):
        name = f"{node.name}{constant.target}"
        module.register_buffer(name, getattr(traced, str(constant.target)))
        constant.target = name

    arguments = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    with module.graph.inserting_before(node):
        results = module.graph.graph_copy(traced.graph, arguments)
    _replace(node, results)
    for mod in mods:
        if not mod.users:
            module.graph.erase_node(mod)


def _is_mod(module: fx.GraphModule, node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(getattr(module, str(node.target)), fx.GraphModule)


def _replace(node: fx.Node, result: Any) -> None:
    """`result` is a node, or nested tuples of nodes that the users of `node` take apart."""
    if isinstance(result, (tuple, list)):
        for user in list(node.users):
            _replace(user, result[cast(int, user.args[1])])
    else:
        node.replace_all_uses_with(result)
    node.graph.erase_node(node)
