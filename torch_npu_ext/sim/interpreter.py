"""Runs Triton kernels on the simulated device, through Triton's own interpreter.

It mends what that gets wrong, divides integers as Ascend does, and refuses an access outside the
kernel's arguments.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
import wrapt
from torch import Tensor

from torch_npu_ext.compat.tracing import never_compiled
from torch_npu_ext.sim import aclgraph, counting, devices
from torch_npu_ext.sim.memory import host_arithmetic, on_host


def install() -> None:
    """Nothing else can run a Triton kernel here. Triton is left for others to import."""
    os.environ.setdefault("TRITON_INTERPRET", "1")
    wrapt.register_post_import_hook(_Interpreter, "triton.runtime.interpreter")


class _Interpreter:
    def __init__(self, module: ModuleType) -> None:
        self._module, self._tl = module, module.tl
        self._spans = np.zeros((2, 0), np.uint64)
        self._patched: set[int] = set()
        # Only a debug build looks for overflows, and here that would take 40% of the time.
        builder = module.interpreter_builder
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
        wrappers: dict[str, Callable[..., Any]] = {
            "GridExecutor.__call__": self._launch,
            "_patch_lang": self._patch_once,
            "_implicit_cvt": self._argument,
            "InterpreterBuilder.binary_op": self._binary,
            "InterpreterBuilder.cast_impl": self._cast,
            "InterpreterBuilder.create_fp_to_fp": self._cast,
            "InterpreterBuilder.create_dot": self._dot,
            "InterpreterBuilder.create_idiv": self._quotient,
            "InterpreterBuilder.create_masked_load": self._access(mask_at=1),
            "InterpreterBuilder.create_masked_store": self._access(mask_at=2),
        }
        for name, wrapper in wrappers.items():
            wrapt.wrap_function_wrapper(module, name, wrapper)

    @never_compiled
    def _launch(self, run: Any, executor: Any, args: Any, kwargs: Any) -> None:
        name, recording = f"triton::{executor.fn.__name__}", aclgraph.recording()
        # Triton chose for its own helpers, such as this one, when it was imported.
        if not isinstance(self._tl.zeros, self._module.InterpretedFunction):
            raise RuntimeError(
                f"{name} cannot be interpreted, because Triton was imported before the simulator "
                "started. Call sim.enable() first, or use `npu-ext sim`."
            )
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if strays := {str(tensor.device) for tensor in tensors if tensor.device.type != "npu"}:
            raise ValueError(f"{name} runs on npu, but got a tensor on {', '.join(strays)}.")
        devices.require_current(name, tensors)
        devices.catch_up()
        with host_arithmetic():
            args = [_lowered(each) for each in args]
            kwargs = {key: _lowered(each) for key, each in kwargs.items()}
        spans = np.array([_span(tensor) for tensor in tensors], np.uint64).reshape(-1, 2).T

        def task() -> None:
            self._spans, self._patched = spans, set()
            # Hidden lanes overflow and divide by 0, which a device does without a word.
            with host_arithmetic(), np.errstate(all="ignore"):
                run(*args, **kwargs)
            counting.count_launch(name)

        if recording:
            recording.add(aclgraph.Task(name, task))
        else:
            task()
        counting.note_memory()

    def _patch_once(self, patch: Any, _: None, args: Any, kwargs: Any) -> Any:
        """Patching Triton's language anew for each call of a helper takes most of the time."""
        if (scope := id(args[0].__globals__)) in self._patched:
            return None
        self._patched.add(scope)
        undoing = patch(*args, **kwargs)
        # Before Triton 3.7 this fails under NumPy 2.4, at a loop with a run-time bound.
        self._tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())
        return undoing

    def _argument(self, convert: Any, _: None, args: Any, kwargs: Any) -> Any:
        """A compiled kernel gets a float as a float32 tensor."""
        if not isinstance(args[0], float):
            return convert(*args, **kwargs)
        handle = self._module.TensorHandle(np.array(args, np.float32), self._tl.float32)
        return self._tl.tensor(handle, self._tl.float32)

    def _binary(self, apply: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """The interpreter gives a comparison its operands' type, and then broadcasts it as that."""
        result = apply(*args, **kwargs)
        is_flag = result.data.dtype == np.bool_
        return self._module.TensorHandle(result.data, self._tl.int1) if is_flag else result

    def _widened(self, handle: Any) -> Any:
        """The interpreter holds a bfloat16 as its bits."""
        if handle.dtype.scalar != self._tl.bfloat16:
            return handle
        bits = handle.data.astype(np.uint32) << 16
        return self._module.TensorHandle(bits.view(np.float32), self._tl.float32)

    def _cast(self, cast: Any, builder: Any, args: Any, kwargs: Any) -> Any:
        """The interpreter would truncate to bfloat16, where a device rounds to nearest even."""
        source, target = args[0], args[1].scalar
        if self._tl.bfloat16 not in (source.dtype.scalar, target):
            return cast(*args, **kwargs)
        if target != self._tl.bfloat16:
            return builder.cast_impl(self._widened(source), target)
        values = torch.tensor(self._widened(source).data.astype(np.float32), device="cpu")
        bits = values.bfloat16().view(torch.int16).numpy().view(np.uint16)
        return self._module.TensorHandle(bits, target)

    def _dot(self, dot: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return dot(*map(self._widened, args[:2]), *args[2:], **kwargs)

    def _quotient(self, divide: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """The vector unit divides int32 as float32. A scalar's quotient is exact."""
        left, right = (handle.data for handle in args)
        if left.size == 1 or left.dtype != np.int32:
            return divide(*args, **kwargs)
        quotient = left.astype(np.float32) / right.astype(np.float32)
        return self._module.TensorHandle(quotient.astype(np.int32), args[0].dtype.scalar)

    def _access(self, mask_at: int) -> Callable[..., Any]:
        def checked(access: Any, _: Any, args: Sequence[Any], kwargs: Any) -> Any:
            used = args[0].data[np.broadcast_to(args[mask_at].data, args[0].data.shape)]
            starts, ends = self._spans
            if used.size and not ((starts <= used.min()) & (used.max() < ends)).any():
                raise IndexError("A Triton kernel reads or writes outside the tensors that it got.")
            return access(*args, **kwargs)

        return checked


def _lowered(argument: Any) -> Any:
    return on_host(argument) if isinstance(argument, Tensor) else argument


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + size
