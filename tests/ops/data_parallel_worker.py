"""Two Gloo ranks train on half a batch each. The oracle trains on the whole."""

import copy
import sys

import torch
import torch.distributed as dist
from harness import assert_close, causal
from oracle import reference
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import torch_npu_ext as ext


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(8, 48)
        self.bias = torch.nn.Parameter(torch.randn(2, 39))
        self.attend = ext.flex_attention

    def forward(self, x):
        qkv = self.project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        out = self.attend(*qkv, lambda s, b, h, i, j: s + self.bias[h, i - j + 19], mask_mod=causal)
        return out.sum(1).float()


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model:  # each frees its bias after forward, and gathers it again for backward
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def work(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    original, batch = torch.nn.Sequential(Layer(), Layer()), torch.randn(4, 20, 8)
    whole = copy.deepcopy(original)
    for layer in whole:
        layer.attend = lambda *args, **kwargs: reference(*args, **kwargs)[0]
    whole(batch).square().mean().backward()

    for wrap in (torch.nn.parallel.DistributedDataParallel, shard):
        for compiled in (False, True):
            model = copy.deepcopy(original)
            for layer in model if compiled else ():
                layer.compile(backend="aot_eager")
            wrapped = wrap(model)
            wrapped(batch.chunk(2)[rank]).square().mean().backward()
            for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
                grad = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
                assert_close(grad, theirs.grad)
            print("matches", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (sys.argv[1],), nprocs=2)
