"""One node bound to its row, and held to its op's definition."""

import keyword
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.sim import counting
from torch_npu_ext.sim.ge.amendments import ADAPTING_SCALARS
from torch_npu_ext.sim.ge.definitions import Port, find_definition
from torch_npu_ext.sim.ge.graph import Edge, Node
from torch_npu_ext.sim.ge.table import ROWS


class Step:
    """Construction checks what the graph shows. Dtypes are checked as the values arrive."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.row = ROWS[node.op_type]
        self._label = f"GE op {node.op_type} (node {node.name})"
        definition = find_definition(node.op_type)
        if definition is None:
            raise RuntimeError(
                f"{self._label}: the installed torchair has no definition of it. Pass one to "
                "sim.register_op."
            )
        self._definition = definition
        self._inputs = self._bind_inputs()
        self._attributes = self._bind_attributes()
        self._outputs = self._match(node.outputs, definition.outputs, "output")
        # For each output, the input whose memory it shares, if any.
        self.aliases = [self._alias_of(port) for port in self._outputs]
        self.written = [] if self.row.reshapes else [edge for edge in self.aliases if edge]

    def run(self, values: Mapping[Edge, Tensor]) -> list[Tensor]:
        fed = {name: [values[edge] for edge in edges] for name, edges in self._inputs.items()}
        self._adapt_scalar(fed)
        arguments = dict(self._attributes)
        for name, tensors in fed.items():
            port = self._definition.inputs[name]
            for tensor in tensors:
                self._check_dtype("input", port, tensor)
            if _parameter(name) in self.row.parameters:
                single = tensors[0] if tensors else None
                arguments[_parameter(name)] = tensors if port.kind == "dynamic" else single
        self._check_same_dtype(fed)
        counting.note_operands(self.node.op_type, arguments.values())
        try:
            returned = self.row.compute(**arguments)
        except (RuntimeError, ValueError, IndexError) as error:
            raise type(error)(f"{self._label}: {error}") from error
        results = [] if returned is None else list(_flatten(returned))
        if len(results) != len(self._outputs):
            raise RuntimeError(
                f"{self._label} gives {len(results)} outputs, but has {len(self._outputs)}."
            )
        borrowed = {_memory(tensor) for tensors in fed.values() for tensor in tensors}
        for index, (port, result) in enumerate(zip(self._outputs, results, strict=True)):
            self._check_dtype("output", port, result)
            # GE has no strided views, and a later ref op must not reach an input through a result.
            if not self.aliases[index] and (
                not result.is_contiguous() or _memory(result) in borrowed
            ):
                results[index] = result.clone(memory_format=torch.contiguous_format)
        return results

    def _match(self, names: list[str], ports: dict[str, Port], role: str) -> list[Port]:
        """Finds each name's port. The members of a dynamic port x are named x0, x1 and so on."""
        matched = []
        for name in names:
            port = ports.get(name) or next(
                (
                    port
                    for port in ports.values()
                    if port.kind == "dynamic" and name.removeprefix(port.name).isdecimal()
                ),
                None,
            )
            if port is None:
                raise RuntimeError(
                    f"{self._label} has no {role} {name!r}. Its {role}s are {', '.join(ports)}."
                )
            matched.append(port)
        positions = [list(ports).index(port.name) for port in matched]
        if positions != sorted(positions):
            raise RuntimeError(
                f"{self._label} has the {role}s {', '.join(names)}, "
                f"but they must come in the order {', '.join(ports)}."
            )
        return matched

    def _bind_inputs(self) -> dict[str, list[Edge]]:
        ports = self._definition.inputs
        inputs: dict[str, list[Edge]] = {name: [] for name in ports}
        matched = self._match([name for name, _ in self.node.inputs], ports, "input")
        for port, (_, edge) in zip(matched, self.node.inputs, strict=True):
            if edge:
                inputs[port.name].append(edge)
        for name, edges in inputs.items():
            if not edges and ports[name].kind == "required":
                raise RuntimeError(f"{self._label} needs the input {name}.")
            if edges and _parameter(name) not in self.row.parameters:
                raise NotImplementedError(f"{self._label}: the input {name} is not simulated.")
        return inputs

    def _bind_attributes(self) -> dict[str, Any]:
        defined = self._definition.attributes
        for name, given in self.node.attributes.items():
            if name not in defined:
                raise RuntimeError(
                    f"{self._label} has no attribute {name!r}. It has {list(defined)}."
                )
            kind = defined[name].kind
            if given.kind != kind and not (given.kind == "List" and kind.startswith("List")):
                raise RuntimeError(
                    f"{self._label}: the attribute {name} must be {kind}, but is {given.kind}."
                )
        arguments = {}
        for name, (_, default) in defined.items():
            value = self.node.attributes[name].content if name in self.node.attributes else default
            if value is None:
                raise RuntimeError(f"{self._label} needs the attribute {name}.")
            if _parameter(name) in self.row.parameters:
                arguments[_parameter(name)] = value
            elif value != default:
                raise NotImplementedError(f"{self._label}: {name}={value!r} is not simulated.")
        return arguments

    def _alias_of(self, output: Port) -> Edge | None:
        if self.row.reshapes:
            return self.node.inputs[0][1]
        edges = self._inputs.get(output.name)
        return edges[0] if edges else None

    def _adapt_scalar(self, fed: dict[str, list[Tensor]]) -> None:
        if names := ADAPTING_SCALARS.get(self.node.op_type):
            (scalar,), (other,) = fed[names[0]], fed[names[1]]
            if scalar.dim() == 0 and other.is_floating_point():
                fed[names[0]] = [scalar.to(other.dtype)]

    def _check_dtype(self, role: str, port: Port, tensor: Tensor) -> None:
        if tensor.dtype not in port.dtypes:
            raise RuntimeError(
                f"{self._label}: the {role} {port.name} is {_names([tensor.dtype])}, "
                f"but GE's definition allows {_names(port.dtypes)}."
            )

    def _check_same_dtype(self, fed: dict[str, list[Tensor]]) -> None:
        dtypes = {tensor.dtype for name in self.row.same_dtype for tensor in fed[name]}
        if len(dtypes) > 1:
            raise RuntimeError(
                f"{self._label}: {', '.join(self.row.same_dtype)} must have one dtype, "
                f"but have {_names(dtypes)}. GE does not promote them: add a Cast."
            )


def _parameter(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def _flatten(returned: Any) -> Iterable[Tensor]:
    if isinstance(returned, Tensor):
        yield returned
    else:
        for member in returned:
            yield from _flatten(member)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _names(dtypes: Iterable[torch.dtype]) -> str:
    return ", ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
