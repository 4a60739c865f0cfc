"""flex_attention as one PyTorch custom op. The names in `__all__` are the public API."""

from torch_npu_ext import _torch_import  # noqa: F401  (must come before anything imports torch)
from torch_npu_ext.attention.block_mask import create_block_mask
from torch_npu_ext.attention.explanation import explain
from torch_npu_ext.attention.flex import flex_attention
from torch_npu_ext.integrations.transformers import register_transformers

__all__ = ["create_block_mask", "explain", "flex_attention", "register_transformers"]
