"""All four ops in one graph. A wait that came before its send would time out."""

import io

import pytest
import torch
from afd_layer import Layer
from afd_ranks import opened
from harness import AOT, INDUCTOR, INDUCTOR_DYNAMIC, Mode, in_modes


@pytest.fixture
def everyones():
    with opened([1 << 14] * 2) as everyones:
        yield everyones


@in_modes(Mode(), AOT, INDUCTOR, INDUCTOR_DYNAMIC)
@pytest.mark.parametrize("need_schedule", [0, 1])
def test_a_layer_compiles_whole_and_keeps_its_order(everyones, mode, need_schedule):
    layer = Layer(everyones, need_schedule)
    layer.check(mode.compile(layer))


@pytest.mark.parametrize("need_schedule", [0, 1])
def test_an_exported_layer_holds_only_public_ops_and_keeps_its_order(everyones, need_schedule):
    layer, file = Layer(everyones, need_schedule), io.BytesIO()
    example = tuple(tensor.clone() for tensor in layer.inputs(0))
    torch.export.save(torch.export.export(layer, example).run_decompositions(), file)
    loaded = torch.export.load(file)
    assert "npu_ext_private" not in loaded.graph_module.code
    layer.check(loaded.module())
