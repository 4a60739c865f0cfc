"""Any mask, and ALiBi, in one launch each way: the counts at full size, and in a whole model."""

import pytest
import torch
from harness import GE, GE_DYNAMIC, NPU, NPU_INDUCTOR, causal, in_modes, may_take_portable, moved
from transformers import LlamaConfig, LlamaForCausalLM

import torch_npu_ext as ext
from torch_npu_ext import sim

pytestmark = pytest.mark.simulator
LENGTH, HEADS = 4096, 8
ids = torch.randint(16, (LENGTH,), generator=torch.Generator().manual_seed(0)).sort().values
is_token = torch.arange(LENGTH) < torch.tensor([[4096], [3000], [2000], [700]])


def documents(b, h, i, j):
    return (ids[i] == ids[j]) & (i >= j)


def padded(b, h, i, j):
    return is_token[b, j] & (i >= j)


def neighbourhood(b, h, i, j):
    return ((i // 64 - j // 64).abs() <= 3) & ((i % 64 - j % 64).abs() <= 3)


def alibi(s, b, h, i, j):
    return s + torch.exp2(-(h + 1) * 8.0 / HEADS) * (j - i)


def qkv_of(npu, batch=1, heads=HEADS, length=LENGTH):
    shape = (batch, heads, length, 64)
    return [torch.randn(shape).bfloat16().to(npu).requires_grad_() for _ in range(3)]


def attention_launches(counted):
    """Forward and backward."""
    names = [name.lower() for name in counted.launches.elements() if "attention" in name.lower()]
    return sum("grad" not in name for name in names), sum("grad" in name for name in names)


def second_step(attend, qkv):
    for _ in range(2):
        with sim.counters() as counted:
            out = attend(*qkv)
            torch.autograd.grad(out, qkv, out.detach())
    assert counted.host_reads == 0
    return counted


def attending(npu, score_mod, mask_mod, given_as, batch=1):
    options = {"mask_mod": moved(mask_mod, npu)}
    if given_as == "block_mask":
        mask = ext.create_block_mask(options["mask_mod"], batch, None, LENGTH, LENGTH, npu)
        options = {"block_mask": mask}
    return lambda *qkv: ext.flex_attention(*qkv, score_mod, **options)


both_ways_to_give_it = pytest.mark.parametrize("given_as", ["mask_mod", "block_mask"])


@both_ways_to_give_it
def test_packed_documents_compute_only_their_visible_pairs(npu, given_as):
    counted = second_step(attending(npu, None, documents, given_as), qkv_of(npu))
    lengths = ids.bincount()
    assert attention_launches(counted) == (1, 1)
    assert counted.launches.total() <= 30
    assert counted.score_pairs == 2 * HEADS * (lengths * (lengths + 1) // 2).sum()


@pytest.mark.large
@both_ways_to_give_it
@pytest.mark.long_with("block_mask")
def test_causal_alibi_computes_only_its_visible_pairs(npu, given_as):
    counted = second_step(attending(npu, alibi, causal, given_as), qkv_of(npu))
    assert attention_launches(counted) == (1, 1)
    assert counted.launches.total() <= 30
    assert counted.score_pairs == HEADS * LENGTH * (LENGTH + 1)


@pytest.mark.large
@in_modes(NPU, NPU_INDUCTOR)
@both_ways_to_give_it
@pytest.mark.parametrize(("mask_mod", "batch"), [(padded, 4), (neighbourhood, 1)])
@pytest.mark.long_with("inductor")
def test_other_masks_take_one_launch_each_way(mode, npu, given_as, mask_mod, batch):
    attend = mode.compile_in_place(attending(npu, None, mask_mod, given_as, batch))
    # The heads only multiply the simulator's work, unless the price of gathering counts them.
    counted = second_step(attend, qkv_of(npu, batch, heads=HEADS if batch == 1 else 1))
    assert attention_launches(counted) == (1, 1)
    assert counted.launches.total() <= 40


@in_modes(GE, GE_DYNAMIC)
@pytest.mark.parametrize(("mask_mod", "batch"), [(documents, 1), (padded, 4), (neighbourhood, 1)])
@pytest.mark.long_with("dynamic")
def test_torchair_takes_one_launch_each_way(mode, npu, mask_mod, batch):
    attend = mode.compile_in_place(attending(npu, None, mask_mod, "block_mask", batch))
    assert attention_launches(second_step(attend, qkv_of(npu, batch, heads=1))) == (1, 1)


@may_take_portable
@pytest.mark.large
@pytest.mark.parametrize("mask_mod", [None, causal])
@pytest.mark.long_with("None")
def test_soft_capping_takes_few_strips(npu, mask_mod):
    attend = attending(npu, lambda s, b, h, i, j: 30 * torch.tanh(s / 30), mask_mod, "mask_mod")
    assert second_step(attend, qkv_of(npu)).launches.total() <= 300


@pytest.mark.parametrize("count", [16, pytest.param(1024, marks=pytest.mark.large)])
def test_documents_in_a_very_long_batch_make_no_matrix(npu, count):
    length = 131072
    long_ids = (torch.arange(length) // (length // count)).to(npu)
    qkv, size = qkv_of(npu, heads=1, length=length), length // count

    def mask_mod(b, h, i, j):
        return (long_ids[i] == long_ids[j]) & (i >= j)

    with sim.counters() as planning:
        explained = ext.explain(*qkv, mask_mod=mask_mod)
    assert explained.exact_route == "fused_documents"
    assert explained.computed_share == count * (size * (size + 1) // 2) / length**2
    assert planning.peak_bytes < 100 * length
    if size <= 128:  # Longer documents take the simulator minutes.
        counted = second_step(lambda *qkv: ext.flex_attention(*qkv, mask_mod=mask_mod), qkv)
        assert attention_launches(counted) == (1, 1)
        assert counted.launches.total() <= 30
        assert counted.peak_bytes < 12 * qkv[0].nbytes


def batch_of(kind):
    tokens, mask = torch.randint(99, (2, 48)), torch.ones(2, 48, dtype=torch.int64)
    batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    if kind.startswith("packed"):
        lengths = torch.tensor([20, 28, 7, 30, 11])
        batch["position_ids"] = torch.cat([torch.arange(n) for n in lengths]).view(2, 48)
        if kind == "packed with offsets":
            ends = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
            batch |= {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}
        return batch
    if kind != "all ones":
        mask[1, slice(0, 13) if kind == "left" else slice(35, None)] = 0
        batch["labels"] = tokens.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), -100)
    return batch | {"attention_mask": mask}


def training_step(npu, implementation, batch, checkpointing=False):
    """The loss and the counters of a step whose batch is new, as every batch is."""
    ext.register_transformers()
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 6}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    torch.manual_seed(0)
    model = LlamaForCausalLM._from_config(config, attn_implementation=implementation)
    model = model.bfloat16().to(npu).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for _ in range(2):
        model.zero_grad()
        on_device = moved(batch, npu)
        with sim.counters() as counted:
            loss = model(**on_device).loss
            loss.backward()
    return loss.item(), counted


@pytest.mark.parametrize("kind", ["all ones", "left", "right", "packed", "packed with offsets"])
def test_a_training_step_costs_little_more_than_with_sdpa(npu, kind):
    batch = batch_of(kind)
    (loss, ours), (expected, theirs) = (training_step(npu, n, batch) for n in ("npu_ext", "sdpa"))
    assert loss == pytest.approx(expected, abs=0.01)
    assert attention_launches(ours) == (6, 6)
    assert ours.launches.total() <= 1.2 * theirs.launches.total()
    assert ours.host_reads <= theirs.host_reads + 2
    if kind == "all ones":
        assert ours.launches["npu::npu_fusion_attention_v3"] == 6
        assert ours.score_pairs == 2 * 6 * 2 * 4 * (48 * 49 // 2)


def test_checkpointed_layers_share_one_read_of_the_mask(npu):
    batch = batch_of("packed with offsets")
    plain, again = (training_step(npu, "npu_ext", batch, flag)[1] for flag in (False, True))
    assert attention_launches(again) == (12, 6)
    assert again.host_reads == plain.host_reads
