"""Puts the interpreter where torchair expects GE. Tracing, converters and passes stay its own."""

import re
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NoReturn

import wrapt
from torch import Tensor

from torch_npu_ext.sim import counting
from torch_npu_ext.sim.ge import dump
from torch_npu_ext.sim.ge.definitions import find_definition
from torch_npu_ext.sim.ge.graph import read_graph
from torch_npu_ext.sim.ge.program import Program

_Pairs = list[tuple[str, str]]
_STABLE_SORT = "3"  # topology_sorting_strategy="StableRDFS"


def install() -> None:
    """Takes effect when torchair is imported, which is slow and may never be needed."""
    wrapt.register_post_import_hook(_replace_engine, "torchair.core._backend")


def _replace_engine(backend: ModuleType) -> None:
    native = backend._torchair
    # The interpreter keeps no global state to set up or to tear down.
    native.InitializeGraphEngine = lambda options: None
    native.FinalizeGraphEngine = lambda: None
    native.check_cann_compat = _check_compatibility
    native.get_registered_ir_def = _describe_op
    backend.TorchNpuGraph.load = _load
    backend.TorchNpuGraph.compile = _compile
    backend.TorchNpuGraph.run = _run
    # It would work on the native graph, which is never loaded.
    backend.TorchNpuGraph.auto_tune = _refusal("Tuning a graph with AOE (aoe_config.aoe_mode)")


def _refusal(feature: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{feature} needs CANN, and is not simulated.")

    return refuse


def _load(self: Any, ge_graph: Any, options: dict[str, str] | None = None) -> None:
    self._loaded = read_graph(ge_graph)
    self._keeps_listing_order = (options or {}).get("ge.topoSortingMode") == _STABLE_SORT
    self._program = None


def _compile(self: Any) -> None:
    if not hasattr(self, "_loaded"):
        raise RuntimeError("A GE graph must be loaded before it is compiled.")
    if self._program is None:
        dump.offer(self._loaded)  # first, so that a graph that is refused can be read
        self._program = Program(self._loaded, self._keeps_listing_order)
        counting.count_graph_compiled()


def _run(
    self: Any,
    inputs: Sequence[Tensor],
    assigned_outputs: Sequence[Tensor | None] = (),
    stream: Any = None,  # all simulated streams are synchronous
) -> list[Tensor]:
    # After a failed compile, torchair's generated code goes straight to run on the next call.
    _compile(self)
    return self._program.run(inputs, assigned_outputs)


def _check_compatibility(op_type: str, inputs: Sequence[str], attributes: Sequence[str]) -> str:
    """Says which of these optional inputs and attributes the op lacks, or nothing."""
    definition = find_definition(op_type)
    if definition is None:
        return f"The simulator has no definition of the GE op {op_type}."
    unknown = [name for name in inputs if name not in definition.inputs]
    unknown += [name for name in attributes if name not in definition.attributes]
    return f"The definition of the GE op {op_type} lacks {', '.join(unknown)}." if unknown else ""


def _describe_op(op_type: str) -> tuple[str, _Pairs, _Pairs, _Pairs]:
    definition = find_definition(op_type)
    if definition is None:
        return "ERROR", [], [], []
    return (
        "SUCCESS",
        [(port.name, port.kind) for port in definition.inputs.values()],
        [(port.name, port.kind) for port in definition.outputs.values()],
        [(name, _value_tag(attribute.kind)) for name, attribute in definition.attributes.items()],
    )


def _value_tag(kind: str) -> str:
    """ListInt is VT_LIST_INT."""
    return "VT" + re.sub("(?=[A-Z])", "_", kind.replace("Type", "DataType")).upper()
