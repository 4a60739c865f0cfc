"""Attention with mods, as PyTorch custom ops. The names in `__all__` are the public API."""

# This must come before anything else imports torch.
from torch_npu_ext.compat import torch_import as _torch_import  # noqa: F401

# isort: split
from torch_npu_ext import afd as afd
from torch_npu_ext.attention.block_mask import create_block_mask
from torch_npu_ext.attention.explanation import explain
from torch_npu_ext.attention.flex import flex_attention
from torch_npu_ext.attention.kv_cache import write_kv_cache
from torch_npu_ext.attention.sharded.balance import balanced_order
from torch_npu_ext.attention.varlen import varlen_attn
from torch_npu_ext.compat import transformers as _transformers
from torch_npu_ext.integrations import alias as _alias
from torch_npu_ext.integrations import torch_flex_on_npu as _torch_flex_on_npu
from torch_npu_ext.integrations.moe.split import split_moe
from torch_npu_ext.integrations.redirect import patch, unpatch
from torch_npu_ext.integrations.sharded_batch import shard_batch
from torch_npu_ext.integrations.transformers import register_transformers

__all__ = [
    "afd",
    "balanced_order",
    "create_block_mask",
    "explain",
    "flex_attention",
    "patch",
    "register_transformers",
    "shard_batch",
    "split_moe",
    "unpatch",
    "varlen_attn",
    "write_kv_cache",
]

_transformers.hide_unloadable_torch_npu()
_alias.install_with_torch_npu()
_torch_flex_on_npu.install_with_torch_npu()
