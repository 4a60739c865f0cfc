"""HCCL through torch_npu's own process group, between processes."""

import copy
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch_npu
from afd_ranks import eventually
from harness import GE, NPU, NPU_INDUCTOR, in_modes
from npu_server import meet, on_server
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from torch_npu_ext import sim

pytestmark = [pytest.mark.simulator, pytest.mark.processes]
Op = dist.ReduceOp


def data(rank, *shape, dtype=torch.float32):
    """Each rank can work out what the others hold."""
    return (8 * torch.randn(shape, generator=torch.Generator().manual_seed(rank))).to(dtype)


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="npu")


def same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def every_collective(rank):
    size = dist.get_world_size()
    everyones = [data(other, 2 * size, 3) for other in range(size)]
    own, total, mine = everyones[rank].npu(), sum(everyones), slice(2 * rank, 2 * rank + 2)

    dist.all_reduce(x := own.clone())
    same(x, total)
    dist.all_reduce(x := own.clone(), Op.AVG)
    same(x, total / size)
    dist.reduce(x := own.clone(), size - 1)
    same(x, total if rank == size - 1 else everyones[rank])
    dist.broadcast(x := own.clone(), size - 1)
    same(x, everyones[-1])
    dist.all_gather(parts := [blank(2 * size, 3) for _ in range(size)], own)
    same(torch.cat(parts), torch.cat(everyones))
    dist.all_gather_into_tensor(x := blank(2 * size * size, 3), own)
    same(x, torch.cat(everyones))
    dist.reduce_scatter_tensor(x := blank(2, 3), own)
    same(x, total[mine])
    dist.reduce_scatter(x := blank(2, 3), list(own.split(2)))
    same(x, total[mine])
    dist.scatter(x := blank(2, 3), list(own.split(2)) if rank == 0 else None)
    same(x, everyones[0][mine])
    dist.gather(own, parts := [blank(2 * size, 3) for _ in range(size)] if rank == 0 else None)
    if rank == 0:
        same(torch.cat(parts), torch.cat(everyones))
    dist.all_to_all_single(x := blank(2 * size, 3), own)
    same(x, torch.cat([theirs[mine] for theirs in everyones]))
    dist.all_to_all(parts := [blank(2, 3) for _ in range(size)], list(own.split(2)))
    same(torch.cat(parts), x.cpu())
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    assert objects == [{"rank": other} for other in range(size)]
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("size", [1, pytest.param(3, marks=pytest.mark.quick), 8])
def test_each_collective(size):
    on_server(size, every_collective)


def uneven_collectives(rank):
    # Rank r gives (r + p) % 3 rows to rank p, so some parts are empty.
    rows = [[(giver + taker) % 3 for taker in range(3)] for giver in range(3)]
    everyones = [data(other, 3, 2) for other in range(3)]
    own, taken = everyones[rank].npu(), [rows[giver][rank] for giver in range(3)]
    dist.all_to_all_single(x := blank(3, 2), own, taken, rows[rank])
    same(x, torch.cat([theirs.split(rows[giver])[rank] for giver, theirs in enumerate(everyones)]))
    if hasattr(torch_npu.distributed, "all_to_all_vc"):
        counts = [[1, 3, 2], [0, 2, 4], [5, 1, 0]]  # Unlike `rows`, it differs from its transpose.
        parts = [
            theirs.flatten().split(counts[giver])[rank] for giver, theirs in enumerate(everyones)
        ]
        torch_npu.distributed.all_to_all_vc(x := blank(sum(map(len, parts))), own, counts)
        same(x, torch.cat(parts))

    everyones = [data(other, 6) for other in range(3)]
    own, sizes = everyones[rank].npu(), [1, 2, 3]
    torch_npu.distributed.reduce_scatter_tensor_uneven(x := blank(sizes[rank]), own, sizes)
    same(x, sum(everyones).split(sizes)[rank])
    torch_npu.distributed.all_gather_into_tensor_uneven(whole := blank(6), x, sizes)
    same(whole, sum(everyones))


def test_uneven_collectives():
    on_server(3, uneven_collectives)


