"""The two sends on the CPU, by every byte of every window."""

import contextlib
import math
import random

import afd_oracle as oracle
import numpy as np
import pytest
import torch
from afd_harness import GIVE_UP_S, assert_waiting, started
from afd_ranks import both_transports, eventually
from afd_sides import Cluster, int32

from torch_npu_ext import afd


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def idle_cluster():
    """For calls that are refused."""
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, "shm")


@both_transports
@pytest.mark.parametrize("seed", range(6))
def test_random_sends_write_exactly_the_specified_bytes(stack, transport, seed):
    draw, values = random.Random(seed), torch.Generator().manual_seed(seed)
    hidden, dtype = (1, 31, 64, 203, 1024, 1100)[seed], oracle.HALVES[seed // 3]
    batch, routed, shared = draw.randint(1, 5), draw.randint(1, 4), seed % 3
    sizes = {"batch": batch, "routed": routed, "shared": shared, "hidden": hidden}
    cluster = Cluster(stack, transport, **sizes, ffn_first=seed < 2, quant_mode=2 * (seed % 2))
    for session, micro_batch in np.ndindex(2, 2):
        table = torch.randint(1000, (3, 4 + shared, 8), generator=values, dtype=torch.int32)
        table[..., 0] = table[..., 0] % 3 + 1
        table[..., 1:6:2] = table[..., 1:6:2] % 3 + cluster.ffn[0]
        arguments = cluster.tokens(
            session,
            micro_batch,
            x=oracle.awkward(1, hidden, batch, dtype=dtype, random=values).mT,
            layer_id=int32([draw.randrange(3)]),
            expert_ids=int32([[draw.sample(range(4), routed) for _ in range(batch)]]),
            expert_rank_table=table,
            sync_flag=micro_batch,
            active_mask=(torch.rand(1, batch, generator=values) < 0.6) if session else None,
        )
        if cluster.quant_mode and micro_batch:
            arguments["scales"] = torch.rand(3 if session else 1, 4 + shared, hidden) + 0.5
        afd.attention_to_ffn(**arguments)
        cluster.expect_tokens(arguments)

    places = list(np.ndindex(2, 2, batch, cluster.slots))
    draw.shuffle(places)
    names = ("session_ids", "micro_batch_ids", "token_ids", "expert_offsets")
    for count in (0, len(places) - 1):
        arguments = cluster.results(
            x=oracle.awkward(len(places), hidden, dtype=dtype, random=values),
            **dict(zip(names, int32([*places[:-1], [-1] * 4]).T, strict=True)),
            actual_token_num=torch.tensor([count]),
            token_data_shape=[2, batch, cluster.slots, hidden + seed],
            attn_rank_table=int32(cluster.attention[::-1]) if seed < 4 else None,
        )
        afd.ffn_to_attention(**arguments)
        oracle.send_results(cluster.model, **arguments)
        eventually(cluster.matches)
    cluster.check_nothing_was_sent()


def test_quantising_ties_zeros_and_non_finite_rows(stack):
    cluster = Cluster(stack, "shm", batch=5, routed=1, shared=0, hidden=32, quant_mode=2)
    x = torch.zeros(1, 5, 32, dtype=torch.bfloat16)
    x[0, 0, :7] = torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -1.5, -127])
    x[0, 2, 3], x[0, 3, 5], x[0, 4, 0] = math.inf, math.nan, 1e-39
    afd.attention_to_ffn(**cluster.tokens(x=x))
    rows = cluster.windows[2].window[512:][: 5 * 512].view(5, 512)
    assert rows[0, :8].tolist() == [127, 0, 2, 2, 0, -2, -127, 0]
    assert not rows[1:, :32].any()
    scales = rows[:, 32:36].contiguous().view(torch.float32).flatten()
    oracle.assert_same_bits(scales, torch.tensor([1, 0, math.inf, math.nan, 0]))


@both_transports
def test_a_record_is_not_overwritten_before_every_receiver_has_taken_it(stack, transport):
    cluster = Cluster(stack, transport)
    first, second = cluster.tokens(), cluster.tokens()
    afd.attention_to_ffn(**first)
    cluster.expect_tokens(first)

    def take(rank):
        afd.ffn_worker_scheduler_(cluster.holders[rank].get_schedule_context_tensor(), timeout_s=0)
        cluster.remember()

    take(2)
    message = r"ranks 3 have not taken the previous message of session 0, micro-batch 0\. Nothing"
    with pytest.raises(TimeoutError, match=message):
        afd.attention_to_ffn(**second, timeout_s=0.3 if transport == "gloo" else 0)
    waiting = started(afd.attention_to_ffn, **second)
    assert_waiting(waiting)
    assert cluster.matches()
    before = cluster.model[3].copy()
    before.view(np.int32)[0], before.view(np.int32)[2:11] = 0, 0x7F7F7F7F
    cluster.model[3] = before
    afd.ffn_worker_scheduler_(cluster.holders[3].get_schedule_context_tensor())
    waiting.result(GIVE_UP_S)  # although rank 4, which gets no row, has not taken its signal
    cluster.expect_tokens(second)


