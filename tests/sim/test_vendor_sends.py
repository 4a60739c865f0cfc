"""HCCL's windows and the vendor's two sends, between processes, and the device's op timeout."""

import pytest
import torch
import torch.distributed as dist
import torch_npu
from afd_harness import ATTENTION, FFN, Sizes, assert_waiting, started
from afd_sends import BATCH, HIDDEN, SLOTS, check_sends, int32, open_window, reset, results, tokens
from harness import GE, NPU, in_modes, moved
from npu_server import meet, on_server

from torch_npu_ext import afd, sim
from torch_npu_ext.sim import cann, state
from torch_npu_ext.sim.chips import CHIPS

pytestmark = pytest.mark.simulator
on_ranks = pytest.mark.processes


def send_tokens(**call):
    torch.ops.npu.npu_attention_to_ffn(**call)


def send_results(**call):
    torch.ops.npu.npu_ffn_to_attention(**call)


@on_ranks
@in_modes(NPU, GE)
def test_the_sends_write_what_the_oracle_writes(mode):
    on_server(4, check_sends, mode, send_tokens, send_results)


def signals_and_waits(rank):
    name, window = open_window(rank)
    reset(window, 0)
    record = window[: 4 * 5 * (2 + BATCH * SLOTS)].view(torch.int32).view(5, -1)[2]
    only_rank_3 = tokens(group=name, expert_rank_table=int32([[1, 3, 0]] * 8))
    call, flags = moved(only_rank_3, "npu"), []
    for step, sync_flag in enumerate([1, 0]):
        if rank == 0 and sync_flag:
            with sim.counters() as counted:
                send_tokens(**call, sync_flag=1)
            assert counted.collective_bytes == {"attention_to_ffn": BATCH * SLOTS * 2 * HIDDEN}
        elif rank == 0:  # Rank 3 has not taken the first one yet.
            assert_waiting(sending := started(send_tokens, **call, sync_flag=0))
        meet(f"sent {step}")
        flags.append(int(record[0]))
        meet(f"read {step}")
    if rank == 3:
        record[0] = 0
    if rank == 0:
        sending.result()
    meet("freed")
    return [*flags, int(record[0])]


@on_ranks
@pytest.mark.quick
def test_a_send_waits_for_its_record_and_sync_flag_chooses_who_is_signalled():
    assert on_server(4, signals_and_waits)[2:] == [[0, 0, 1], [1, 1, 1]]


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


BAD_TOKENS = [
    (tokens(hidden=512), "hidden size of x is 512, but it must be from 1024 to 8192"),
    (tokens(x=half(1, 513, HIDDEN)), "token count of x is 513"),
    (tokens(x=half(1, BATCH, HIDDEN).float()), "dtype of x is torch.float32"),
    (tokens(layers=2), "first size of expert_rank_table is 2"),
    (tokens(layer_id=int32(1)), "layer_id is 1, but it must be from 0 to 0"),
    (tokens(session_id=int32(2)), "session_id is 2"),
    (tokens(moe_expert_num=3), "row count of expert_rank_table is 8, but it must be from 3 to 7"),
    (tokens(expert_ids=int32([[0, 7]] * BATCH)), "entry of expert_ids is 7"),
    (tokens(expert_ids=int32([[4, 4]] * BATCH)), "must not repeat an id"),
    (tokens(expert_rank_table=int32([[0, 2, 0]] * 8)), "replica count in expert_rank_table is 0"),
    (
        tokens(expert_rank_table=int32([[1, 1, 0]] * 8)),
        "rank 0 has exchanged no window with rank 1",
    ),
    (tokens(quant_mode=1), "quant_mode is 1"),
    (tokens(scales=torch.ones(1, 8, HIDDEN)), "needs quant_mode=2"),
    (tokens(world_size=5), "world_size is 5, but it must be 4"),
    (tokens(attn_token_info_table_shape=[4, BATCH, SLOTS]), "attn_token_info_table_shape is"),
    (tokens(ffn_token_data_shape=[2, 5, BATCH, SLOTS, 2**21]), "must fit HCCL_BUFFSIZE"),
    (
        tokens(ffn_token_data_shape=[2, 5, BATCH, SLOTS, 2**14]),
        "of the window of rank ., which has",
    ),
]
BAD_RESULTS = [
    (results(micro_batches=2), "micro-batch count of the shapes is 2"),
    (results(token_data_shape=[1, BATCH, SLOTS, 8321]), "row stride in token_data_shape is 8321"),
    (results(actual_token_num=torch.tensor([5])), "actual_token_num is 5"),
    (results(actual_token_num=torch.tensor([4])), "entry of session_ids is 99"),
    (results(token_ids=int32(0, 1, BATCH, 0)), "entry of token_ids is 3"),
    (results(attn_rank_table=int32(0, 1, 0, 1)), "length of attn_rank_table is 4"),
]


