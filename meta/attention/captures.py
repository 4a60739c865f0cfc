"""Checks that the values given with a program are those that it was recorded with."""

import torch

from torch_npu_ext.compat.dispatcher import is_dtensor
from torch_npu_ext.mods.graph import Captures, Program
from torch_npu_ext.mods.operations import DTYPE_NAMES
from torch_npu_ext.mods.serialization import parse


def check_plain(name: str, tensor: object, op: str = "flex_attention") -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{op}: {name} is {type(tensor).__name__}. Pass a tensor.")
    if is_dtensor(tensor):
        raise TypeError(
            f"{op}: {name} is a DTensor, but must be a plain tensor here. Pass .to_local() or "
            ".full_tensor(). Only flex_attention takes DTensors: as query, key and value together, "
            "and then also in its mods."
        )
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(
            f"{op}: {name} is a nested or sparse tensor ({tensor.layout}). "
            "Pass a dense one; sequences can be packed and kept apart by a document mask."
        )


def checked_program(mods: str, captures: Captures, device: torch.device) -> Program:
    program = parse(mods)
    expected = (len(program.tensors), program.int_count, program.float_count)
    if tuple(map(len, captures)) != expected:
        raise ValueError(
            f"flex_attention: mods reads {expected} (tensors, ints, floats), but the call has "
            f"{tuple(map(len, captures))}. Pass the values that were recorded with it."
        )
    for tensor, (dtype, rank) in zip(captures.tensors, program.tensors, strict=True):
        if DTYPE_NAMES.get(tensor.dtype) != dtype or tensor.dim() != rank:
            raise ValueError(
                f"flex_attention: mods reads a {rank}-dim tensor of {dtype}, but the call has a "
                f"{tensor.dim()}-dim one of {tensor.dtype}. Convert it, or export again."
            )
        # As elsewhere in torch, a CPU scalar goes with any device.
        if tensor.device != device and not (rank == 0 and tensor.is_cpu):
            raise ValueError(
                f"flex_attention: a mod captures a tensor of shape {tuple(tensor.shape)} on "
                f"{tensor.device}, but runs on {device}. Move it with .to({str(device)!r})."
            )
    return program
