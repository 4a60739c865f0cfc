"""Trains a Llama whose packed sequences are split over the ranks, and compares with one process.

torchrun --nproc-per-node 2 examples/train_context_parallel.py
npu-ext sim -m torch.distributed.run --nproc-per-node 2 examples/train_context_parallel.py npu
"""

import argparse
import os

import torch_npu_ext as ext

# isort: split
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

ext.register_transformers()


def create_model(attention, device):
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    # Larger weights than usual make the loss depend on what each token sees.
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.to(device)


def packed_batch(step, device):
    """In place of a tokenized corpus: documents that count upwards, each from its own start."""
    spans = torch.randint(5, 60, (7, 2), generator=torch.Generator().manual_seed(step))
    documents = [{"input_ids": list(range(start, start + size))} for start, size in spans.tolist()]
    batch = transformers.DataCollatorWithFlattening()(documents)
    return {name: tensor.to(device) for name, tensor in batch.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("device", nargs="?", default="cpu", choices=["cpu", "npu"])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--balanced", action="store_true")
    options = parser.parse_args()
    device = options.device
    if device == "npu":
        import torch_npu

        torch_npu.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl" if device == "npu" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    split = DistributedDataParallel(create_model("npu_ext", device))
    alone = create_model("sdpa", device)
    optimizer = torch.optim.SGD([*split.parameters(), *alone.parameters()], lr=0.05)
    for step in range(options.steps):
        batch = packed_batch(step, device)
        optimizer.zero_grad()
        loss = split(**ext.shard_batch(split, batch, mesh, balanced=options.balanced)).loss
        loss.backward()
        loss = loss.detach() / mesh.size()
        dist.all_reduce(loss)

        expected = alone(**batch, use_cache=False).loss
        expected.backward()
        pairs = zip(split.parameters(), alone.parameters(), strict=True)
        apart = max((a.grad - b.grad).abs().max() / b.grad.abs().max() for a, b in pairs).item()
        if dist.get_rank() == 0:
            print(f"loss {loss:.5f}, alone {expected:.5f}; gradients within {apart:.0e}")
        if not (apart < 1e-4 and torch.isclose(loss, expected)):
            raise SystemExit("The ranks do not match the single process.")
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
