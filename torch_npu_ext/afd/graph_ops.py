"""The private ops through which an attention worker gets into a graph.

Where Python runs the graph's ops, three of them simply call the worker, so that a compiled call
checks, waits and fails as an eager one does. GE runs no Python: on_device.py serves it.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_npu_ext.afd_runtime.npu.graph import emit_in_order
from torch_npu_ext.compat.functionalization import lower_as_itself
from torch_npu_ext.compat.torchair import ge, register_converter
from torch_npu_ext.ops.afd.effects import keep_in_order
from torch_npu_ext.ops.library import define

_PRIVATE = torch.library.Library("npu_ext_private", "FRAGMENT")
_numbers = itertools.count()
_workers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_pending: dict[int, Any] = {}


def handle_of(worker: Any) -> Tensor:
    """A tensor and not a number, so that a graph is not compiled again for each worker."""
    _workers[number := next(_numbers)] = worker
    return torch.tensor(number, device="cpu")


def _submit(worker: Tensor, x: Tensor, expert_ids: Tensor, weights: Tensor, layer: int) -> Tensor:
    pending = _workers[int(worker)].submit(x, expert_ids, weights, layer)
    _pending[number := next(_numbers)] = pending
    ticket = torch.tensor(number, device="cpu")
    # A ticket that nobody redeems, as after an exception, must not keep its batch for ever.
    weakref.finalize(ticket.untyped_storage(), _pending.pop, number, None)
    return ticket


def _result(ticket: Tensor, size: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if (number := int(ticket)) not in _pending:
        raise RuntimeError("AttentionWorker: this result went to a graph that then raised.")
    sums: Tensor = _pending[number].result()
    del _pending[number]  # The graph owns the sums now, and may overwrite them.
    return sums.contiguous()


def _in_parts(worker: Tensor, x: Tensor, expert_ids: Tensor, weights: Tensor, layer: int) -> Tensor:
    sums: Tensor = _workers[int(worker)]._in_parts(x, expert_ids, weights, layer)
    return sums.contiguous()


def _fake_submit(worker: Tensor, *batch: Any) -> Tensor:
    return torch.empty_like(worker)


def _fake_result(ticket: Tensor, size: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device)


def _refuse_result(*arguments: Any) -> NoReturn:
    raise NotImplementedError(
        "AttentionWorker: result() is in a GE graph, but its submit() was compiled by a backend "
        "that calls Python. Use one backend for both."
    )


def _write_flags(flags: Tensor, rows: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    flags.index_copy_(0, rows[:, 0], values)
    return mask.clone()


def _convert_write_flags(flags: Any, rows: Any, values: Any, mask: Any) -> Any:
    written = emit_in_order(ge().ScatterNdUpdate, flags, rows, values)
    return ge().Identity(mask, dependencies=[written])


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    op = define(schema, kernel, fake, tags=[torch.Tag.cudagraph_unsafe], library=_PRIVATE)
    keep_in_order(_PRIVATE, op)
    lower_as_itself(op)
    return op


submit = _define(
    "afd_submit(Tensor worker, Tensor x, Tensor expert_ids, Tensor weights, SymInt layer) "
    "-> Tensor",
    _submit,
    _fake_submit,
)
result = _define(
    "afd_result(Tensor ticket, SymInt[] size, ScalarType dtype, Device device) -> Tensor",
    _result,
    _fake_result,
)
in_parts = _define(
    "afd_in_parts(Tensor worker, Tensor x, Tensor expert_ids, Tensor weights, SymInt layer) "
    "-> Tensor",
    _in_parts,
    lambda worker, x, *others: x.new_empty(x.shape),
)
# A write that the schema showed would go to a copy, and overwrite the peers' flags at the end.
# It hands the mask on to the send, which therefore comes after it.
write_flags = _define(
    "afd_write_flags(Tensor flags, Tensor rows, Tensor values, Tensor mask) -> Tensor",
    _write_flags,
    lambda flags, rows, values, mask: torch.empty_like(mask),
)
register_converter(result, _refuse_result)
register_converter(write_flags, _convert_write_flags)
