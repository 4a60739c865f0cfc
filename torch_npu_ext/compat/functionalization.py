"""Effect tokens, functionalisation and lowering, for ops that a compiler must not move or copy."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch._library import simple_registry
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensorMode, PythonFunctionalizeAPI
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot


def give_effect_token(op: Any) -> None:
    simple_registry.singleton.find(op.name()).effect.register(EffectType.ORDERED)


def op_called_by(node: torch.fx.Node) -> Any:
    """Looks through the wrapper that threads an effect token."""
    has_token = node.target is torch.ops.higher_order.with_effects
    return node.args[1] if has_token else node.target


def register_functionalization(
    library: torch.library.Library, op: Any, rule: Callable[..., Any]
) -> None:
    """`rule(mode, op, types, args, kwargs)` replaces what AOTAutograd would make of the op."""
    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=library)


def functional_tensors(mode: Any) -> Any:
    """Wraps, unwraps and updates the tensors of the mode that a rule was given."""
    return PythonFunctionalizeAPI(mode)


def traced_node(tensor: Tensor) -> torch.fx.Node | None:
    """The node that gives this unwrapped tensor, if a graph is being recorded."""
    proxy_mode = get_proxy_mode()
    slot = proxy_mode and get_proxy_slot(tensor, proxy_mode.tracer, None)
    return slot.proxy.node if slot else None


def lower_as_mutation(op: Any, mutating: Any) -> None:
    """Has Inductor call `mutating` on the op's first argument, with the op's keywords."""

    def register(lowering: ModuleType) -> None:
        def lower(tensor: Any, *_: Any, **options: Any) -> Any:
            lowering.fallback_handler(mutating, add_to_fallback_set=False)(tensor, **options)
            return tensor

        lowering.register_lowering(op, type_promotion_kind=None)(lower)

    wrapt.register_post_import_hook(register, "torch._inductor.lowering")
