"""The policy of selective activation checkpointing, as it is asked about one op."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    _CachedTorchDispatchMode,
    _CachingTorchDispatchMode,
)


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
