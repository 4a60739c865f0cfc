"""One mixture-of-experts layer, written with the four data ops."""

import afd_oracle as oracle
import torch
from afd_harness import up

from torch_npu_ext import afd

BATCH, ROUTED, EXPERTS = 3, 2, 4


class Layer(torch.nn.Module):
    """Plays both ranks, so that no data edge leads from a send to the wait for it.

    `everyones` has the attention rank's windows and the FFN rank's. None leaves a side to another
    process.
    """

    def __init__(self, everyones, need_schedule, hidden=64, micro_batches=2):
        super().__init__()
        self.names, self.need_schedule = [w and w.name for w in everyones], need_schedule
        self.hidden, self.flags = hidden, [micro_batches, BATCH, ROUTED + 1]
        own = [windows for windows in everyones if windows]
        self.device, self.row_bytes = own[0].window.device, up(2 * hidden)
        self.patience = {"timeout_s": 0 if self.device.type == "cpu" else None}
        sizes = (1, *self.flags, EXPERTS + 1, self.row_bytes, self.row_bytes)
        self.holders = [
            w and afd.create_schedule_context_holder(mode, *sizes, w.window, 0, w.window)
            for mode, w in zip((1, 0), everyones, strict=True)
        ]
        for windows in own:  # a send with no patience needs the news of the holders
            windows._group.await_holders("Layer")
        self.contexts = [holder and holder.get_schedule_context_tensor() for holder in self.holders]
        table = [[[1, 1, expert] for expert in range(EXPERTS + 1)]]
        self.table = torch.nn.Buffer(torch.tensor(table, dtype=torch.int32))
        self.factors = torch.nn.Buffer(oracle.expert_factor(torch.arange(5), 0).bfloat16())
        self.to(self.device)

    def forward(self, attention, ffn, x, ids, weights, micro_batch):
        zero = torch.zeros_like(micro_batch)
        options = {"token_dtype": 1, "need_schedule": self.need_schedule, **self.patience}
        if attention is not None:
            self.send(x, ids, micro_batch, zero)
        if ffn is not None:
            self.serve(ffn, options)
        if attention is None:
            return None
        if not self.need_schedule:
            afd.attention_worker_scheduler_(attention, **self.patience)
        return afd.attention_worker_combine(attention, weights, zero, self.hidden, **options)[0]

    def send(self, x, ids, micro_batch, zero):
        flags = self.flags
        afd.attention_to_ffn(
            *(x[None], zero, micro_batch, zero, ids[None].int(), self.table, self.names[0], 2),
            *([1, flags[0], 2 + BATCH * (ROUTED + 1)], [1, *flags, self.row_bytes // 2], flags),
            EXPERTS,
            active_mask=torch.ones(1, BATCH, dtype=torch.bool, device=x.device),
            ffn_start_rank_id=1,
            **self.patience,
        )

    def serve(self, ffn, options):
        flags, hidden = self.flags, self.hidden
        if not self.need_schedule:
            afd.ffn_worker_scheduler_(ffn, **self.patience)
        rows, groups, *origins, _, count = afd.ffn_worker_batching(
            ffn, EXPERTS + 1, [1, *flags[1:], hidden], **options
        )
        # On the device, what follows the groups that hold all rows is garbage.
        ends = groups[:, 1].clamp(0, len(rows)).cumsum(0)
        group = (torch.arange(len(rows), device=ffn.device)[:, None] >= ends).sum(1)
        results = rows * self.factors[groups[:, 0][group]][:, None]
        afd.ffn_to_attention(results, *origins, count, self.names[1], 2, flags, [*flags, hidden])

    @property
    def config(self):
        sizes = {"hidden_size": self.hidden, "top_k": ROUTED, "batch_size": BATCH}
        return afd.Config(**sizes, experts=EXPERTS, shared_expert=True)

    def inputs(self, step):
        batch = oracle.random_batch(self.config, BATCH, torch.Generator().manual_seed(step))[:3]
        micro_batch = torch.tensor([step % self.flags[0]], dtype=torch.int32)
        return *self.contexts, *(tensor.to(self.device) for tensor in (*batch, micro_batch))

    def check(self, run):
        for step in range(3):
            inputs = self.inputs(step)
            expected = oracle.moe_layer(self.config, *(part.cpu() for part in inputs[2:5]), 0)
            result = run(*inputs)
            if self.holders[0]:
                oracle.assert_same_bits(result, expected)