def reductions(rank):
    combine = {Op.SUM: torch.add, Op.PRODUCT: torch.mul, Op.MAX: torch.max, Op.MIN: torch.min}
    for dtype in (
        torch.float16,
        torch.bfloat16,
        torch.float32,
        torch.int8,
        torch.int32,
        torch.long,
    ):
        everyones = [data(other, 2**16, dtype=dtype) for other in range(3)]
        if dtype.itemsize == 2:  # Every value of the type: subnormal, infinite and NaN too.
            for other, theirs in enumerate(everyones[:2]):
                order = torch.randperm(2**16, generator=torch.Generator().manual_seed(other))
                theirs.copy_(order.short().view(dtype))
        for op, function in combine.items():
            if (op, dtype) == (Op.PRODUCT, torch.bfloat16):
                with pytest.raises(RuntimeError, match="HCCL has no product of bfloat16"):
                    dist.all_reduce(everyones[rank].npu(), op)
                continue
            dist.all_reduce(x := everyones[rank].npu(), op)
            same(x, function(function(*everyones[:2]), everyones[2]))


def test_reductions_round_after_each_rank():
    on_server(3, reductions)


def point_to_point(rank):
    following, previous = (rank + 1) % 3, (rank - 1) % 3
    if rank == 0:
        dist.send(data(0, 5).npu(), 2)
    elif rank == 2:
        dist.recv(x := blank(5), 0)
        same(x, data(0, 5))
    ring = [
        dist.P2POp(dist.irecv, x := blank(4, dtype=torch.long), previous),
        dist.P2POp(dist.isend, data(rank, 4, dtype=torch.long).npu(), following),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(x, data(previous, 4, dtype=torch.long))

    # Far more than a socket holds, to both neighbours, with receives that come last.
    sent, arrived = data(rank, 2, 400, 3).npu(), blank(2, 400, 3)
    batch = [
        dist.P2POp(op, row, peer)
        for op, tensor, peers in (
            (dist.isend, sent, (following, previous)),
            (dist.irecv, arrived, (previous, following)),
        )
        for rows, peer in zip(tensor, peers, strict=True)
        for row in rows
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(arrived, torch.stack([data(previous, 2, 400, 3)[0], data(following, 2, 400, 3)[1]]))


@pytest.mark.quick
def test_send_recv_and_a_batched_ring():
    on_server(3, point_to_point)


def the_host_runs_ahead(rank):
    first, second = dist.new_group(), dist.new_group()
    for group in (first, second):
        dist.barrier(group)
    x, y = torch.ones(2, device="npu"), torch.full([2], 5.0, device="npu")
    calls = [(x, first), (y, second), (x, first)]
    if rank == 1:
        meet("started")
        calls = calls[1:] + calls[:1]
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in calls]
    if rank == 0:
        assert not any(work.is_completed() for work in works)
        assert (torch.ones(1, device="npu") + 1).item() == 2
        meet("started")
    for work in works:
        work.wait()
    return x.tolist(), y.tolist()


def test_async_collectives_block_neither_the_host_nor_other_groups():
    assert on_server(2, the_host_runs_ahead) == [([4, 4], [10, 10])] * 2


def many_queued(rank):
    x, threads = torch.ones(1, device="npu"), len(os.listdir("/proc/self/task"))
    dist.all_reduce(x)
    if rank == 1:
        meet("queued")
    for _ in range(500):
        dist.all_reduce(x, Op.MAX)
    if rank == 0:
        assert len(os.listdir("/proc/self/task")) < threads + 10
        meet("queued")
    return x.item()


def test_queued_collectives_share_one_thread():
    assert on_server(2, many_queued) == [2, 2]


def batch_norm_over_ranks(rank):
    parts = [data(other, 2 + other, 3, 5).requires_grad_() for other in range(2)]
    upstream, alone = data(7, 5, 3, 5), torch.nn.BatchNorm1d(3)
    alone.weight.data, alone.bias.data = data(8, 3), data(9, 3)
    shared = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone)).npu()
    (expected := alone(torch.cat(parts))).backward(upstream)
    x = parts[rank].detach().npu().requires_grad_()
    (result := shared(x)).backward(upstream.split([2, 3])[rank].npu())
    for parameter in shared.parameters():
        dist.all_reduce(parameter.grad)

    def rest(norm):
        return norm.weight.grad, norm.bias.grad, norm.running_mean, norm.running_var

    torch.testing.assert_close(
        (result, x.grad, *rest(shared)),
        (expected.split([2, 3])[rank], parts[rank].grad, *rest(alone)),
        check_device=False,
        atol=2e-5,
        rtol=2e-5,
    )


def test_sync_batch_norm_is_batch_norm_of_the_whole_batch():
    on_server(2, batch_norm_over_ranks)


