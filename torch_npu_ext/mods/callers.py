"""Tells from the call stack that code is about to treat a stand-in unlike a tensor."""

import dis
import functools
from types import CodeType, FrameType

import torch

from torch_npu_ext.compat.autograd import autograd_function_applied_by

_TRUSTED_PACKAGES = ("torch", "torch_npu_ext")


def needs_real_tensor(caller: FrameType, outermost: CodeType) -> str | None:
    """Why the code that asks for a stand-in's class must not go on, if it must not."""
    if _tests_the_type(caller):
        return "a test of an argument's type"
    # autograd.Function.apply would run its forward on a stand-in, and silently lose its backward.
    name = None
    frame: FrameType | None = caller
    while frame is not None and frame.f_code is not outermost:
        name = autograd_function_applied_by(frame) or name
        frame = frame.f_back
    return f"the autograd.Function {name}" if name and frame is not None else None


def _tests_the_type(frame: FrameType) -> bool:
    if frame.f_code is torch.is_tensor.__code__:
        return True
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _TRUSTED_PACKAGES and frame.f_lineno in _isinstance_lines(frame.f_code)


@functools.lru_cache(maxsize=256)
def _isinstance_lines(code: CodeType) -> frozenset[int | None]:
    offsets = [step.offset for step in dis.get_instructions(code) if step.argval == "isinstance"]
    return frozenset(
        line for start, end, line in code.co_lines() if any(start <= at < end for at in offsets)
    )