def bad_calls(rank):
    name, window = open_window(rank)
    (fresh, *_), cases = reset(window, 0), {0: BAD_TOKENS, 2: BAD_RESULTS}.get(rank, [])
    for call, message in cases:
        with pytest.raises(RuntimeError, match=message):
            (send_results if rank else send_tokens)(**moved({**call, "group": name}, "npu"))
    meet("tried")
    assert window.cpu().numpy().tobytes() == fresh.tobytes()


@on_ranks
@pytest.mark.quick
def test_the_vendors_limits_are_enforced_and_nothing_is_written():
    on_server(4, bad_calls)


def communicators(rank):
    nothing = moved(results(actual_token_num=torch.tensor([0])), "npu")
    used, own = dist.new_group(), dist.new_group()
    dist.barrier(used)
    with pytest.raises(RuntimeError, match="collective has run, but the AFD sends need a comm"):
        send_results(**{**nothing, "group": open_window(rank, used)[0]})

    name, window = open_window(rank, own)
    assert window.device == torch.device("npu", rank)
    send_results(**{**nothing, "group": name})
    with pytest.raises(RuntimeError, match="the AFD sends need a communicator of their own"):
        dist.barrier(own)
    with pytest.raises(RuntimeError, match=r"Window memory .* registered repeatedly"):
        open_window(rank, own)
    with pytest.raises(RuntimeError, match="npu:7 has no HCCL communicator of that name"):
        send_results(**{**moved(nothing, "npu:7"), "group": name})
    dist.barrier()


@on_ranks
def test_the_sends_need_a_communicator_of_their_own_on_their_device():
    on_server(4, communicators)


def with_zero_copy(rank):
    with pytest.raises(RuntimeError, match="unsupported set HCCL_ZERO_COPY=1"):
        open_window(rank)


@on_ranks
def test_zero_copy_allows_no_window():
    on_server(1, with_zero_copy, TORCH_HCCL_ZERO_COPY="1")


def test_only_an_a3_has_the_sends(npu, monkeypatch):
    for chip in ("910B", "950"):
        monkeypatch.setattr(state, "chip", CHIPS[chip])
        for send, call in ((send_tokens, tokens()), (send_results, results())):
            with pytest.raises(RuntimeError, match=r"needs an Atlas A3 .*SIM_CHIP=A3"):
                send(**moved(call, npu))


def waits_in_vain(rank):
    assert cann.runtime().sim_op_timeout_s() == 547
    name, window = open_window(rank)
    reset(window, 0)
    torch_npu.npu.set_op_timeout_ms(50)
    if rank == 0:
        send_tokens(**(call := moved(tokens(group=name), "npu")))
        with pytest.raises(RuntimeError, match=r"npu_attention_to_ffn: .* op timeout, 0.05 s"):
            send_tokens(**call)
    meet("sent")
    sizes = Sizes(FFN if rank % 2 else ATTENTION, 2, 1, BATCH, SLOTS)
    holder = afd.create_schedule_context_holder(
        *sizes, **{sizes.window_name: window.view(torch.int8)}
    )
    context, ops = holder.get_schedule_context_tensor(), torch.ops.npu
    scales, layer = torch.ones(BATCH, SLOTS - 1).npu(), int32(0).npu()
    with pytest.raises(RuntimeError, match="the device ended this wait at its op timeout"):
        [
            lambda: ops.attention_worker_scheduler_(context),
            lambda: ops.ffn_worker_scheduler_(context),
            lambda: ops.npu_attention_worker_combine(context, scales, layer, 64, need_schedule=1),
            lambda: ops.npu_ffn_worker_batching(context, 8, [2, BATCH, SLOTS, 64], need_schedule=1),
        ][rank]()


@on_ranks
def test_the_device_ends_every_wait_at_the_op_timeout():
    on_server(4, waits_in_vain)
