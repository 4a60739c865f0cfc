"""Reading and checking the operands of rows."""

import torch
from torch import Tensor


def integers(tensor: Tensor) -> list[int]:
    """Sizes, axes and the like. GE takes a scalar as a list of one."""
    require(tensor.dim() <= 1, f"expected a list of integers, not the shape {list(tensor.shape)}.")
    return tensor.reshape(-1).tolist()


def scalar(tensor: Tensor) -> Tensor:
    require(tensor.numel() == 1, f"expected one element, not the shape {list(tensor.shape)}.")
    return tensor.reshape(())


def integer(tensor: Tensor) -> int:
    return int(scalar(tensor))


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for {rank} dimensions.")
    return axis % rank


def widened(tensor: Tensor) -> Tensor:
    """A fused op works in float32 inside, and rounds to 16 bits once."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def require_simulated(name: str, value: object, *simulated: object) -> None:
    if value not in simulated:
        raise NotImplementedError(f"{name}={value!r} is not simulated.")
