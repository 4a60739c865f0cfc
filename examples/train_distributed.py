"""Trains a small language model on several NPUs, with DDP or FSDP2. Nothing here is simulator code.

    npu-ext sim -m torch.distributed.run --nproc-per-node 2 examples/train_distributed.py fsdp

Rank 0 then trains the same model alone, on the whole batch, and compares the weights.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch_npu
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_npu_ext as ext

VOCABULARY, WIDTH, HEADS, LENGTH, BATCH = 101, 64, 2, 32, 8


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.ones(2, WIDTH))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        qkv = self.qkv(torch_npu.npu_rms_norm(x, self.gains[0])[0])
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(ext.flex_attention(q, k, v, mask_mod=causal).transpose(1, 2).flatten(2))
        gates = self.up(torch_npu.npu_rms_norm(x, self.gains[1])[0])
        return x + self.down(torch_npu.npu_swiglu(gates))


def create_model():
    torch.manual_seed(0)
    layers = nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY)
    return nn.Sequential(*layers).npu()


def train(model, steps, rank=0, world_size=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(steps):
        random = torch.Generator().manual_seed(step)
        starts = torch.randint(VOCABULARY, (BATCH, 1), generator=random)
        tokens = ((starts + torch.arange(LENGTH + 1)) % VOCABULARY).chunk(world_size)[rank].npu()
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def distance(weights, model):
    return max((weights[name] - value).abs().max() for name, value in model.state_dict().items())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("strategy", choices=["ddp", "fsdp"])
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if BATCH % world_size:
        parser.error(f"{world_size} ranks cannot share a batch of {BATCH} evenly")

    model = create_model()
    if options.strategy == "ddp":
        model = DistributedDataParallel(model, device_ids=[torch.npu.current_device()])
    else:
        for module in (*model[1:3], model):
            fully_shard(module)
    train(model, options.steps, rank, world_size)
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))

    if rank == 0:
        alone = create_model()
        moved = distance(weights, alone)
        train(alone, options.steps)
        apart = distance(weights, alone)
        print(f"Weights moved by up to {moved:.2g}, and end within {apart:.2g} of one process's.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