def groups_and_meshes(rank):
    odd = dist.new_group([1, 3])
    if rank % 2:
        dist.broadcast(x := data(rank, 3).npu(), 3, odd)
        same(x, data(3, 3))
    mesh = init_device_mesh("npu", (2, 2), mesh_dim_names=("data", "tensor"))
    dist.all_reduce(x := data(rank, 3).npu(), group=mesh.get_group("data"))
    same(x, data(rank % 2, 3) + data(rank % 2 + 2, 3))
    left, right = data(0, 4, 6), data(1, 6, 5)
    product = distribute_tensor(left, mesh, [Shard(0), Shard(1)]) @ distribute_tensor(
        right, mesh, [Replicate(), Shard(0)]
    )
    torch.testing.assert_close(product.full_tensor().cpu(), left @ right)


@pytest.mark.quick
def test_subgroups_and_a_device_mesh():
    on_server(4, groups_and_meshes)


def counted_collectives(rank):
    x = torch.ones(4, 8, device="npu")
    with sim.counters() as counted:
        dist.all_reduce(x)
        dist.all_reduce(x.half())
        dist.all_gather_into_tensor(blank(8, 8), x)
        dist.reduce_scatter_tensor(blank(2, 8), x)
        dist.broadcast(x, 0)
        (dist.send if rank == 0 else dist.recv)(x[0], 1 - rank)
        torch.npu.synchronize()
    return counted.collectives, counted.collective_bytes


def test_counters_show_collectives_and_their_bytes():
    for (calls, sizes), own in zip(
        on_server(2, counted_collectives), ("send", "recv"), strict=True
    ):
        assert calls == dict(all_reduce=2, all_gather=1, reduce_scatter=1, broadcast=1, **{own: 1})
        assert sizes == dict(
            all_reduce=128 + 64, all_gather=256, reduce_scatter=128, broadcast=128, **{own: 32}
        )


def in_a_graph(rank, mode):
    def step(x):
        group = dist.group.WORLD
        return (
            functional.all_reduce(x, "max", group) + 0,
            functional.all_reduce(x.bfloat16(), "sum", group) + 0,
            functional.all_gather_tensor(x, 0, group) + 0,
            functional.reduce_scatter_tensor(x, "sum", 0, group) + 0,
            functional.broadcast(x, 1, group) + 0,
            functional.all_to_all_single(x, [2, 2], [2, 2], group) + 0,
        )

    first, second = data(0, 4, 3), data(1, 4, 3)
    mine = slice(2 * rank, 2 * rank + 2)
    expected = (
        *(first.max(second), first.bfloat16() + second.bfloat16(), torch.cat([first, second])),
        *((first + second)[mine], second, torch.cat([first[mine], second[mine]])),
    )
    for actual, right in zip(mode.compile(step)(data(rank, 4, 3)), expected, strict=True):
        same(actual, right)


@in_modes(NPU, GE, NPU_INDUCTOR)
def test_functional_collectives(mode):
    on_server(2, in_a_graph, mode)


def patched_calls_under_ge(rank):
    import torchair

    torchair.patch_for_hcom()

    def swap(x):  # No output needs the sends, and the outputs ask for the second message first.
        if rank == 0:
            dist.send(x + 1, 1)
            dist.send(x + 2, 1)
            return x + 2, x + 1
        first, second = torch.empty_like(x), torch.empty_like(x)
        dist.recv(first, 0)
        dist.recv(second, 0)
        return second + 0, first + 0

    assert [each.item() for each in GE.compile(swap)(torch.zeros(1))] == [2, 1]

    def uneven(x):
        own, whole = x.new_empty(1 + 2 * rank, 3), torch.empty_like(x)
        torch_npu.distributed.reduce_scatter_tensor_uneven(own, x, [1, 3])
        torch_npu.distributed.all_gather_into_tensor_uneven(whole, own, [1, 3])
        dealt = functional.all_to_all_single(x, [1 + 2 * rank] * 2, [1, 3], dist.group.WORLD)
        return whole + 0, dealt + 0

    everyones = [data(other, 4, 3) for other in range(2)]
    whole, dealt = GE.compile(uneven)(everyones[rank])
    same(whole, sum(everyones))
    same(dealt, torch.cat([theirs.split([1, 3])[rank] for theirs in everyones]))


def test_sends_and_uneven_collectives_under_ge():
    on_server(2, patched_calls_under_ge)


