"""An Inductor backend that generates no kernel: each op on `npu` tensors calls its ATen kernel."""

import warnings
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor.codegen import common
from torch._inductor.codegen.common import get_scheduling_for_device, register_backend_for_device
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.scheduler import BaseScheduling, Scheduler
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from torch_npu_ext.compat.torch_import import TORCH
from torch_npu_ext.sim.inductor_flex import InlineDenseReference

# Inductor's lowerings of these only handle sizes and constants.
_LOWERED = ("aten::sym_", "aten::_assert_scalar", "aten::_local_scalar_dense")


def _touches_npu(node: torch.fx.Node) -> bool:
    values = tree_leaves([other.meta.get("val") for other in (node, *node.all_input_nodes)])
    return any(isinstance(value, torch.Tensor) and value.device.type == "npu" for value in values)


class _CopyScheduling(BaseScheduling):
    """Serves the only loops that are left: the copies by which Inductor changes a layout."""

    def can_fuse_vertical(self, node1: Any, node2: Any) -> bool:
        return False

    can_fuse_horizontal = can_fuse_vertical

    def group_fn(self, sizes: Sequence[Sequence[sympy.Expr]]) -> Any:
        return tuple(map(tuple, sizes))

    def codegen_node(self, node: Any) -> None:
        accesses = node.node.get_read_writes()
        operations = set(node._body.op_counts) - {"load", "store"}
        if operations or len(accesses.reads) != 1 or len(accesses.writes) != 1:
            raise NotImplementedError(
                "The simulated Ascend generates no Inductor kernel, but "
                f"{', '.join(sorted(map(str, node.node.origins)))} needs one."
            )
        node.mark_run()
        (source,), (target,) = accesses.reads, accesses.writes
        ranges = accesses.var_ranges
        V.graph.wrapper_code.writeline(f"{_view(target, ranges)}.copy_({_view(source, ranges)})")
        self.free_buffers_in_scheduler()

    def codegen_sync(self) -> None:
        """Each launch has already finished."""

    def flush(self) -> None:
        """No launch is held back."""


def _view(access: Any, ranges: dict[sympy.Symbol, sympy.Expr]) -> str:
    """Python code for the strided view that a loop reads or writes."""
    wrapper = V.graph.wrapper_code
    index = sympy.expand(access.index)
    strides = [index.coeff(variable) for variable in ranges]
    offset = index.subs(dict.fromkeys(ranges, 0))
    if sympy.expand(offset + sum(map(sympy.Mul, strides, ranges)) - index) != 0:
        raise NotImplementedError(f"The simulated Ascend cannot copy by the index {index}.")
    sizes = wrapper.codegen_python_shape_tuple(list(ranges.values()))
    steps = wrapper.codegen_python_shape_tuple(strides)
    name = V.graph.scheduler.mutation_real_name.get(access.name, access.name)
    return f"reinterpret_tensor({name}, {sizes}, {steps}, {wrapper.codegen_sizevar(offset)})"


class _DeviceLines(common.DeviceOpOverrides):
    """The lines about the device in Inductor's wrapper, where torch_npu's backend is not loaded."""

    def import_get_raw_stream_as(self, name: str) -> str:
        return f"from torch_npu._C import _npu_getCurrentRawStream as {name}"

    def set_device(self, device_idx: int) -> str:
        return f"torch.npu.set_device({device_idx})"

    def synchronize(self) -> str:
        return "torch.npu.synchronize()"

    def device_guard(self, device_idx: int) -> str:
        return f"torch.npu.device({device_idx})"


def _is_ours() -> bool:
    """torch_npu registers a backend of its own where it finds that backend's compiler."""
    return get_scheduling_for_device("npu") is _CopyScheduling


def register(graph_module: Any) -> None:
    register_backend_for_device(
        "npu", _CopyScheduling, PythonWrapperCodegen, device_custom_pass=InlineDenseReference()
    )
    if TORCH < (2, 13) and "npu" not in common.device_op_overrides_dict:
        common.get_device_op_overrides("cpu")  # torch fills this table only while it is empty.
        common.register_device_op_overrides("npu", _DeviceLines())
    warnings.filterwarnings("ignore", "triton-ascend is not installed", module="torch_npu")
    usual_choice, usual_backend = graph_module.should_fallback_by_default, Scheduler.create_backend

    def should_fall_back(node: torch.fx.Node) -> bool:
        if _is_ours() and isinstance(node.target, torch._ops.OpOverload) and _touches_npu(node):
            return not node.target.name().startswith(_LOWERED)
        return bool(usual_choice(node))

    def create_backend(scheduler: Scheduler, device: torch.device) -> BaseScheduling:
        """The usual one demands Triton for every accelerator."""
        if not (device.type == "npu" and _is_ours()):
            return usual_backend(scheduler, device)
        V.graph.add_device_info(device)
        return _CopyScheduling(scheduler)

    graph_module.should_fallback_by_default = should_fall_back
    Scheduler.create_backend = create_backend  # type: ignore[method-assign, assignment]