@both_transports
@pytest.mark.parametrize(("late", "sends_tokens"), [(3, True), (1, False)])
def test_nothing_is_sent_before_the_receivers_holder_exists(stack, transport, late, sends_tokens):
    cluster = Cluster(stack, transport, holders={0, 1, 2, 3, 4} - {late})
    send = afd.attention_to_ffn if sends_tokens else afd.ffn_to_attention
    arguments = cluster.tokens() if sends_tokens else cluster.results()
    with pytest.raises(TimeoutError, match=f"rank {late} has no holder on its window"):
        send(**arguments, timeout_s=0.3)
    waiting = started(send, **arguments)
    assert_waiting(waiting)
    assert cluster.matches()
    cluster.holders[late] = cluster.create_holder(late)
    waiting.result(GIVE_UP_S)
    flag = 0 if sends_tokens else 1 * 3 + 1
    eventually(lambda: cluster.windows[late].window.view(torch.int32)[flag] == 1)


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda cluster: cluster.holders[0].stop_schedule(), "the schedule was stopped"),
        (lambda cluster: cluster.windows[0].close(), "this rank has closed its windows"),
        (lambda cluster: cluster.windows[3].close(), "rank 3 has closed its windows"),
    ],
)
def test_a_waiting_send_can_be_ended(stack, end, message):
    cluster = Cluster(stack, "shm")
    afd.attention_to_ffn(**cluster.tokens())
    cluster.remember()
    waiting = started(afd.attention_to_ffn, **cluster.tokens())
    assert_waiting(waiting)
    end(cluster)
    with pytest.raises(RuntimeError, match=message):
        waiting.result(GIVE_UP_S)
    cluster.check_nothing_was_sent()


def table_with(column, value):
    table = int32([[[1, 2, 0]] * 5])
    table[0, 4, column] = value
    return {"expert_rank_table": table}


def shapes(micro_batches=2, stride=256):
    return {
        "ffn_token_info_table_shape": [2, micro_batches, 11],
        "ffn_token_data_shape": [2, micro_batches, 3, 3, stride],
        "attn_token_info_table_shape": [micro_batches, 3, 3],
    }


