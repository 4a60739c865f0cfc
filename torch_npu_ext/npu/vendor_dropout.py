"""Makes the vendor's eager attention drop by our seed.

Its forward takes the state of the device's generator, whatever seed it is passed. It would take
ready bits, but on the 950 its backward is not known to make the same ones.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.dropout import Dropout

_STEP = 12  # The vendor's attention advances the generator by this much.


def _generator(device: torch.device) -> torch.Generator:
    generator: torch.Generator = torch.get_device_module("npu").default_generators[device.index]
    return generator


def _as_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def take_state(device: torch.device) -> Tensor:
    """The seed and offset that the vendor's op would use now. It costs no launch and no wait."""
    generator = _generator(device)
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + _STEP)
    return torch.tensor([_as_int64(seed), offset], device="cpu")


def _state(dropout: Dropout) -> tuple[int, int]:
    if not dropout.seed.is_cpu and torch.get_device_module("npu").is_current_stream_capturing():
        raise NotImplementedError(
            "flex_attention: the vendor's dropout takes its seed from the host, so an aclgraph "
            "cannot capture this compiled call. Pass kernel_options={'route': 'portable'}."
        )
    seed, offset = dropout.seed.tolist()
    # An offset must be a multiple of 4, so its last two bits go into the seed.
    return seed ^ dropout.salt ^ (offset & 3) << 61, offset & (2**62 - 4)


def run_seeded(run: Callable[[], Any], dropout: Dropout, device: torch.device) -> Sequence[Any]:
    """Lends the generator our state for one forward launch."""
    generator, (seed, offset) = _generator(device), _state(dropout)
    own_seed, own_offset = generator.initial_seed(), generator.get_offset()
    generator.manual_seed(seed % 2**64).set_offset(offset)
    try:
        results: Sequence[Any] = run()
    finally:
        generator.manual_seed(own_seed).set_offset(own_offset)
    if tuple(results[4:6]) != (seed, offset):
        raise RuntimeError(
            f"flex_attention: the vendor's dropout used the state {tuple(results[4:6])} in place "
            f"of {(seed, offset)}, so backward would drop other weights. Let one thread at a time "
            f"draw random numbers on {device}."
        )
    return results


def of_backward(
    dropout: Dropout, query: Tensor, key: Tensor, settings: Mapping[str, Any]
) -> dict[str, int]:
    """The arguments from which the gradient's op makes the bits again."""
    if settings["input_layout"] == "TND":
        ends = (settings["actual_seq_qlen"], settings["actual_seq_kvlen"])
        lengths = (map(operator.sub, each, [0, *each]) for each in ends)
        pairs = query.shape[1] * sum(map(operator.mul, *lengths))
    else:
        pairs = query.shape[:3].numel() * key.shape[2]
    seed, offset = _state(dropout)
    return {"seed": seed, "offset": offset, "numels": pairs}
