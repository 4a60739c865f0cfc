"""What attention costs on `npu`: counts on the simulator, and times on hardware."""

import functools
import gc
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex

from torch_npu_ext.attention.block_mask import create_block_mask
from torch_npu_ext.attention.explanation import EAGER, explain
from torch_npu_ext.attention.flex import flex_attention
from torch_npu_ext.bench.attention.npu_peers import PEERS, Peer
from torch_npu_ext.bench.attention.problem import EAGER_FLEX, OURS, Problem
from torch_npu_ext.bench.attention.variants import VARIANTS
from torch_npu_ext.bench.timing import Timing, time_interleaved
from torch_npu_ext.check import device as npu
from torch_npu_ext.ops.attention.routes import AUTO
from torch_npu_ext.sim.counting import Counters, counters

OUR_MASK, TORCH_MASK, MASK_MOD = MASKS = ("npu_ext", "torch", "mask_mod")


class Cost(NamedTuple):
    """Of one call. None stands for what was not counted: hardware only tells the peak."""

    peak_bytes: int
    launches: int | None = None
    host_reads: int | None = None
    forward_attention_launches: int | None = None
    backward_attention_launches: int | None = None
    forward_score_pairs: int | None = None
    backward_score_pairs: int | None = None


class NpuMeasurement(NamedTuple):
    variant: str
    phase: str
    implementation: str
    route: str
    mode: str
    mask: str  # Empty if the variant has none.
    error: float
    cost: Cost
    visible_block_pairs: int
    timing: Timing | None


class _Contender:
    """One implementation, in one mode and with one form of the mask."""

    def __init__(
        self, problem: Problem, implementation: str, mode: str, mask: str, route: str = AUTO
    ) -> None:
        self.problem, self.implementation, self.mode = problem, implementation, mode
        heads, length = problem.setup.heads, problem.setup.length
        score_mod, mask_mod, *_ = VARIANTS[problem.name](heads, length, "npu")
        self.mask = mask if mask_mod else ""
        self.options: dict[str, Any] = {"score_mod": score_mod}
        if route != AUTO:
            self.options["kernel_options"] = {"route": route}
        if implementation in PEERS:
            self.mask, peer = "", PEERS[implementation](problem)
        else:
            if mask_mod and mask == MASK_MOD:
                self.options["mask_mod"] = mask_mod
            elif mask_mod:
                make: Any = create_block_mask if mask == OUR_MASK else torch_flex.create_block_mask
                self.options["block_mask"] = make(mask_mod, None, None, length, length, "npu")
            function: Any = flex_attention if implementation == OURS else torch_flex.flex_attention
            options = self.options
            peer = Peer(npu.in_mode(lambda *inputs: function(*inputs, **options), mode))
        self.restored = peer.restored
        self.inputs = [
            peer.arranged(tensor.detach()).to("npu").requires_grad_(tensor.requires_grad)
            for tensor in problem.inputs
        ]
        grad_out = problem.grad_out
        self.grad_out = None if grad_out is None else peer.arranged(grad_out).to("npu")
        self.forward: Callable[[], Tensor] = functools.partial(peer.attend, *self.inputs)

    def backward(self, out: Tensor) -> Sequence[Tensor]:
        return () if self.grad_out is None else torch.autograd.grad(out, self.inputs, self.grad_out)

    def run(self) -> list[Tensor]:
        out = self.forward()
        return [out, *self.backward(out)]

    def route(self) -> str:
        if self.implementation != OURS:
            return ""
        query, key, value = self.inputs
        return explain(query, key, value, **self.options, mode=self.mode).route


def measure(
    problem: Problem, name: str, mode: str, mask: str, route: str, rounds: int
) -> NpuMeasurement:
    """Ours, or one of PEERS."""
    contender = _Contender(problem, name, mode, mask, route)
    # This compiles, and makes what later calls reuse. Its results are kept, or autograd's thread
    # could be the last to let go of them, and do so in the middle of the measured call.
    _first_results = contender.run()
    return _measure(contender, rounds)


def measure_torch(problem: Problem, rounds: int) -> NpuMeasurement:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        return _measure(_Contender(problem, EAGER_FLEX, EAGER, TORCH_MASK), rounds)


def _measure(contender: _Contender, rounds: int) -> NpuMeasurement:
    problem, name = contender.problem, contender.implementation
    gc.collect()  # Tensors that an earlier call left in a cycle would hide this one's peak.
    results, cost = (_counted if npu.is_simulated() else _with_peak)(contender)
    label = f"{name} ({', '.join(filter(None, (contender.mode, contender.mask)))})"
    error = problem.checked_error(label, [contender.restored(each.cpu()) for each in results])
    timing = None
    if not npu.is_simulated():
        wait = torch.get_device_module("npu").synchronize
        timing = time_interleaved({name: contender.run}, rounds, wait)[name]
    return NpuMeasurement(
        variant=problem.name,
        phase=problem.phase,
        implementation=name,
        route=contender.route(),
        mode=contender.mode,
        mask=contender.mask,
        error=error,
        cost=cost,
        visible_block_pairs=_visible_block_pairs(problem),
        timing=timing,
    )


def attention_launches(counted: Counters) -> dict[str, int]:
    """The launches of fused attention, the vendor's or Triton's, in eager and in GE graphs."""
    return {name: count for name, count in counted.launches.items() if "attention" in name.lower()}


def _counted(contender: _Contender) -> tuple[list[Tensor], Cost]:
    with counters() as both:
        with counters() as forward:
            out = contender.forward()
        with counters() as backward:
            gradients = contender.backward(out)
    there, back = (sum(attention_launches(way).values()) for way in (forward, backward))
    return [out, *gradients], Cost(
        peak_bytes=both.peak_bytes,
        launches=both.launches.total(),
        host_reads=both.host_reads,
        forward_attention_launches=there,
        backward_attention_launches=back if gradients else None,
        # Only the vendor's attention ops count pairs, and a 0 would read as no work.
        forward_score_pairs=forward.score_pairs or None,
        backward_score_pairs=backward.score_pairs or None,
    )


def _with_peak(contender: _Contender) -> tuple[list[Tensor], Cost]:
    device = torch.get_device_module("npu")
    device.synchronize()
    device.reset_peak_memory_stats()
    before = device.memory_allocated()
    results = contender.run()
    device.synchronize()
    return results, Cost(peak_bytes=device.max_memory_allocated() - before)


def _visible_block_pairs(problem: Problem) -> int:
    """The pairs in those blocks of the mask that hold a visible one."""
    batch, heads, length, _ = problem.setup.key_shape
    if (mask := problem.block_mask) is None:
        return batch * heads * length * length
    side = mask.BLOCK_SIZE[0]
    sides = (length - torch.arange(0, length, side)).clamp(max=side)
    return batch * heads * int((mask.to_dense() * sides.outer(sides)).sum())