BAD_TOKENS = {
    r"expert_ids\[0, 2, 1\] is 4, but it must be from 0 to 3": {
        "expert_ids": int32([[[0, 1], [0, 1], [0, 4]]])
    },
    r"expert_ids\[0, 0, 0\] is -1": {"expert_ids": int32([[[-1, 1]] * 3])},
    r"the replica count in expert_rank_table\[0, 4, 0\] is 0": table_with(0, 0),
    r"the replica count in .* is 2, but it must be from 1 to 1": table_with(0, 2),
    r"the rank in expert_rank_table\[0, 4, 1\] is 5, but it must be from 0 to 4": table_with(1, 5),
    r"the rank in .* is -1": table_with(1, -1),
    r"the rank to write to is 1, but it must have an ffn holder": table_with(1, 1),
    r"the local expert id in .* is -1": table_with(2, -1),
    r"the local expert id in .* is 1000000": table_with(2, 10**6),
    r"session_id is 2, but it must be from 0 to 1": {"session_id": int32([2])},
    r"micro_batch_id is -1": {"micro_batch_id": int32([-1])},
    r"layer_id is 1, but it must be from 0 to 0": {"layer_id": int32([1])},
    r"group is 'nobody', but": {"group": "nobody"},
    r"world_size is 6, but the group has 5": {"world_size": 6},
    r"world_size is 2, but it must be above the 2 sessions": {"world_size": 2},
    r"ffn_start_rank_id is 3, but it must be from 0 to 2": {"ffn_start_rank_id": 3},
    r"is \(2, 3, 3\), but the holder of rank 2 has \(4, 3, 3\)": shapes(micro_batches=1),
    r"in bytes is 128, but attn_to_ffn_token_size is 512 on rank 2": shapes(stride=64),
    r"is 39 elements, but a row of x takes 80 bytes": shapes(stride=39),
    r"ffn_token_info_table_shape is \[2, 2, 9\], but .* makes it \[2, 2, 11\]": {
        "ffn_token_info_table_shape": [2, 2, 9]
    },
    r"attn_token_info_table_shape is \[2, 3\]": {"attn_token_info_table_shape": [2, 3]},
    r"ffn_token_data_shape is \[2, 0, 3, 3, 256\]": shapes(micro_batches=0),
    r"the dtype of x is torch.float32": {"x": torch.zeros(1, 3, 40)},
    r"the shape of x is \[1, 2, 40\], but it must be \[1, 3,": {"x": torch.zeros(1, 2, 40).half()},
    r"the dtype of expert_ids is torch.int64": {"expert_ids": torch.zeros(1, 3, 2).long()},
    r"the top-k of expert_ids is 4": {"expert_ids": torch.zeros(1, 3, 4).int()},
    r"the shape of expert_rank_table is \[1, 5, 3\], but it must be \[layers, 4,": {
        "moe_expert_num": 3
    },
    r"room for a count": {"expert_rank_table": torch.ones(1, 5, 2).int()},
    r"scales are only for quant_mode=2": {"scales": torch.ones(1, 5, 40)},
    r"the shape of scales": {"scales": torch.ones(1, 4, 40), "quant_mode": 2},
    r"the shape of active_mask": {"active_mask": torch.ones(3).bool()},
    r"quant_mode is 1, but it must be 0 or 2": {"quant_mode": 1},
    r"sync_flag is 2": {"sync_flag": 2},
}
BAD_RESULTS = {
    r"session_ids\[2\] is 5, but it must be from 0 to 4": {"session_ids": int32([0, 1, 5])},
    r"session_ids\[1\] is 1, but it must be from 0 to 0": {"attn_rank_table": int32([0])},
    r"attn_rank_table\[1\] is 7": {"attn_rank_table": int32([0, 7])},
    r"the rank to write to is 3, but it must have an attention": {"session_ids": int32([0, 1, 3])},
    r"micro_batch_ids\[2\] is 2": {"micro_batch_ids": int32([0, 1, 2])},
    r"token_ids\[2\] is -1": {"token_ids": int32([0, 1, -1])},
    r"expert_offsets\[2\] is 3": {"expert_offsets": int32([0, 1, 3])},
    r"actual_token_num is 4, but it must be from 0 to 3": {"actual_token_num": torch.tensor([4])},
    r"the size of the window of rank 0 is 20480, but the shape lists need": {
        "token_data_shape": [2, 3, 3, 4096]
    },
    r"the holder of rank 0 has \(2, 3, 3\)": {
        "token_data_shape": [2, 4, 3, 40],
        "token_info_table_shape": [2, 4, 3],
    },
    r"token_info_table_shape is \[1, 3, 3\]": {"token_info_table_shape": [1, 3, 3]},
    r"the hidden size of x is 40, but": {"token_data_shape": [2, 3, 3, 39]},
    r"the shape of token_ids is \[2\]": {"token_ids": int32([0, 1])},
}


@pytest.mark.parametrize("message", BAD_TOKENS)
def test_bad_tokens_are_refused_before_any_byte_is_written(idle_cluster, message):
    with pytest.raises(RuntimeError, match=f"attention_to_ffn: .*{message}"):
        afd.attention_to_ffn(**idle_cluster.tokens(**BAD_TOKENS[message]))
    assert idle_cluster.matches()


@pytest.mark.parametrize("message", BAD_RESULTS)
def test_bad_results_are_refused_before_any_byte_is_written(idle_cluster, message):
    with pytest.raises(RuntimeError, match=f"ffn_to_attention: .*{message}"):
        afd.ffn_to_attention(**idle_cluster.results(**BAD_RESULTS[message]))
    assert idle_cluster.matches()


def test_a_mask_needs_the_senders_own_holder_which_would_erase_its_flags(stack):
    cluster = Cluster(stack, "gloo", holders=[1, 2, 3, 4])
    with pytest.raises(RuntimeError, match="active_mask needs an attention holder"):
        afd.attention_to_ffn(**cluster.tokens(active_mask=torch.tensor([[True, True, False]])))
    cluster.check_nothing_was_sent()


@pytest.mark.parametrize(("given", "sent"), [("float32", "bfloat16"), ("float16", "float16")])
def test_autocast_narrows_only_float32_rows(stack, given, sent):
    cluster = Cluster(stack, "shm")
    tokens, results = cluster.tokens(sync_flag=1), cluster.results()
    with torch.autocast("cpu", torch.bfloat16):
        afd.attention_to_ffn(**tokens | {"x": tokens["x"].to(getattr(torch, given))})
        afd.ffn_to_attention(**results | {"x": results["x"].to(getattr(torch, given))})
    oracle.send_results(cluster.model, **results | {"x": results["x"].to(getattr(torch, sent))})
    cluster.expect_tokens(tokens | {"x": tokens["x"].to(getattr(torch, sent))})
