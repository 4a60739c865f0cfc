"""Every rank raises, and names the cause. After that the ranks are still in step."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import AOT, GE, NPU, Mode, causal, in_modes, make_qkv
from sharded_cases import Case, check_case, spread
from sharded_ranks import mesh_of
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import torch_npu_ext as ext

pytestmark = pytest.mark.processes


def inputs(letters="s", shape=(4,), device="cpu", length=32):
    mesh = mesh_of(device, *shape)
    return [spread(tensor, mesh, letters) for tensor in make_qkv(length, batch=4, heads=4)]


def bad_placements():
    qkv = inputs()
    mesh = qkv[0].device_mesh
    for place, name in enumerate(("query", "key", "value")):
        for placement, local in ((Shard(3), (4, 4, 32, 4)), (Partial(), (4, 4, 32, 16))):
            given = [*qkv]
            given[place] = DTensor.from_local(torch.zeros(local), mesh, [placement])
            with pytest.raises(ValueError, match=f"{name} has the placement .*Redistribute"):
                ext.flex_attention(*given)
    twice = inputs("ss", (2, 2))
    with (
        mock.patch.object(dist, "get_world_size", return_value=8),
        pytest.raises(ValueError, match=r"key is sharded by sequence over .*no process group"),
    ):
        ext.flex_attention(*twice)
    with pytest.raises(ValueError, match=r"value has the placements .* but key has"):
        ext.flex_attention(*qkv[:2], inputs("h")[2])


def other_meshes():
    (query, key, value), (_, *others) = inputs(), inputs("sh", (2, 2))
    with pytest.raises(ValueError, match="key is on the mesh"):
        ext.flex_attention(query, others[0], value)
    with pytest.raises(ValueError, match="value is on the mesh"):
        ext.flex_attention(query, key, others[1])
    with pytest.raises(ValueError, match="a tensor that a mod captures is on the mesh"):
        ext.flex_attention(query, key, value, lambda s, b, h, i, j: s + others[0][b, h, j, 0])
    half = distribute_tensor(torch.zeros(1, 1, 4, 4), DeviceMesh("cpu", [0, 1]), [Shard(2)])
    if dist.get_rank() >= 2:
        with pytest.raises(ValueError, match="this rank is no part"):
            ext.flex_attention(half, half, half)


def plain_tensors_and_other_functions():
    query, key, value = inputs()
    with pytest.raises(TypeError, match="query is a DTensor but value is Tensor"):
        ext.flex_attention(query, key, value.to_local())
    with pytest.raises(TypeError, match="explain: query is a DTensor"):
        ext.explain(query, key, value)
    with pytest.raises(TypeError, match="varlen_attn: query is a DTensor"):
        ext.varlen_attn(query, key, value, torch.tensor([0, 1]), torch.tensor([0, 1]), 1, 1)
    with pytest.raises(TypeError, match="captures is a DTensor"):
        ext.create_block_mask(lambda b, h, i, j: key[0, 0, j, 0] > 0, 1, 1, 32, 32, "cpu")
    with pytest.raises(NotImplementedError, match=r"outside the closed set.*DTensor"):
        ext.flex_attention(query, key, value, lambda s, b, h, i, j: torch.special.i0(s))


def bad_block_masks():
    qkv = inputs()
    with pytest.raises(ValueError, match="was made for 8 queries and 32 keys"):
        ext.flex_attention(*qkv, block_mask=ext.create_block_mask(causal, 1, 1, 8, 32, "cpu"))
    mask = ext.create_block_mask(causal, 4, 1, 32, 32, "cpu", 8)
    mask.kv_indices[3, 0, 3, 0] = 9  # Only the last rank has this row, or this batch entry.
    for given in (qkv, inputs("b")):
        with pytest.raises(ValueError, match=r"block_mask.kv_indices.* is 9"):
            ext.flex_attention(*given, block_mask=mask)
    mask.kv_indices = spread(mask.kv_indices, qkv[0].device_mesh, "r")
    with pytest.raises(TypeError, match="a list of block_mask is a DTensor"):
        ext.flex_attention(*qkv, block_mask=mask)


def wrong_shards():
    mesh, rank = mesh_of("cpu", 4), dist.get_rank()
    local = torch.zeros(1, 1, (8, 8, 9, 7)[rank], 16)
    guessed = DTensor.from_local(local, mesh, [Shard(2)])
    with pytest.raises(ValueError, match=r"the ranks disagree on query's .*shape="):
        ext.flex_attention(guessed, guessed, guessed, mask_mod=causal)
    whole = torch.zeros(1, 32, 1, 16)
    heads = torch.zeros(1, (7, 7, 9, 9)[rank], 1, 16)
    heads = DTensor.from_local(heads, mesh, [Shard(1)], shape=whole.shape, stride=whole.stride())
    with pytest.raises(ValueError, match=r"query has [79] of its 32 heads on this rank"):
        ext.flex_attention(heads, heads, heads)
    whole = torch.zeros(1, 1, 32, 16)
    uneven = DTensor.from_local(local, mesh, [Shard(2)], shape=whole.shape, stride=whole.stride())
    with pytest.raises(ValueError, match=r"key has [79] of its 32 positions on this rank"):
        ext.flex_attention(spread(whole, mesh, "s"), uneven, uneven)


def then_working(function):
    function()
    check_case(Case("s"))


@pytest.mark.quick
@pytest.mark.parametrize(
    "function",
    [
        bad_placements,
        other_meshes,
        plain_tensors_and_other_functions,
        bad_block_masks,
        wrong_shards,
    ],
)
def test_bad_input(ranks, function):
    ranks(then_working, function)


def faulting_on_one_rank(letters, shape, mode):
    """Only the very last query of the last head of the last batch entry reads out of range."""
    qkv, table = inputs(letters, shape, mode.device), torch.ones(4 + 4 + 32 - 3, device=mode.device)
    for mods in (
        {"score_mod": lambda s, b, h, i, j: s + table[b + h + i]},
        {"mask_mod": lambda b, h, i, j: table[b + h + i] > 0},
    ):
        attend = mode.compile_in_place(lambda *qkv, mods=mods: ext.flex_attention(*qkv, **mods))
        with pytest.raises(IndexError, match=r"reads index 37 .* at b=3, h=3, q_idx=31"):
            attend(*qkv)
    check_case(Case("s"), mode._replace(backend=None))


@pytest.mark.quick
@pytest.mark.parametrize(("letters", "shape"), [("s", (4,)), ("h", (4,)), ("bs", (2, 2))])
@in_modes(Mode(), NPU)
def test_a_fault_on_one_rank_is_raised_on_all(ranks, letters, shape, mode):
    ranks(faulting_on_one_rank, letters, shape, mode)


@in_modes(AOT)
def test_a_fault_in_a_graph_is_raised_on_all(ranks, mode):
    ranks(faulting_on_one_rank, "s", (4,), mode)


def compiled_on_two_meshes(mode):
    with pytest.raises(Exception, match="key is on the mesh"):
        mode.compile_in_place(ext.flex_attention)(inputs()[0], *inputs("sh", (2, 2))[1:])


@in_modes(AOT)
def test_a_graph_refuses_alike(ranks, mode):
    ranks(compiled_on_two_meshes, mode)


def with_an_empty_shard(mode):
    with pytest.raises(Exception, match=r"query has size 5 in dimension 2.*empty shard"):
        mode.compile_in_place(ext.flex_attention)(*inputs(device="npu", length=5))


@in_modes(GE)
def test_torchair_refuses_an_empty_shard(ranks, mode):
    ranks(with_an_empty_shard, mode)
