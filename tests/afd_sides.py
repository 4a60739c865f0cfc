"""Windows and holders for the tests of the data ops, in which the test plays the peers."""

import math

import afd_oracle as oracle
import numpy as np
import torch
from afd_harness import (
    ATTENTION,
    EMPTY,
    FFN,
    Sizes,
    Worker,
    raw,
    up,
)
from afd_ranks import eventually, opened

from torch_npu_ext import afd

TOKEN_DTYPES = (*oracle.HALVES, torch.int8)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


class Cluster:
    """Two attention ranks and three FFN ranks, with a numpy model of their windows."""

    def __init__(self, stack, transport, *, batch=3, routed=2, shared=1, hidden=40, ffn_first=False,
                 quant_mode=0, holders=range(5)):  # fmt: skip
        self.batch, self.routed, self.slots, self.hidden = batch, routed, routed + shared, hidden
        self.quant_mode = quant_mode
        self.attention, self.ffn = ([3, 4], [0, 1, 2]) if ffn_first else ([0, 1], [2, 3, 4])
        self.stride = up(hidden + 36 if quant_mode else 2 * hidden)
        rows = 2 * 2 * batch * self.slots
        self.windows = stack.enter_context(
            opened([2048 + rows * up(2 * hidden + 64)] * 5, transport)
        )
        for windows in self.windows:
            windows.window.random_(generator=torch.Generator().manual_seed(0))
        self.holders = {rank: self.create_holder(rank) for rank in holders}
        eventually(lambda: all(w._group.peers[r].holder for w in self.windows for r in holders))
        self.remember()

    def create_holder(self, rank):
        sizes = (rank in self.attention, 2, 2, self.batch, self.slots, 9, self.stride, 512)
        window = self.windows[rank].window
        return afd.create_schedule_context_holder(*sizes, window, 0, window)

    def remember(self):
        self.model = [oracle.as_bytes(windows.window).copy() for windows in self.windows]

    def matches(self):
        pairs = zip(self.windows, self.model, strict=True)
        return all(np.array_equal(oracle.as_bytes(w.window), model) for w, model in pairs)

    def check_nothing_was_sent(self):
        for windows in self.windows:
            windows.close()  # which delivers whatever is on its way
        assert self.matches()

    def tokens(self, session=0, micro_batch=0, **changes):
        """Arguments that send slot 0 to the first FFN rank, and nothing to the last."""
        table = [
            [1, self.ffn[expert % 2], expert] for expert in range(4 + self.slots - self.routed)
        ]
        stride = self.stride // (1 if self.quant_mode else 2)
        return {
            "x": torch.randn(1, self.batch, self.hidden).half(),
            "session_id": int32([session]),
            "micro_batch_id": int32([micro_batch]),
            "layer_id": int32([0]),
            "expert_ids": int32([[list(range(self.routed))] * self.batch]),
            "expert_rank_table": int32([table]),
            "group": self.windows[self.attention[session]].name,
            "world_size": 5,
            "ffn_token_info_table_shape": [2, 2, 2 + self.batch * self.slots],
            "ffn_token_data_shape": [2, 2, self.batch, self.slots, stride],
            "attn_token_info_table_shape": [2, self.batch, self.slots],
            "moe_expert_num": 4,
            "quant_mode": self.quant_mode,
            "ffn_start_rank_id": self.ffn[0],
            **changes,
        }

    def results(self, **changes):
        return {
            "x": torch.randn(3, self.hidden).half(),
            "session_ids": int32([0, 1, 1]),
            "micro_batch_ids": int32([1, 0, 1]),
            "token_ids": int32([0, 1, 2]),
            "expert_offsets": int32([2, 1, 0]),
            "actual_token_num": torch.tensor([3]),
            "group": self.windows[self.ffn[0]].name,
            "world_size": 5,
            "token_info_table_shape": [2, self.batch, self.slots],
            "token_data_shape": [2, self.batch, self.slots, self.hidden],
            **changes,
        }

    def expect_tokens(self, arguments):
        oracle.send_tokens(self.model, self.attention[int(arguments["session_id"])], **arguments)
        eventually(self.matches)


class FfnSide(Worker):
    def __init__(self, device="cpu", hidden=50, seed=0):
        self.random, self.hidden = np.random.default_rng(seed), hidden
        sizes = Sizes(FFN, 3, 2, 4, 3, attn_to_ffn_token_size=512)
        self.rows = self.random.integers(256, size=(3, 2, 4, 3, 512), dtype=np.uint8)
        window = np.concatenate([np.zeros(up(sizes.info_bytes), np.uint8), self.rows.ravel()])
        super().__init__(sizes, window=torch.from_numpy(window).view(torch.int8).to(device))
        self.shape = [3, 4, 3, hidden]

    def arrive(self, session, micro_batch, choices=(0, 1, 3, 6, 10**6, EMPTY)):
        ids = self.random.choice(choices, 12)
        record = torch.tensor([1, 5, *ids], dtype=torch.int32)
        self.info[session, micro_batch].copy_(record)
        places = np.ndindex(4, 3)
        pairs = zip(ids, places, strict=True)
        return [(e, session, micro_batch, *place) for e, place in pairs if e < 10**6]

    def check_batch(self, outputs, arrivals, token_dtype, experts=7):
        y, groups, *origins, scales, count = (output.cpu() for output in outputs)
        arrivals = sorted(arrivals, key=lambda arrival: arrival[0])  # which is stable
        n, size = len(arrivals), self.hidden * TOKEN_DTYPES[token_dtype].itemsize
        assert (count.tolist(), y.dtype) == ([n], TOKEN_DTYPES[token_dtype])
        assert (y.shape, groups.shape) == ((36, self.hidden), (experts, 2))
        assert torch.stack(origins, 1)[:n].tolist() == [list(a[1:]) for a in arrivals]
        assert oracle.as_bytes(y[:n]).tolist() == [
            self.rows[a[1:]][:size].tolist() for a in arrivals
        ]
        if token_dtype == 2:
            assert raw(scales[:n]) == b"".join(bytes(self.rows[a[1:]][size:][:4]) for a in arrivals)
        ids = [arrival[0] for arrival in arrivals]
        expected = [[expert, ids.count(expert)] for expert in sorted(set(ids))]
        assert groups[: len(expected)].tolist() == expected
        assert not groups[len(expected) :][:1, 1].any()
        if self.window.is_cpu:
            unused = (y[n:], groups[len(expected) :], *(origin[n:] for origin in origins))
            unused += (scales[n if token_dtype == 2 else 0 :],)
            assert not any(oracle.as_bytes(part).any() for part in unused)


class AttentionSide(Worker):
    def __init__(self, device="cpu", hidden=150, dtype=torch.bfloat16, routed=4):
        sizes, random = Sizes(ATTENTION, 2, 3, 5, routed + 1), torch.Generator().manual_seed(0)
        self.rows = oracle.awkward(3, 5, routed + 1, hidden, dtype=dtype, random=random)
        self.rows[:, 4, 0, :4] = torch.tensor([math.inf, math.nan, 60000, 1e-7])[:hidden]
        self.rows[:, 3] = -0.0
        self.weights = oracle.awkward(5, routed, dtype=torch.float32, random=random)
        self.weights[3].abs_()
        info = torch.zeros(up(sizes.info_bytes), dtype=torch.int8)
        window = torch.cat([info, self.rows.view(torch.int8).flatten()])
        super().__init__(sizes, window=window.to(device))
        layer = torch.tensor([41], dtype=torch.int32, device=device)
        self.arguments = (self.context, self.weights.to(device), layer, hidden)
