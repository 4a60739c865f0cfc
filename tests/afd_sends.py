"""Calls of the two sends at sizes that the NPU takes, and their check against the oracle.

There are four ranks. 0 and 1 are the attention sessions, and 2 and 3 hold the experts.
"""

import afd_oracle as oracle
import numpy as np
import torch
import torch.distributed as dist
from afd_harness import EMPTY
from npu_server import meet

HIDDEN, BATCH, ROUTED, EXPERTS, WINDOW_BYTES, UNWRITTEN = 1024, 3, 2, 7, 1 << 18, 0x11
SLOTS = ROUTED + 1


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def tokens(session=0, hidden=HIDDEN, layers=1, **changes):
    """Even experts have a replica on both FFN ranks."""
    random = torch.Generator().manual_seed(session)
    table = [[2 - e % 2, 3, 10 + e, 2, 20 + e] for e in range(EXPERTS + 1)]
    return {
        "x": oracle.awkward(1, BATCH, hidden, dtype=torch.bfloat16, random=random),
        "session_id": int32(session),
        "micro_batch_id": int32(2),
        "layer_id": int32(0),
        "expert_ids": torch.rand(1, BATCH, EXPERTS, generator=random).topk(ROUTED)[1].int(),
        "expert_rank_table": int32(*[table] * layers),
        "group": "a communicator",
        "world_size": 4,
        "ffn_token_info_table_shape": [2, 5, 2 + BATCH * SLOTS],
        "ffn_token_data_shape": [2, 5, BATCH, SLOTS, hidden + 256],
        "attn_token_info_table_shape": [5, BATCH, SLOTS],
        "moe_expert_num": EXPERTS,
        "ffn_start_rank_id": 2,
        **changes,
    }


def token_options():
    return {
        "scales": torch.rand(1, EXPERTS + 1, HIDDEN, generator=torch.Generator().manual_seed(5)),
        "active_mask": torch.tensor([[True, False, True]]),
        "quant_mode": 2,
        "sync_flag": 1,
    }


def results(rank=2, micro_batches=1, **changes):
    """The last row is beyond the count, so its indices may be anything."""
    random = torch.Generator().manual_seed(rank)
    return {
        "x": oracle.awkward(4, HIDDEN, dtype=torch.float16, random=random),
        "session_ids": int32(0, 1, 0, 99),
        "micro_batch_ids": int32(0, 0, 0, 99),
        "token_ids": int32(2, 0, 1, 99),
        "expert_offsets": int32(rank - 1, rank - 2, rank - 2, 99),
        "actual_token_num": torch.tensor([3]),
        "group": "a communicator",
        "world_size": 4,
        "token_info_table_shape": [micro_batches, BATCH, SLOTS],
        "token_data_shape": [micro_batches, BATCH, SLOTS, 2 * HIDDEN],
        **changes,
    }


def open_window(rank, group=None):
    """As the vendor's examples do it: only with the other side. Returns its name and bytes."""
    backend = (group or dist.group.WORLD)._get_backend(torch.device("npu"))
    name = backend.get_hccl_comm_name(rank)
    backend._window_register_and_exchange(WINDOW_BYTES, [2, 3] if rank < 2 else [0, 1])
    return name, backend._get_window_mem().view(torch.uint8)


def records_in(window):
    """A row for each of the 5 micro-batches of the 2 sessions."""
    return window[: 4 * 2 * 5 * (2 + BATCH * SLOTS)].view(np.int32).reshape(10, -1)


def reset(window, step):
    fresh = np.full(WINDOW_BYTES, UNWRITTEN, np.uint8)
    records = records_in(fresh)
    records[:, :2], records[:, 2:] = (0, 7), EMPTY
    window.copy_(torch.from_numpy(fresh))
    torch.npu.synchronize()
    meet(f"reset {step}")
    return [fresh.copy() for _ in range(4)]


def check_sends(rank, mode, send_tokens, send_results):
    """Each window must end with the oracle's bytes, with and without the optional arguments."""
    name, window = open_window(rank)
    for step, options in enumerate([{}, token_options()]):
        expected = reset(window, step)
        calls = [tokens(session, group=name, **options) for session in range(2)]
        for session, call in enumerate(calls):
            # The simulator leaves the flags of masked tokens unset, so the oracle's go to a copy.
            reached = [
                own.copy() if other == session else own for other, own in enumerate(expected)
            ]
            oracle.send_tokens(reached, session, **call)
        if rank < 2:
            mode.compile(lambda call: send_tokens(**call))(calls[rank])
        meet(f"tokens {step}")
        actual = window.cpu().numpy()
        # An int8 row is followed by 128 bytes, of which only the scale's 4 mean anything.
        ids = records_in(actual)[:, 2:]
        surplus = 124 * int((ids != EMPTY).sum()) if options else 0
        assert actual[actual != expected[rank]].tolist() == [0x5A] * surplus
        assert rank < 2 or (ids != EMPTY).any()

    for step, options in enumerate([{}, {"attn_rank_table": int32(1, 0)}], start=2):
        expected = reset(window, step)
        calls = {sender: results(sender, group=name, **options) for sender in (2, 3)}
        for call in calls.values():
            oracle.send_results(expected, **call)
        if rank >= 2:
            mode.compile(lambda call: send_results(**call))(calls[rank])
        meet(f"results {step}")
        assert np.array_equal(window.cpu().numpy(), expected[rank])
