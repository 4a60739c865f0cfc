"""The insides of torch's own flex_attention: its two higher-order ops, and its device check."""

from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch.nn.attention import flex_attention as torch_flex

FORWARD_OP, BACKWARD_OP = flex_attention, flex_attention_backward
NPU_AUTOCAST = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
HAS_DQ_WRITE_ORDER = hasattr(torch_flex, "_compute_dq_write_order_from_block_mask")


def handles_npu_autocast(op: Any) -> bool:
    falls_through = not op.non_fallthrough_keys.has(NPU_AUTOCAST)
    return bool(falls_through or op.has_kernel_for_dispatch_key(NPU_AUTOCAST))


def npu_autocast_kernel(op: Any) -> Any:
    return op.py_kernels.get(NPU_AUTOCAST)


def add_npu_autocast_kernel(op: Any, kernel: Callable[..., Any]) -> None:
    op.py_impl(NPU_AUTOCAST)(kernel)


def remove_npu_autocast_kernel(op: Any) -> None:
    del op.py_kernels[NPU_AUTOCAST]
    op._dispatch_cache.clear()


def device_check() -> Any:
    """The function of (query, key, value) that raises for a device that torch does not list."""
    return torch_flex._validate_device


def set_device_check(check: Any) -> None:
    torch_flex._validate_device = check


def set_dq_write_order(mask: torch_flex.BlockMask, dq_kv_order: bool) -> None:
    if not HAS_DQ_WRITE_ORDER:
        raise ValueError(
            "create_block_mask: compute_dq_write_order needs torch 2.13 or later, whose BlockMask "
            "can hold that order. Leave it out: only torch's GPU kernels read it."
        )
    orders = torch_flex._compute_dq_write_order_from_block_mask(mask, dq_kv_order=dq_kv_order)
    mask.dq_write_order, mask.dq_write_order_full = orders
    mask.dq_kv_order_spt = dq_kv_order
