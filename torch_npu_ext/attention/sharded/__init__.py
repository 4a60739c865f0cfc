"""flex_attention on DTensors. Only a call with one imports torch.distributed.tensor."""
