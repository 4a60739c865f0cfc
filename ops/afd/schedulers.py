"""The ops that wait until a micro-batch has arrived, each in a functional and an in-place form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.afd_runtime.cpu import schedulers as cpu
from torch_npu_ext.afd_runtime.npu import graph as afd_graph
from torch_npu_ext.afd_runtime.npu import schedulers as npu
from torch_npu_ext.compat.dispatcher import IN_PLACE_TAGS
from torch_npu_ext.compat.functionalization import lower_as_itself
from torch_npu_ext.compat.shortcuts import give_shortcut
from torch_npu_ext.compat.torchair import register_converter
from torch_npu_ext.meta.afd.schedule_context import ATTENTION, FFN, Side
from torch_npu_ext.meta.afd.schedulers import check_arguments
from torch_npu_ext.ops.afd.effects import keep_in_order
from torch_npu_ext.ops.afd.in_place import keep_in_place
from torch_npu_ext.ops.library import LIBRARY, define


def _define(name: str, keywords: str, side: Side, in_place: bool) -> Any:
    def kernel(context: Tensor, **options: Any) -> Tensor:
        if context.is_cpu:
            return cpu.schedule(name, side, in_place, context, **options)
        check_arguments(name, context, **options)
        return npu.schedule(name, context, **options)

    def fake(context: Tensor, **options: Any) -> Tensor:
        check_arguments(name, context, **options)
        return context if in_place else torch.empty_like(context)

    kind, tags = ("Tensor(a!)", IN_PLACE_TAGS) if in_place else ("Tensor", [])
    schema = f"{name}({kind} input, *, {keywords}) -> {kind}"
    return define(schema, kernel, fake, tags=tags)


def _shortcut(name: str, side: Side, in_place: bool) -> Callable[..., Tensor]:
    return lambda args, options, form: cpu.schedule(name, side, in_place, *args, **options)


def _define_pair(
    name: str, keywords: str, side: Side, in_graph: Callable[..., Any]
) -> tuple[Any, Any]:
    def convert_on_copy(context: Any, **options: Any) -> Any:
        return in_graph(afd_graph.copy(context), **options)

    functional = _define(name, keywords, side, in_place=False)
    in_place = _define(f"{name}_", keywords, side, in_place=True)
    keep_in_order(LIBRARY, functional)
    register_converter(functional, convert_on_copy)
    lower_as_itself(functional)
    give_shortcut(functional, _shortcut(name, side, in_place=False))
    mutating = keep_in_place(in_place, functional, in_graph)
    give_shortcut(mutating, _shortcut(f"{name}_", side, in_place=True))
    return functional, in_place


attention_worker_scheduler, attention_worker_scheduler_ = _define_pair(
    "attention_worker_scheduler",
    "float? timeout_s=None",
    ATTENTION,
    npu.convert_attention,
)
ffn_worker_scheduler, ffn_worker_scheduler_ = _define_pair(
    "ffn_worker_scheduler",
    "int sync_group_size=1, int execute_mode=0, float? timeout_s=None",
    FFN,
    npu.convert_ffn,
)
