"""Lets Inductor compile for the simulated device, where triton-ascend cannot."""

from types import ModuleType

import wrapt

from torch_npu_ext.compat.torch_npu import keep_inductor_from_triton


def install() -> None:
    """Inductor takes seconds to import, so its backend waits until something else imports it."""
    keep_inductor_from_triton()
    wrapt.register_post_import_hook(_register, "torch._inductor.graph")


def _register(graph_module: ModuleType) -> None:
    from torch_npu_ext.sim import inductor_backend

    inductor_backend.register(graph_module)
