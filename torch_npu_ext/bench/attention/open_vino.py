"""OpenVINO's ScaledDotProductAttention, as a model of one node."""

import functools
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.bench.attention.dense import DenseCall, dense_calls
from torch_npu_ext.bench.attention.forms import Form
from torch_npu_ext.bench.attention.variants import Variant

_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_CONVERTER = "openvino.tools.ovc"


@functools.cache
def library() -> ModuleType:
    """The package imports its converter if it can, and that reports the import to its makers."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        del sys.modules[_CONVERTER]
    return openvino


@functools.cache
def _core() -> Any:
    """Each Core swaps in a stack for signal handlers, and swaps the earlier one back when it ends.

    If several end in another order than the reverse, a freed one stays, and a signal crashes.
    """
    return library().Core()


def forms(variant: Variant, query: Tensor, key: Tensor, value: Tensor) -> list[Form]:
    call = dense_calls(variant, query, key, value)[-1].ungrouped()
    return [_form(call, query.shape, keys_transposed) for keys_transposed in (False, True)]


def _form(call: DenseCall, shape: Sequence[int], keys_transposed: bool) -> Form:
    ov = library()
    key = call.key.mT.clone(memory_format=torch.contiguous_format) if keys_transposed else call.key
    inputs = [call.query, key, call.value, *([] if call.mask is None else [call.mask])]
    out = torch.empty_like(call.query)
    element = getattr(ov.Type, _TYPES[out.dtype])
    # With static shapes it compiles faster code than with dynamic ones.
    parameters = [ov.opset13.parameter(list(tensor.shape), element) for tensor in inputs]
    operands = list(parameters)
    if keys_transposed:  # This cancels the transposition that the op would run on each call.
        operands[1] = ov.opset13.transpose(parameters[1], [0, 1, 3, 2])
    node = ov.opset13.scaled_dot_product_attention(*operands, causal=call.is_causal)
    settings = {
        "INFERENCE_PRECISION_HINT": element,  # It would take bfloat16 where the processor has it.
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # Without it, it would stop at one thread for each core.
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = _core().compile_model(ov.Model([node], parameters), "CPU", settings)
    request = model.create_infer_request()

    def shared(tensor: Tensor) -> Any:
        # NumPy has no bfloat16, so the memory passes as bytes.
        return ov.Tensor(tensor.view(torch.uint8).numpy(), ov.Shape(list(tensor.shape)), element)

    for place, tensor in enumerate(inputs):
        request.set_input_tensor(place, shared(tensor))
    request.set_output_tensor(shared(out))

    borrowed = [*inputs, out]  # The request does not keep their memory alive, so `run` has to.

    def run() -> list[Tensor]:
        request.infer(share_outputs=True)
        return borrowed

    name = call.name() + " keys_transposed" * keys_transposed
    return Form(name, run, lambda tensors: [tensors[-1].view(shape)])
