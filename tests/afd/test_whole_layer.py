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


def test_the_schemas_are_as_released():
    names = (
        "attention_to_ffn",
        "ffn_worker_batching",
        "ffn_to_attention",
        "attention_worker_combine",
    )
    assert [str(getattr(torch.ops.npu_ext, name).default._schema) for name in names] == [
        "npu_ext::attention_to_ffn(Tensor x, Tensor session_id, Tensor micro_batch_id, "
        "Tensor layer_id, Tensor expert_ids, Tensor expert_rank_table, str group, int world_size, "
        "int[] ffn_token_info_table_shape, int[] ffn_token_data_shape, "
        "int[] attn_token_info_table_shape, int moe_expert_num, *, Tensor? scales=None, "
        "Tensor? active_mask=None, int quant_mode=0, int sync_flag=0, int ffn_start_rank_id=0, "
        "float? timeout_s=None) -> ()",
        "npu_ext::ffn_worker_batching(Tensor schedule_context, int expert_num, "
        "int[] max_out_shape, *, int token_dtype=0, int need_schedule=0, int layer_num=0, "
        f"float? timeout_s=None) -> ({', '.join(['Tensor'] * 8)})",
        "npu_ext::ffn_to_attention(Tensor x, Tensor session_ids, Tensor micro_batch_ids, "
        "Tensor token_ids, Tensor expert_offsets, Tensor actual_token_num, str group, "
        "int world_size, int[] token_info_table_shape, int[] token_data_shape, *, "
        "Tensor? attn_rank_table=None, float? timeout_s=None) -> ()",
        "npu_ext::attention_worker_combine(Tensor schedule_context, Tensor expert_scales, "
        "Tensor layer_id, int hidden_size, *, int token_dtype=0, int need_schedule=0, "
        "float? timeout_s=None) -> (Tensor, Tensor)",
    ]
