"""Sharded calls with dropout, autocast, checkpoints, narrow keys and torch's own load balancer."""

import itertools

import pytest
import torch
from harness import (
    AOT,
    AOT_DYNAMIC,
    GE,
    GE_DYNAMIC,
    NPU,
    Mode,
    assert_close,
    causal,
    in_modes,
    make_qkv,
)
from oracle import reference
from sharded_cases import assert_shard_of, spread
from sharded_ranks import mesh_of
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import _attention as torch_parallel
from torch.nn.attention import flex_attention as torch_flex
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_npu_ext as ext


def spread_all(tensors, letters="s", shape=(4,), device="cpu"):
    return [spread(tensor, mesh_of(device, *shape), letters) for tensor in tensors]


def dropping(letters, shape, mode):
    """With equal scores, and values that are the identity, the output shows the weights."""
    length, kept_share = 64, 0.75
    zeros = torch.zeros(2, 4, length, length, dtype=mode.dtype)
    value, grad_out = torch.eye(length).expand_as(zeros).to(zeros), torch.randn_like(zeros)
    tensors = (zeros, zeros, value.contiguous().requires_grad_(), grad_out)
    *qkv, upstream = spread_all(tensors, letters, shape, mode.device)
    torch.manual_seed(torch.distributed.get_rank() * ("r" in letters))
    attend = mode.compile_in_place(lambda *qkv: ext.flex_attention(*qkv, dropout_p=1 - kept_share))
    out = attend(*qkv)
    (grad_value,) = torch.autograd.grad(out, qkv[2], upstream)
    weights = out.detach().full_tensor().cpu().double()
    is_kept = weights != 0
    assert_close(weights, is_kept.double() / length / kept_share, mode.dtype)
    assert abs(is_kept.double().mean() - kept_share) < 0.02
    assert_shard_of(grad_value, weights.mT @ grad_out.double(), mode.dtype)
    corners = is_kept.unfold(2, 16, 16).unfold(3, 16, 16).reshape(-1, 256)
    assert len(corners.unique(dim=0)) == len(corners)
    assert not torch.equal(attend(*qkv).to_local(), out.to_local())
    return is_kept.flatten().tolist()


@pytest.mark.quick
@pytest.mark.processes
@pytest.mark.parametrize(("letters", "shape"), [("s", (4,)), ("bh", (2, 2)), ("rs", (2, 2))])
@in_modes(Mode(), NPU._replace(dtype=torch.float16))
def test_dropout_differs_between_pieces_but_not_between_replicas(ranks, letters, shape, mode):
    first, *others = ranks(dropping, letters, shape, mode)
    assert all(other == first for other in others)


@pytest.mark.processes
@pytest.mark.long_with("torchair")
@in_modes(AOT, GE)
def test_dropout_in_a_graph(ranks, mode):
    first, *others = ranks(dropping, "rs", (2, 2), mode)
    assert all(other == first for other in others)


def checkpointed_under_autocast(mode):
    qkv, bias = make_qkv(50), torch.randn(50, requires_grad=True)
    ours = [*spread_all(qkv, device=mode.device), bias.detach().to(mode.device).requires_grad_()]

    def attend(query, key, value, bias):
        with torch.autocast(mode.device, torch.bfloat16):
            return ext.flex_attention(
                query, key, value, lambda s, b, h, i, j: s + bias[j], mask_mod=causal
            )

    out = mode.compile_in_place(lambda *args: checkpoint(attend, *args, use_reentrant=False))(*ours)
    expected = reference(*qkv, lambda s, b, h, i, j: s + bias[j], causal)[0]
    assert out.dtype == torch.bfloat16
    assert_shard_of(out, expected, torch.bfloat16)
    cotangent = torch.randn(out.shape).bfloat16()
    actual = torch.autograd.grad(out, ours, spread_all([cotangent], device=mode.device))
    right = torch.autograd.grad(expected, [*qkv, bias], cotangent.double())
    for mine, theirs in zip(actual, right, strict=True):
        assert_shard_of(mine, theirs, torch.bfloat16)


@pytest.mark.processes
@pytest.mark.long_with("aot_eager", "torchair")
@in_modes(Mode(), AOT, NPU, GE)
def test_a_checkpoint_under_autocast(ranks, mode):
    ranks(checkpointed_under_autocast, mode)


def with_narrow_keys(device):
    query, key, value = make_qkv(50, grad=False)
    narrowest = torch.float8_e4m3fn if device == "cpu" else torch.bfloat16
    qkv = query.requires_grad_(), key.to(narrowest), value.half()
    ours = spread_all(qkv, device=device)
    out, expected = ext.flex_attention(*ours, mask_mod=causal), reference(*qkv, None, causal)[0]
    assert_shard_of(out, expected, torch.float32)
    out.to_local().sum().backward()
    assert_shard_of(ours[0].grad, torch.autograd.grad(expected.sum(), query)[0], torch.float32)


@pytest.mark.processes
@in_modes(Mode(), NPU)
def test_narrow_keys_that_need_no_gradient(ranks, mode):
    ranks(with_narrow_keys, mode.device)


