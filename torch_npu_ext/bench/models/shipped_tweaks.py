"""The tweaks that the built-in models need. Each also serves others of the same model type."""

from collections.abc import Iterator

import torch

from torch_npu_ext.bench.models import torchair_decompositions as decompositions
from torch_npu_ext.bench.models.tweaks import Run, tweak
from torch_npu_ext.compat import compilers

aten = torch.ops.aten
_TRANSFORMERS = ("llama", "gemma2", "bert", "t5", "vit")


@tweak(models=_TRANSFORMERS, backends="npu")
def sum_matmul_gradients(run: Run) -> Iterator[None]:
    run.torchair_decompositions[aten.matmul_backward.default] = decompositions.matmul_backward
    yield


@tweak(models="llama", backends="npu")
def decompose_silu_backward(run: Run) -> Iterator[None]:
    run.torchair_decompositions[aten.silu_backward.default] = decompositions.silu_backward
    yield


@tweak(models="vit", backends="npu")
def clear_select_gradients(run: Run) -> Iterator[None]:
    run.torchair_decompositions[aten.select_backward.default] = decompositions.select_backward
    yield


@tweak(models="resnet", backends="npu")
def order_batch_norm_statistics(run: Run) -> Iterator[None]:
    run.torchair_decompositions[compilers.TRAINING_BATCH_NORM] = decompositions.training_batch_norm
    yield


@tweak(models=(*_TRANSFORMERS, "resnet"), backends="npu")
def keep_floats_constant(run: Run) -> Iterator[None]:
    # Otherwise dynamic shapes make each float a CPU tensor. torchair's forward graph hands it back
    # on the device, and its backward graph refuses it there.
    with compilers.configured(dynamo={"specialize_float": True}, inductor={}):
        yield


SHIPPED = (
    sum_matmul_gradients,
    decompose_silu_backward,
    clear_select_gradients,
    order_batch_norm_statistics,
    keep_floats_constant,
)
