"""Runs a function of CPU tensors as a kernel of the simulated device."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.compat.dispatcher import tree_flatten
from torch_npu_ext.compat.tracing import never_compiled
from torch_npu_ext.sim import aclgraph, counting, devices
from torch_npu_ext.sim.aclgraph import Recording, Task
from torch_npu_ext.sim.memory import host_arithmetic, host_storage, on_host, to_device

_ACROSS_DEVICES = frozenset({"aten::copy_", "aten::_foreach_copy_"})


class Kernel:
    """Calls `function` with every argument of the op's schema, by keyword.

    `host_arguments` may be CPU tensors, and the results at `host_results` stay on the CPU.
    In a capture a vendor op leaves them on the device, where a replay can renew them.
    """

    def __init__(
        self,
        op: Any,
        function: Callable[..., Any],
        host_arguments: Collection[str] = (),
        host_results: Collection[int] = (),
        is_launch: bool = True,
    ) -> None:
        self.op, self.function, self.is_launch = op, function, is_launch
        self.host_arguments, self.host_results = host_arguments, host_results

    @never_compiled  # Dynamo watches every Python frame that runs after a graph break
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with devices.chosen(self._device_of([*args, *kwargs.values()])):
            devices.catch_up()
            return self._launch(args, kwargs)

    def _device_of(self, values: list[Any]) -> int | None:
        """The index of the device that runs the op. None stands for the current one."""
        with torch._C.DisableTorchFunction():
            found = list(dict.fromkeys(_npu_indices(values)))
        if len(found) > 1 and self.op._schema.name not in _ACROSS_DEVICES:
            raise _on_two_devices(f"npu:{found[0]}", f"npu:{found[1]}", self.op.name())
        for source in found[1:]:
            devices.catch_up(source)
        asked = (value.index for value in values if isinstance(value, torch.device))
        return next(asked, found[0] if found else None)

    def _launch(self, args: Any, kwargs: Any) -> Any:
        schema, recording = self.op._schema, aclgraph.recording() if self.is_launch else None
        with host_arithmetic(), counting.paused() if recording else contextlib.nullcontext():
            call = _Call(self.op.name(), recording)
            arguments = {}
            for position, parameter in enumerate(schema.arguments):
                name = parameter.name
                # The dispatcher leaves out the arguments that equal their defaults.
                by_keyword = kwargs.get(name, parameter.default_value)
                value = args[position] if position < len(args) else by_keyword
                arguments[name] = call.lower(parameter, value, name in self.host_arguments)
            if recording:
                call.check_host_operands(arguments)
            elif self.is_launch:  # First, so that a call which the op refuses shows too.
                counting.count_launch(schema.name)
            results = self.function(**arguments)
            call.write_outputs()
            if len(schema.returns) == 1:
                results = call.lift(results)
            elif schema.returns:
                on_cpu = () if recording and self.op.namespace == "npu" else self.host_results
                results = tuple(
                    result if position in on_cpu else call.lift(result)
                    for position, result in enumerate(results)
                )
            else:
                results = None
            if recording:
                recording.add(self._task(call, arguments, results))
        counting.note_memory()
        return results

    def _task(self, call: "_Call", arguments: dict[str, Any], results: Any) -> Task:
        """Like the device, it knows only addresses, and keeps no memory alive."""
        made = set(map(id, call.made))
        places = [on_host(leaf) if id(leaf) in made else None for leaf in tree_flatten(results)[0]]
        outputs = [(result, on_host(output)) for result, output in call.outputs]

        def run() -> None:
            again = tree_flatten(self.function(**arguments))[0]
            for result, place in (*zip(again, places, strict=False), *outputs):
                if place is not None:
                    place.copy_(result)
            counting.count_launch(self.op._schema.name)

        return Task(call.name, run)


def _npu_indices(values: Any) -> Iterator[int]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _npu_indices(value)
        elif isinstance(value, Tensor) and value.device.type == "npu":
            yield value.device.index


def _on_two_devices(first: str, second: object, where: str) -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first} and {second}! ({where})"
    )


class _Call:
    """The tensors of one launch, on both sides."""

    def __init__(self, name: str, recording: Recording | None) -> None:
        self.name, self.recording = name, recording
        self.made: list[Tensor] = []
        self.from_host: list[Tensor] = []
        self.storages: dict[int, torch.UntypedStorage] = {}
        self.originals: list[tuple[Tensor, Tensor]] = []
        self.outputs: list[tuple[Tensor, Tensor]] = []

    def lower(self, parameter: Any, value: Any, may_be_on_host: bool) -> Any:
        if isinstance(value, (list, tuple)):
            return [self.lower(parameter, entry, may_be_on_host) for entry in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            return value
        if value.device.type != "npu":
            is_scalar = value.dim() == 0 and not parameter.is_write
            if value.device.type == "cpu" and (may_be_on_host or is_scalar):
                if self.recording:
                    return self._in_capture(parameter, value)
                self.originals.append((value, value))
                if parameter.is_write:
                    counting.count_host_read()
                return value
            where = f"`{parameter.name}` of {self.name}"
            raise _on_two_devices(f"npu:{devices.current()}", value.device, where)
        if may_be_on_host and parameter.name.startswith("actual_seq_"):
            raise RuntimeError(
                f"{self.name}: {parameter.name} is on the device. Pass a CPU tensor."
            )
        storage = value.untyped_storage()
        address = storage.data_ptr()
        if address not in self.storages:
            self.storages[address] = host_storage(address, storage.nbytes())
        alias = on_host(value, self.storages[address])
        if self.recording and parameter.is_write:
            self.recording.will_write(alias)
        if parameter.is_out:
            # The kernel may resize it, which it cannot do to memory that it does not own.
            alias = alias.clone()
            self.outputs.append((alias, value))
        self.originals.append((alias, value))
        return alias

    def _in_capture(self, parameter: Any, on_cpu: Tensor) -> Tensor:
        if parameter.is_write:
            aclgraph.refuse(f"a copy to the host ({self.name})")
        is_copied = "copy" in self.name or (parameter.name == "indices" and on_cpu.dim() > 0)
        if not is_copied:
            return on_cpu.clone()  # The host reads it now, so its value is frozen.
        self.from_host.append(on_cpu)
        return on_cpu

    def check_host_operands(self, arguments: dict[str, Any]) -> None:
        for tensor in self.from_host:
            if not (arguments.get("non_blocking") and tensor.is_pinned()):
                aclgraph.refuse(f"a copy from the host ({self.name}) unless it is pinned and async")

    def write_outputs(self) -> None:
        for result, output in self.outputs:
            if output.shape != result.shape:
                output.resize_(result.shape)
            on_host(output).copy_(result)

    def lift(self, result: Any) -> Any:
        if isinstance(result, (list, tuple)):
            return [self.lift(entry) for entry in result]
        if not isinstance(result, Tensor):
            return result
        original = next((value for alias, value in self.originals if alias is result), None)
        if original is not None:
            return original
        self.made.append(made := to_device(result))
        if self.recording:
            self.recording.has_made(on_host(made))
        return made
