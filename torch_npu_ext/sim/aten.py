"""ATen ops on the simulated device: torch's CPU kernels, over the device's memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.sim import aclgraph, counting, randomness
from torch_npu_ext.sim.casts import check_cast
from torch_npu_ext.sim.memory import is_device_memory

# Arguments that the device also takes from the CPU, beyond the 0-dim tensors that any op takes.
HOST_ARGUMENTS = {
    "aten::copy_": {"self", "src"},
    "aten::_foreach_copy_": {"self", "src"},
    "aten::_ctc_loss": {"input_lengths", "target_lengths"},
    "aten::_pack_padded_sequence": {"lengths"},
    **{f"aten::index{kind}": {"indices"} for kind in ("", "_put", "_put_")},
    "aten::_index_put_impl_": {"indices"},
    **{f"aten::_foreach_addc{kind}": {"scalars"} for kind in ("div", "div_", "mul", "mul_")},
}
HOST_RESULTS = {"aten::_pack_padded_sequence": {1}, "aten::_pad_packed_sequence": {1}}
_CPU_KEYS = (
    torch._C.DispatchKey.CPU,
    torch._C.DispatchKey.CompositeImplicitAutograd,
    torch._C.DispatchKey.CompositeExplicitAutograd,
    torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional,
)


def has_cpu_kernel(op: Any) -> bool:
    is_dense = op.namespace == "aten" and "_to_sparse" not in op.name()
    return is_dense and any(map(op.has_kernel_for_dispatch_key, _CPU_KEYS))


def run_cpu_kernel(op: Any, /, **arguments: Any) -> Any:
    if _waits_for_values(op, arguments):
        if aclgraph.recording():
            aclgraph.refuse(f"{op.name()}, which waits for the device's values")
        counting.count_host_read()
    counting.note_operands(op._opname, arguments.values())
    if op._opname == "copy_" and isinstance(arguments["src"], Tensor):
        _check_copy(arguments["self"], arguments["src"])
    _wrap_numbers(op, arguments)
    draws = torch.Tag.nondeterministic_seeded in op.tags
    with _device_randomness(arguments) if draws else contextlib.nullcontext():
        return op(**arguments)


def _check_copy(target: Tensor, source: Tensor) -> None:
    if source.dtype != target.dtype and is_device_memory(source) and is_device_memory(target):
        check_cast(source.dtype, target.dtype)


def _waits_for_values(op: Any, arguments: dict[str, Any]) -> bool:
    """Whether the host must see device values, to return them or to size the result."""
    if "indices" in arguments and "index" in op.name():
        masks = (torch.bool, torch.uint8)
        return any(index is not None and index.dtype in masks for index in arguments["indices"])
    if isinstance(arguments.get("repeats"), Tensor):
        return arguments["output_size"] is None
    if "num_classes" in arguments:
        return bool(arguments["num_classes"] == -1)
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _wrap_numbers(op: Any, arguments: dict[str, Any]) -> None:
    """The 2 of `x % 2` reaches a Python kernel as a number, which only some ops take back."""
    if torch._C._should_allow_numbers_as_tensors(op._opname):
        return
    for parameter in op._schema.arguments:
        number = arguments[parameter.name]
        if isinstance(number, (int, float, complex)) and str(parameter.type) == "Tensor":
            partner = next(value for value in arguments.values() if isinstance(value, Tensor))
            dtype = torch.result_type(partner, number)
            if partner.dim() and dtype == partner.dtype != torch.bool:
                # It promotes nothing, so it can keep its precision, as the number would.
                wide = torch.promote_types(dtype, torch.float64)
                dtype = wide if dtype.is_floating_point or dtype.is_complex else torch.int64
            arguments[parameter.name] = torch.scalar_tensor(number, dtype=dtype)


@contextlib.contextmanager
def _device_randomness(arguments: dict[str, Any]) -> Iterator[None]:
    """Draws from the device's seed and offset, and leaves the CPU's generator as it was."""
    state = randomness.take_state(4, arguments.get("generator"))  # It must stay a multiple of 4.
    generator = torch.Generator().manual_seed(hash(state))
    if "generator" in arguments:
        arguments["generator"] = generator
        yield
        return
    before = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        torch.set_rng_state(before)
