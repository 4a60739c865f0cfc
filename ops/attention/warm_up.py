"""Does for npugraph_ex what a warm-up would: it captures a graph without ever running it.

A capture can neither try a route nor keep a mask. So both are done while that backend traces our
ops, on a thread of their own, which none of the tracing's modes reach.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from torch_npu_ext.compat.torchair import is_npugraph_ex_tracing
from torch_npu_ext.compat.tracing import fixed_value
from torch_npu_ext.meta.attention.arguments import Arguments, VarlenArguments, is_on_npu
from torch_npu_ext.npu.targets.eager import EagerTarget, is_capturing
from torch_npu_ext.ops.attention import paged_trials
from torch_npu_ext.ops.attention.jobs import choose_route, eager_job


def _on_device(device: torch.device, work: Callable[[], Any]) -> None:
    def run() -> None:
        with torch.get_device_module("npu").device(device), torch.no_grad():
            work()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()


def _is_needed(query: torch.Tensor) -> bool:
    return is_on_npu(query) and is_npugraph_ex_tracing() and not is_capturing()


def flex_attention(args: Arguments) -> None:
    """Runs the call on zeros, which leaves its constant mask in a memo."""
    if not _is_needed(args.query):
        return
    device = args.query.device
    _on_device(device, lambda: EagerTarget(device).compressed_mask(with_prefix=False))
    likes: Any = [(tuple(map(fixed_value, t.shape)), t.dtype, t.device) for t in args.all_tensors()]
    numbers: Any = {n: [*map(fixed_value, getattr(args, n))] for n in ("ints", "block_grid")}
    if any(None in sizes for sizes in (*numbers.values(), *(shape for shape, _, _ in likes))):
        return

    def run() -> None:
        zeros = [torch.zeros((), dtype=dtype, device=on).expand(size) for size, dtype, on in likes]
        real = args._replace(**numbers).with_tensors(zeros)
        job = eager_job(real)
        choose_route(job, real).forward(job)

    _on_device(device, run)


def varlen_attn(args: VarlenArguments) -> None:
    query, key = args.query, args.key
    if args.block_table is None or not _is_needed(query):
        return
    setting = (query.device, query.dtype, int(query.shape[2]), int(key.shape[1]))
    _on_device(query.device, lambda: paged_trials.prepare_for_capture(*setting))
