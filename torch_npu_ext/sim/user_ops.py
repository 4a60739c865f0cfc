"""Lets a user simulate an op that the simulator lacks."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torch_npu_ext.sim import state

Function = TypeVar("Function", bound=Callable[..., Any])


def register_op(name: str, *, definition: str | None = None) -> Callable[[Function], Function]:
    """A decorator that makes a function of CPU tensors the simulation of an op, from now on.

    `name` is a torch op, as in "npu::npu_gelu" or "aten::add.Tensor", or a GE op, as in "ge::Gelu".
    A torch op's function gets the arguments of its schema, with the defaults filled in. A GE op's
    function gets the inputs and attributes that it names. `definition` is the REG_OP text of a GE
    op that torchair does not know.
    """
    if not state.is_enabled:
        raise RuntimeError(
            "sim.register_op() only works on the simulator. Call sim.enable() first."
        )
    parts = re.fullmatch(r"(\w+)::(\w+)(?:\.(\w+))?", name) if isinstance(name, str) else None
    if parts is None or (parts[1] == "ge" and parts[3]):
        raise ValueError(
            f"sim.register_op: name is {name!r}, but it must be like 'npu::npu_gelu' or 'ge::Gelu'."
        )
    namespace, op_name, overload = parts.groups("default")
    if namespace == "ge":
        return lambda function: _register_row(op_name, function, definition)
    if definition is not None:
        raise ValueError(f"sim.register_op: only a GE op takes a definition, and {name} is none.")
    packet = getattr(getattr(torch.ops, namespace), op_name, None)
    if not torch._C._dispatch_has_kernel(name.removesuffix(".default")):
        known = (
            f"Its overloads are {', '.join(packet.overloads())}" if packet else "Define it first"
        )
        raise ValueError(f"sim.register_op: torch has no op {name}. {known}.")
    return lambda function: _register_kernel(getattr(packet, overload), function)


def _register_row(op_type: str, function: Function, definition: str | None) -> Function:
    from torch_npu_ext.sim.ge import definitions, rows, table  # noqa: F401 (rows fills the table)

    if definition is not None:
        definitions.add_definition(op_type, definition)
    table.ROWS.pop(op_type, None)
    return table.row(op_type)(function)


def _register_kernel(op: Any, function: Function) -> Function:
    from torch_npu_ext.sim import dispatch

    dispatch.simulate_with(op, function)
    return function
