"""torchair's converters, node builders and graph. Importing this module imports no torchair."""

import functools
import inspect
from collections.abc import Callable, Container
from typing import Any

import torch
import wrapt

_CONVERTERS = "torchair._ge_concrete_graph.fx2ge_converter"
_ATEN_CONVERTERS = "torchair._ge_concrete_graph.ge_converter.aten"
_COMPILER = "torchair.npu_fx_compiler"
_ACLGRAPH_COMPILER = "npugraph_ex.npu_fx_compiler"


def register_converter(op: Any, converter: Callable[..., Any]) -> None:
    """Gives torchair the op's GE converter, whether it is imported before us, later or never."""
    # sys.modules["torchair"] may be torch_npu's lazy stand-in, so its presence proves nothing.
    wrapt.register_post_import_hook(
        lambda module: module.register_fx_node_ge_converter(op)(converter), _CONVERTERS
    )


def back_up_converter(name: str, back_up: Callable[..., Any], overload: str = "default") -> None:
    """`back_up` gets the calls of this ATen op that torchair's own converter does not implement."""

    def wrap(_module: Any) -> None:
        op: Any = getattr(getattr(torch.ops.aten, name), overload)
        vendors = op._ge_converter

        def converter(*args: Any, **kwargs: Any) -> Any:
            try:
                return vendors(*args, **kwargs)
            except NotImplementedError:  # In the tested releases it does so for every call.
                return back_up(*args)

        converter.require_meta = vendors.require_meta  # type: ignore[attr-defined]
        op._ge_converter = converter

    wrapt.register_post_import_hook(wrap, f"{_ATEN_CONVERTERS}.{name}")


def batch_matmul_converter() -> None:
    """In torch_npu 2.10.0, torchair gives batches to GE's MatMul, which takes only matrices."""

    def wrap(module: Any) -> None:
        op: Any = torch.ops.aten.matmul.default
        if "BatchMatMul" in inspect.getsource(module):
            return
        vendors = op._ge_converter

        @functools.wraps(vendors)
        def converter(left: Any, right: Any, **kwargs: Any) -> Any:
            is_batch = max(left.rank, right.rank) > 2
            return ge().BatchMatMul(left, right) if is_batch else vendors(left, right, **kwargs)

        op._ge_converter = converter

    wrapt.register_post_import_hook(wrap, f"{_ATEN_CONVERTERS}.matmul")


def is_torchair_tracing() -> bool:
    return _is_called_from(_COMPILER)


def is_npugraph_ex_tracing() -> bool:
    return _is_called_from(_ACLGRAPH_COMPILER)


def _is_called_from(module: str) -> bool:
    """Nothing but the call stack says which backend asked for this trace."""
    frame = inspect.currentframe()
    # The module may also have been imported under its full name, inside torch_npu.
    while frame and not frame.f_globals.get("__name__", "").endswith(module):
        frame = frame.f_back
    return frame is not None


# Only a converter calls the functions below, so torchair is already loaded.


@functools.cache
def ge() -> Any:
    """The module with a function for each GE op, which adds a node to the graph being built."""
    from torchair._ge_concrete_graph import ge_apis

    return ge_apis


def ge_dtype(dtype: torch.dtype) -> int:
    from torchair.ge._ge_graph import torch_type_to_ge_type

    return int(torch_type_to_ge_type(dtype))


def _graph() -> Any:
    from torchair.ge._ge_graph import get_default_ge_graph

    return get_default_ge_graph()


def _control_edge(node: Any) -> Any:
    from torchair.ge._ge_graph import ControlTensor

    return ControlTensor(node)


def edge_from_latest(op_types: Container[str]) -> Any:
    """A control edge from the newest node of one of these types, or None if there is none."""
    nodes = (node for node in reversed(_graph().op) if node.type in op_types)
    return next(map(_control_edge, nodes), None)


def keep_latest_node() -> None:
    """GE drops a node that no output needs, unless it is on this list."""
    _graph().must_keep_ops.append(_control_edge(_graph().op[-1]))


def set_on_latest_node(attribute: str, value: int) -> None:
    _graph().op[-1].attr[attribute].i = value


def is_whole_input(mutated: Any) -> bool:
    """Whether an argument that an op mutates is no view. torchair later drops this copy of it."""
    return bool(mutated.node.type == "TensorMove")
