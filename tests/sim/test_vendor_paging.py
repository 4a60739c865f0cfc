"""The simulated inference op on pages, and the op that writes them."""

import pytest
import torch
import torch_npu
from harness import assert_close
from varlen_oracle import expected, paged

pytestmark = pytest.mark.simulator


def attend(npu, batch, **changes):
    query, key, value = (tensor.to(npu) for tensor in batch.qkv)
    arguments = {
        "atten_mask": torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(npu),
        "actual_seq_lengths": batch.arguments["cu_seq_q"][1:].tolist(),
        "actual_seq_lengths_kv": batch.arguments["seqused_k"].tolist(),
        "block_table": batch.arguments["block_table"],
        "block_size": key.shape[1],
        "num_heads": 4,
        "num_key_value_heads": 2,
        "scale": 0.125,
        "input_layout": "TND",
        "sparse_mode": 3,
        "softmax_lse_flag": True,
        **changes,
    }
    arguments["block_table"] = arguments["block_table"].to(npu)
    return torch_npu.npu_fused_infer_attention_score(
        query, key.flatten(2), value.flatten(2), **arguments
    )


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        ({}, (-1, 0)),
        ({"sparse_mode": 4, "pre_tokens": 5, "next_tokens": 0}, (5, 0)),
        ({"sparse_mode": 0, "atten_mask": None}, (-1, -1)),
    ],
)
def test_modes_are_aligned_to_each_sequences_last_key(npu, changes, window):
    batch = paged([(1, 40), (7, 19)], dtype=torch.float16)
    (out, lse), right = attend(npu, batch, **changes), expected(batch, window_size=window)
    assert_close(out.cpu(), right[0])
    assert_close(lse.cpu(), right[1].T[..., None])


@pytest.mark.parametrize(
    ("sizes", "changes", "message"),
    [
        ({"depth": 80}, {}, "head size of query in TND"),
        ({"page_size": 24}, {}, "16 must divide it"),
        ({"page_size": 256}, {}, "block_size in TND"),
        ({"padding": 1}, {}, "of which the last is 9"),
        ({}, {"sparse_mode": 2}, "sparse_mode in TND"),
        ({}, {"sparse_mode": 0}, "none in mode 0"),
        ({}, {"inner_precise": 2}, "inner_precise in TND"),
        ({}, {"actual_seq_lengths_kv": [40, 65]}, "from 0 to 64"),
        ({}, {"actual_seq_lengths_kv": None}, "it must hold 2 lengths"),
        ({}, {"actual_seq_lengths_kv": [40, 40]}, "row 1 of block_table"),
        ({}, {"block_table": torch.zeros(2, 4).long()}, "dtype of block_table"),
    ],
)
def test_what_the_device_does_not_take_is_refused(npu, sizes, changes, message):
    with pytest.raises(RuntimeError, match=message):
        attend(npu, paged([(1, 40), (7, 19)], dtype=torch.float16, **sizes), **changes)


def test_a_sequence_without_keys_gets_garbage(npu):
    out, _ = attend(npu, paged([(1, 0), (1, 3)], dtype=torch.float16))
    assert out.cpu().isnan().flatten(1).all(1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("slots", "mode", "message"),
    [([1, 1], "Norm", "must differ"), ([1, 32], "Norm", "below 32"), ([1, 2], "PA_NZ", "PA_NZ")],
)
def test_a_write_that_the_device_would_spoil_is_refused(npu, slots, mode, message):
    rows, caches = torch.ones(2, 1, 8, device=npu), torch.zeros(2, 2, 16, 1, 8, device=npu)
    with pytest.raises(RuntimeError, match=message):
        torch.ops.npu.npu_scatter_pa_kv_cache(
            rows, rows, *caches, torch.tensor(slots, device=npu), cache_mode=mode
        )