def in_an_aclgraph(rank):
    x, graph = torch.zeros(3, device="npu"), torch.npu.NPUGraph()
    dist.all_reduce(x)
    with torch.npu.graph(graph):
        dist.all_reduce(doubled := 2 * x)
        result = doubled + 1
    for step in range(2):
        x.copy_(data(rank + step, 3))
        with sim.counters() as counted:
            graph.replay()
        same(result, 2 * data(step, 3) + 2 * data(step + 1, 3) + 1)
        assert counted.collectives == {"all_reduce": 1}


def test_an_aclgraph_replays_its_collectives():
    on_server(2, in_an_aclgraph)


def assert_fails(message, call, *arguments):
    """The failure may show only at the next launch."""

    def call_and_launch():
        call(*arguments)
        torch.ones(1, device="npu")

    with pytest.raises(RuntimeError, match=message):
        call_and_launch()


def with_a_dead_rank(rank, call):
    dist.all_reduce(x := torch.ones(2, device="npu"))
    if call == "recv" and rank != 0:
        (dist.send if rank == 2 else dist.recv)(x, 3 - rank)
    torch.npu.synchronize()
    meet("warm")
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if call == "recv" and rank == 0:
        return
    calls = {
        "all_reduce": lambda: dist.all_reduce(x),
        "barrier": dist.barrier,
        "recv": lambda: dist.recv(x, 2),
    }
    for _ in range(2):  # The communicator stays broken.
        assert_fails("on card 2 has died", calls[call])


@pytest.mark.parametrize(
    "call", [pytest.param("all_reduce", marks=pytest.mark.quick), "barrier", "recv"]
)
def test_a_dead_rank_makes_the_others_raise(call):
    on_server(3, with_a_dead_rank, call, dying=[2])


def with_a_failed_collective(rank):
    dist.all_reduce(x := torch.ones(2, device="npu"))
    torch.npu.synchronize()
    store = dist.group.WORLD.get_group_store()
    if rank == 1:
        if (child := os.fork()) == 0:  # It outlives its parent, as a data loader's worker may.
            signal.pause()
        store.set("child", str(child))
        os._exit(0)
    work = dist.all_reduce(x, async_op=True)
    try:
        eventually(work.is_completed)
    finally:
        os.kill(int(store.get("child")), signal.SIGKILL)
    assert (torch.ones(1, device="npu") + 1).item() == 2
    for _ in range(2):
        assert_fails("has died", work.wait)


def test_a_failure_raises_wherever_its_result_is_needed_and_nowhere_else():
    on_server(2, with_a_failed_collective, dying=[1])


def other_collective(rank, x):
    dist.all_reduce(x) if rank else dist.broadcast(x, 0)


def other_size(rank, x):
    dist.broadcast(x[: 2 + rank], 0)


def other_parts(rank, x):
    dist.all_to_all_single(x.clone(), x, [1, 3], [3, 1])


def other_dtype(rank, x):
    dist.all_reduce(x.int() if rank else x)


def both_send(rank, x):
    dist.send(x, 1 - rank)


def one_card(rank, x):
    torch.npu.set_device(0)
    dist.all_reduce(x.to("npu:0"))


def misuse(rank, mistake, message):
    assert_fails(message, mistake, rank, torch.ones(4, device="npu"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (other_collective, r"card \d is in (all_reduce|broadcast)\(.*\), but rank \d expects"),
        (other_size, r"is in broadcast\((2|3) float32, from rank 0\), but"),
        (other_parts, r"rank \d sends \d+ bytes, but rank \d expects"),
        (other_dtype, r"is in all_reduce\(sum of 4 (int32|float32)\)"),
        (both_send, "deadlock: rank . on card . is in send"),
        (one_card, "ranks 0 and 1 are both on card 0. Give each its own"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_ranks_that_disagree_all_raise(mistake, message):
    on_server(2, misuse, mistake, message)


def with_an_absent_rank(rank, variable):
    x = torch.ones(2, device="npu")
    if variable == "HCCL_EXEC_TIMEOUT":
        dist.barrier()
    if rank == 0:
        os.environ[variable] = "1"
        assert_fails(f"rank 1 .*did not arrive within 1 s.*{variable}", dist.all_reduce, x)
    meet("over")


@pytest.mark.parametrize("variable", ["HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT"])
def test_a_rank_that_never_comes_is_named_at_the_timeout(variable):
    on_server(2, with_an_absent_rank, variable)
