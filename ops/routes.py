"""The planner: which kernels serve a call, and why."""

import functools
from typing import Any, NamedTuple

import torch

from torch_npu_ext._warnings import warn_once
from torch_npu_ext.cpu import kernels as cpp_kernels
from torch_npu_ext.jit.toolchain import CompilerMissing, host_toolchain
from torch_npu_ext.portable import kernels as portable_kernels

AUTO = "auto"
ROUTES = ("cpp", "fused", "portable")
KERNELS: dict[str, Any] = {"cpp": cpp_kernels, "portable": portable_kernels}
_CPU = torch.device("cpu")


class Route(NamedTuple):
    name: str
    reason: str
    way_out: str | None = None  # set if the user expects a faster route and can have it

    def warn_if_unexpected(self) -> None:
        if self.way_out:
            warn_once(
                f"flex_attention: taking the slower portable route, because {self.reason}. "
                + self.way_out
            )


def plan_route(
    device: torch.device,
    requested: str,
    outside: str | None = None,
    best_on_npu: Route | None = None,
) -> Route:
    """`outside` says how a mod leaves the closed set, if one does."""
    if requested != AUTO and requested not in ROUTES:
        raise ValueError(
            f"flex_attention: kernel_options['route'] is {requested!r}. "
            f"Choose one of {', '.join(map(repr, ROUTES))}, or leave it out."
        )
    if requested == "portable":
        return Route("portable", "kernel_options asks for it")
    route = best_on_npu or _best_route(device, outside)
    if requested not in (AUTO, route.name):
        reason = route.reason if route.name == "portable" else f"the tensors are on {device.type}"
        raise ValueError(
            f"flex_attention: kernel_options['route'] is {requested!r}, which cannot serve this "
            f"call: {reason}. Leave the option out, or pass 'portable'."
        )
    return route


def _best_route(device: torch.device, outside: str | None) -> Route:
    if outside:
        reason = f"{outside}, which is outside the closed set of scalar operations"
        return Route("portable", reason, "Rewrite the mod without it to get a fused kernel.")
    if device != _CPU and device.type != "cpu":  # the name is slow to get
        return Route("portable", f"there is no fused kernel for {device.type} tensors")
    try:
        toolchain = host_toolchain()
    except CompilerMissing as missing:
        reason = f"there is no C++ compiler: {missing}"
        return Route("portable", reason, "Install g++ or clang++, or point CXX at one.")
    return _cpp_route(toolchain.instruction_set)


@functools.cache
def _cpp_route(instruction_set: str) -> Route:
    return Route("cpp", f"the mods are inlined into a C++ kernel for {instruction_set}")
