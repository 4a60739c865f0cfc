"""Runs a transformers model on our attention. Pass a model's name, or get a tiny random one."""

import sys

# This comes first: where torch_npu is installed but CANN is not, a plain `import torch` fails.
import torch_npu_ext as ext

# isort: split
import torch
from transformers import AutoModelForCausalLM, Gemma2Config

ext.register_transformers()

if len(sys.argv) > 1:
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], attn_implementation="npu_ext")
else:
    config = Gemma2Config(vocab_size=256, hidden_size=64, intermediate_size=64, num_hidden_layers=2)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="npu_ext").eval()

tokens = torch.tensor([[2, 100, 101, 102]])
print(model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=8).tolist())
