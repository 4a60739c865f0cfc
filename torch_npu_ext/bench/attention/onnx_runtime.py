"""ONNX Runtime's two attention ops, each as a model of one node."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.bench.attention.dense import DenseCall, dense_calls
from torch_npu_ext.bench.attention.forms import Form
from torch_npu_ext.bench.attention.variants import Variant

_DOMAIN = "com.microsoft"
_IR_VERSION = 10  # onnx would write its newest, which the runtime may not read yet.


@functools.cache
def library() -> ModuleType:
    # It reports to its makers from the moment that it loads, unless this is set.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # In case something else has loaded it before.
    return onnxruntime


def forms(variant: Variant, query: Tensor, key: Tensor, value: Tensor) -> list[Form]:
    found = [_multi_head(dense_calls(variant, query, key, value)[-1].ungrouped(), query.shape)]
    if window := _group_query_window(variant, query, key):
        found.append(_group_query(query, key, value, window))
    return found


def _group_query_window(variant: Variant, query: Tensor, key: Tensor) -> int | None:
    """How many keys GroupQueryAttention should show each query, if it can run the case."""
    (batch, _, queries, depth), length = query.shape, key.shape[2]
    # It takes several queries after a past only for one sequence.
    if depth % 8 or (batch > 1 and 1 < queries < length):
        return None
    if variant.score_mod or variant.documents is not None:
        return None
    if variant.band:
        return variant.band[0] + 1
    # It is causal, which hides nothing from the last query.
    return length if queries == 1 and not variant.mask_mod else None


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(2).contiguous()


def _multi_head(call: DenseCall, shape: Sequence[int]) -> Form:
    heads = call.query.shape[1]
    # Keys and values may come head by head, which saves the op from transposing them.
    inputs = {0: _by_token(call.query), 1: call.key, 2: call.value}
    if call.mask is not None:
        inputs[5] = call.mask
    out = torch.empty_like(inputs[0])
    attributes = {"num_heads": heads, "unidirectional": int(call.is_causal)}
    run = _bound("MultiHeadAttention", attributes, inputs, [out])
    by_head = out.unflatten(2, (heads, -1)).transpose(1, 2)
    return Form(f"MultiHeadAttention {call.name()}", run, lambda _: [by_head.reshape(shape)])


def _group_query(query: Tensor, key: Tensor, value: Tensor, window: int) -> Form:
    """The queries are the last positions, and each sees `window` keys with its own."""
    (batch, heads, queries, _), (_, kv_heads, length, _) = query.shape, key.shape
    # The op writes the queries' own keys and values into its cache. With the same memory as the
    # past and the present, it copies no others.
    caches = [key.clone(), value.clone()]
    tensors = [
        *(_by_token(tensor[:, :, -queries:]) for tensor in (query, key, value)),
        *caches,
        torch.full((batch,), length - 1, dtype=torch.int32),
        torch.tensor([length], dtype=torch.int32),
    ]
    attributes = {"num_heads": heads, "kv_num_heads": kv_heads}
    if window < length:
        attributes["local_window_size"] = window
    out = torch.empty_like(tensors[0])
    run = _bound("GroupQueryAttention", attributes, dict(enumerate(tensors)), [out, *caches])
    by_head = out.unflatten(2, (heads, -1)).transpose(1, 2)
    return Form("GroupQueryAttention", run, lambda _: [by_head])


def _bound(
    op: str, attributes: Mapping[str, int], inputs: Mapping[int, Tensor], outputs: Sequence[Tensor]
) -> Callable[[], object]:
    """Runs the op on the memory of these tensors. `inputs` are by their place among the op's."""
    runtime = library()
    given = {f"input{place}": tensor for place, tensor in inputs.items()}
    taken = {f"output{place}": tensor for place, tensor in enumerate(outputs)}
    places = [f"input{place}" if place in inputs else "" for place in range(max(inputs) + 1)]
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    model = _model(op, attributes, places, given, taken)
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    # A value shares its tensor's memory, and keeps it alive for as long as it lives itself.
    values = {
        name: runtime.OrtValue.ortvalue_from_numpy(tensor.numpy())
        for name, tensor in {**given, **taken}.items()
    }
    for name, value in values.items():
        (binding.bind_ortvalue_input if name in given else binding.bind_ortvalue_output)(
            name, value
        )

    def run() -> object:
        session.run_with_iobinding(binding)
        return values

    return run


def _model(
    op: str,
    attributes: Mapping[str, int],
    places: Sequence[str],
    given: Mapping[str, Tensor],
    taken: Mapping[str, Tensor],
) -> bytes:
    from onnx import helper

    def declared(tensors: Mapping[str, Tensor]) -> list[Any]:
        return [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype), tensor.shape
            )
            for name, tensor in tensors.items()
        ]

    node = helper.make_node(op, places, list(taken), domain=_DOMAIN, **attributes)
    graph = helper.make_graph([node], op, declared(given), declared(taken))
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    return bytes(model.SerializeToString())
