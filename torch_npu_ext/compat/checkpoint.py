"""Activation checkpointing, and the policy that a selective checkpoint asks about one op."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    _CachedTorchDispatchMode,
    _CachingTorchDispatchMode,
)

from torch_npu_ext.compat.torch_import import TORCH


def checkpoint(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """torch's non-reentrant one. If `function` raises, no hook of its own stays in force."""
    try:
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **options)
    except BaseException as error:
        # These releases leave their hooks on for as long as the traceback holds their frame.
        if TORCH < (2, 13):
            traceback.clear_frames(error.__traceback__)
        raise


def stand_in_for(op: Any, original: Any, while_true: Callable[[], bool]) -> None:
    """A policy is asked about `original` in place of `op`, and about `op` if it has no wish."""

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # Older releases ask the policy again in backward. The others keep none there.
        if (policy := getattr(mode, "policy_fn", None)) is None:
            return mode.__torch_dispatch__(func, types, args, kwargs)

        def asking_for_both(context: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
            wish = policy(context, original, *args, **kwargs)
            if wish in (False, CheckpointPolicy.PREFER_RECOMPUTE):
                return policy(context, op, *args, **kwargs)
            return wish

        if while_true():
            mode.policy_fn = asking_for_both
        try:
            return mode.__torch_dispatch__(func, types, args, kwargs)
        finally:
            mode.policy_fn = policy

    for mode_class in (_CachingTorchDispatchMode, _CachedTorchDispatchMode):
        torch.library.register_torch_dispatch(op, mode_class, rule)
