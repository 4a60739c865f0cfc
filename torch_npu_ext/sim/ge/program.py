"""Compiles a GE graph to a list of steps, and runs them on the host."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_npu_ext.sim import counting, devices, memory, missing
from torch_npu_ext.sim.ge import rows  # noqa: F401 (fills the table)
from torch_npu_ext.sim.ge.dtypes import torch_dtype
from torch_npu_ext.sim.ge.graph import Declared, Edge, Graph, Node, describe
from torch_npu_ext.sim.ge.step import Step
from torch_npu_ext.sim.ge.table import ROWS

# Nodes that compute nothing.
_STRUCTURE = frozenset({"Data", "RefData", "Const", "ConstPlaceHolder", "NoOp", "NetOutput"})


class Program:
    def __init__(self, graph: Graph, keeps_listing_order: bool = False) -> None:
        self._graph = graph
        self._label = f"GE graph {graph.name}"
        nodes = self._schedule([node for node in graph.nodes.values() if node.is_kept])
        if keeps_listing_order:
            needed = {node.name for node in nodes} - {graph.sink.name}
            nodes = self._schedule([node for node in graph.nodes.values() if node.name in needed])
        if absent := sorted({node.op_type for node in nodes} - _STRUCTURE - ROWS.keys()):
            raise NotImplementedError(
                f"{self._label} uses ops that the simulator does not have: {', '.join(absent)}. "
                f"{missing.ADD_IT}"
            )
        self._steps = [Step(node) for node in nodes if node.op_type not in _STRUCTURE]
        self._constants = {
            Edge(node.name, 0): node.attributes["value"].content
            for node in nodes
            if node.op_type == "Const"
        }
        self._frozen = [node for node in nodes if node.op_type == "ConstPlaceHolder"]
        self._results = [edge for _, edge in graph.sink.inputs if edge]
        self._plan_memory()

    def run(self, inputs: Sequence[Tensor], assigned: Sequence[Tensor | None]) -> list[Tensor]:
        """An output that has a tensor in `assigned` is written to it; the others are new."""
        if assigned and len(assigned) != len(self._results):
            raise RuntimeError(
                f"{self._label} has {len(self._results)} outputs, but {len(assigned)} are assigned."
            )
        with memory.host_arithmetic():
            devices.require_current(self._label, inputs)
            devices.catch_up()
            values = self._bind_sources(inputs)
            counting.count_graph_run()
            self._execute(values)
            return self._deliver(values, assigned or [None] * len(self._results))

    def _schedule(self, roots: list[Node]) -> list[Node]:
        """Orders the nodes that the roots and outputs reach, depth first. GE prunes the others.

        Only edges decide the order, so a graph that counts on its listing order shows it here.
        """
        order: list[Node] = []
        finished: dict[str, bool] = {self._graph.sink.name: False}
        path: list[tuple[Node, Iterator[Node]]]
        path = [(self._graph.sink, itertools.chain(roots, self._predecessors(self._graph.sink)))]
        while path:
            node, remaining = path[-1]
            earlier = next(remaining, None)
            if earlier is None:
                path.pop()
                finished[node.name] = True
                order.append(node)
            elif earlier.name not in finished:
                finished[earlier.name] = False
                path.append((earlier, self._predecessors(earlier)))
            elif not finished[earlier.name]:
                raise RuntimeError(f"{self._label} has a cycle through the node {earlier.name}.")
        return order

    def _predecessors(self, node: Node) -> Iterator[Node]:
        edges = [edge for _, edge in node.inputs if edge] + [Edge(name, -1) for name in node.after]
        for edge in edges:
            source = self._graph.nodes.get(edge.node)
            if source is None or edge.output >= len(source.outputs):
                raise RuntimeError(
                    f"{self._label}: {node.name} reads {edge}, which does not exist."
                )
            yield source

    def _plan_memory(self) -> None:
        """Finds whose memory each value lives in, and the step after which that memory is free."""
        self._owners: dict[Edge, Edge] = {}
        self._allocated: set[Edge] = set()
        last_use: dict[Edge, int] = {}
        for position, step in enumerate(self._steps):
            for _, edge in step.node.inputs:
                if edge:
                    last_use[self._owner(edge)] = position
            for index, alias in enumerate(step.aliases):
                edge = Edge(step.node.name, index)
                self._owners[edge] = self._owner(alias) if alias else edge
                last_use[self._owners[edge]] = position
                if not alias:
                    self._allocated.add(edge)
        last_use.update((self._owner(edge), len(self._steps)) for edge in self._results)
        self._dead_after: dict[int, list[Edge]] = defaultdict(list)
        for edge, owner in self._owners.items():
            self._dead_after[last_use[owner]].append(edge)
        written = {self._owner(edge) for step in self._steps for edge in step.written}
        self._written_constants = written & self._constants.keys()

    def _owner(self, edge: Edge) -> Edge:
        return self._owners.get(edge, edge)

    def _bind_sources(self, inputs: Sequence[Tensor]) -> dict[Edge, Tensor]:
        declared = self._graph.inputs
        if len(inputs) != len(declared):
            raise RuntimeError(f"{self._label} takes {len(declared)} inputs, not {len(inputs)}.")
        values = dict(self._constants)
        values.update((edge, values[edge].clone()) for edge in self._written_constants)
        values.update((Edge(node.name, 0), _frozen_tensor(node)) for node in self._frozen)
        for (name, wanted), tensor in zip(declared.items(), inputs, strict=True):
            if wanted.on_host and wanted.shape == () and tensor.shape == (1,):
                tensor = tensor.reshape(())  # how torchair passes a symbolic size
            values[Edge(name, 0)] = self._view(f"input {name}", wanted, tensor)
        return values

    def _view(self, what: str, wanted: Declared, tensor: Tensor) -> Tensor:
        """Checks a tensor of the caller's, and gives its bytes as a CPU tensor."""
        device = "cpu" if wanted.on_host else "npu"
        if tensor.device.type != device:
            raise RuntimeError(f"{self._label}: {what} must be on {device}, not {tensor.device}.")
        self._check(what, wanted, tensor)
        if not tensor.is_contiguous():
            raise RuntimeError(f"{self._label}: {what} is not contiguous, and GE ignores strides.")
        return tensor.detach() if wanted.on_host else memory.on_host(tensor)

    def _check(self, what: str, wanted: Declared, tensor: Tensor) -> None:
        if tensor.dtype != wanted.dtype or not wanted.fits(tensor.shape):
            raise RuntimeError(
                f"{self._label}: {what} is declared as {wanted}, "
                f"but is {describe(tensor.dtype, tensor.shape)}."
            )

    def _execute(self, values: dict[Edge, Tensor]) -> None:
        live_bytes = peak_bytes = 0
        for position, step in enumerate(self._steps):
            counting.count_launch(f"ge::{step.node.op_type}")
            edges = [Edge(step.node.name, index) for index in range(len(step.aliases))]
            values.update(zip(edges, step.run(values), strict=True))
            live_bytes += sum(values[edge].nbytes for edge in edges if edge in self._allocated)
            peak_bytes = max(peak_bytes, live_bytes)
            for edge in self._dead_after.get(position, ()):
                size = values.pop(edge).nbytes
                live_bytes -= size if edge in self._allocated else 0
        counting.note_memory(peak_bytes)

    def _deliver(
        self, values: dict[Edge, Tensor], assigned: Sequence[Tensor | None]
    ) -> list[Tensor]:
        outputs = []
        writes = []
        for index, (edge, target) in enumerate(zip(self._results, assigned, strict=True)):
            value, wanted = values[edge], self._graph.outputs[index]
            self._check(f"output {index} ({edge})", wanted, value)
            outputs.append(memory.to_device(value) if target is None else target)
            if target is None:
                continue
            exactly = Declared(value.dtype, tuple(value.shape))
            destination = self._view(f"the tensor assigned to output {index}", exactly, target)
            # A ref op has written in place. Copying again could undo another thread's write.
            if destination.data_ptr() != value.data_ptr():
                is_own = self._owner(edge) in self._allocated
                writes.append((destination, value if is_own else value.clone()))
        # Only now, since any output may be a view of an input that is about to change.
        for destination, value in writes:
            destination.copy_(value)
        return outputs


def _frozen_tensor(node: Node) -> Tensor:
    """A frozen parameter is not passed to the graph, which holds its address instead."""
    dtype = torch_dtype(node.attributes["dtype"].content)
    shape = node.attributes["origin_shape"].content
    if math.prod(shape) == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    size = math.prod(shape) * dtype.itemsize
    return memory.device_bytes(node.attributes["addr"].content, size).view(dtype).view(shape)