def in_a_layer(mode):
    """The DTensors are made and undone inside, and the mod reads 0-dim and nested captures."""
    mesh, qkv = mesh_of(mode.device, 4), make_qkv(32, heads=4, dtype=mode.dtype)
    learned = [torch.tensor(0.7, requires_grad=True), torch.randn(4, 32, requires_grad=True)]
    ours = [
        *(
            tensor.to_local().detach().requires_grad_()
            for tensor in spread_all(qkv, device=mode.device)
        ),
        *(spread(tensor, mesh, letter) for tensor, letter in zip(learned, "rb", strict=True)),
    ]

    def mod_of(heat, table):
        return lambda s, b, h, i, j: heat * s + table[h][j] * heat

    def layer(*tensors):
        qkv = [DTensor.from_local(tensor, mesh, [Shard(2)]) for tensor in tensors[:3]]
        return ext.flex_attention(*qkv, mod_of(*tensors[3:]), mask_mod=causal).to_local()

    out, rank = mode.compile_in_place(layer)(*ours), torch.distributed.get_rank()
    expected = reference(*qkv, mod_of(*learned), causal)[0]
    assert_shard_of(out, expected.chunk(4, 2)[rank], mode.dtype)
    right = torch.autograd.grad(expected.sum(), [*qkv, *learned])
    right = [*(gradient.chunk(4, 2)[rank] for gradient in right[:3]), *right[3:]]
    for mine, theirs in zip(torch.autograd.grad(out.sum(), ours), right, strict=True):
        assert_shard_of(mine, theirs, mode.dtype)


@pytest.mark.processes
@pytest.mark.long_with("aot_eager", "torchair")
@in_modes(Mode(), AOT, GE)
def test_dtensors_made_inside_a_layer(ranks, mode):
    ranks(in_a_layer, mode)


def decoding(mode):
    attend = mode.compile_in_place(lambda *qkv: ext.flex_attention(*qkv, enable_gqa=True))
    for keys in (20, 21, 37):
        qkv = make_qkv(1, keys, heads=8, kv_heads=4, dtype=mode.dtype, grad=False)
        with torch.compiler.set_stance("default" if keys == 20 else "fail_on_recompile"):
            out = attend(*spread_all(qkv, "h", device=mode.device))
        assert_shard_of(out, reference(*qkv)[0], mode.dtype)


@pytest.mark.long
@pytest.mark.processes
@in_modes(AOT_DYNAMIC, GE_DYNAMIC._replace(dtype=torch.float16))
def test_one_graph_decodes_at_every_length(ranks, mode):
    ranks(decoding, mode)


def replayed():
    qkv = make_qkv(64, dtype=torch.float16, grad=False)
    ours, graph = spread_all(qkv, device="npu"), torch.npu.NPUGraph()
    ext.flex_attention(*ours, mask_mod=causal)
    with torch.npu.graph(graph):
        out = ext.flex_attention(*ours, mask_mod=causal)
    ours[2].to_local().neg_()
    graph.replay()
    assert_shard_of(out, -reference(*qkv, None, causal)[0], torch.float16)


@pytest.mark.npu
@pytest.mark.processes
def test_an_aclgraph_replays_the_fetches(ranks):
    ranks(replayed)


def patched_on_a_shuffled_mesh():
    """Here a rank's place in the mesh is not its number."""
    mesh, qkv = DeviceMesh("cpu", [[0, 2], [1, 3]]), make_qkv(50, grad=False)
    ours = [spread(tensor, mesh, "ss") for tensor in qkv]
    ext.patch()
    try:
        mask = torch_flex.create_block_mask(causal, None, None, 50, 50, "cpu")
        with FlopCounterMode(display=False) as counter:
            out = torch_flex.flex_attention(*ours, block_mask=mask)
        with torch.inference_mode():
            again = torch_flex.flex_attention(*ours, block_mask=mask)
    finally:
        ext.unpatch()
    for result in (out, again):
        assert_shard_of(result, reference(*qkv, None, causal)[0], torch.float32)
    return counter.get_total_flops()


@pytest.mark.processes
def test_torchs_function_takes_dtensors_once_patched(ranks):
    assert sum(ranks(patched_on_a_shuffled_mesh)) == 2 * 2 * 50 * 50 * (16 + 16)


def sharded_by_torch():
    mesh, qkv = mesh_of("cpu", 4), make_qkv(64, grad=False)
    balancer = torch_parallel._HeadTailLoadBalancer(64, 4, "cpu")
    expected = reference(*qkv, None, causal)[0]
    *shards, right = torch_parallel._context_parallel_shard(
        mesh, [*qkv, expected], [2] * 4, balancer
    )
    ours = [DTensor.from_local(shard, mesh, [Shard(2)]) for shard in shards]
    assert_close(ext.flex_attention(*ours, mask_mod=causal, balanced=True).to_local(), right)


@pytest.mark.quick
@pytest.mark.processes
def test_balanced_takes_the_shards_of_torchs_head_tail_balancer(ranks):
    ranks(sharded_by_torch)


def test_balanced_order_is_torchs_where_that_has_one_and_else_a_permutation():
    for length, count in itertools.product(range(40), range(1, 6)):
        order = ext.balanced_order(length, count)
        assert sorted(order.tolist()) == list(range(length))
        if length and length % (2 * count) == 0:
            theirs = torch_parallel._HeadTailLoadBalancer(length, count, "cpu")._generate_indices()
            assert order.tolist() == theirs[0].tolist()
    work = [int((shard + 1).sum()) for shard in ext.balanced_order(1001, 4).chunk(4)]
    assert max(work) < 1.03 * min(work)


def test_balanced_order_checks_its_arguments():
    with pytest.raises(ValueError, match="ranks is 0"):
        ext.balanced_order(8, 0)
    with pytest.raises(TypeError, match="length is float"):
        ext.balanced_order(8.0, 2)
