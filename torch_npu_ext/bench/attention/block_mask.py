"""Measures our create_block_mask and torch's compiled one, after checking each one's blocks."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex

from torch_npu_ext.attention.block_mask import create_block_mask
from torch_npu_ext.bench.attention.problem import OURS, Measurement, Setup, WrongResult, compiled
from torch_npu_ext.bench.attention.variants import VARIANTS, from_position, mask_strips
from torch_npu_ext.bench.timing import time_interleaved
from torch_npu_ext.mods.tracer import Mod

_BLOCK = 128


def measure_block_mask(
    name: str, setup: Setup, peers: Sequence[str], rounds: int
) -> list[Measurement]:
    queries, length = setup.query_shape[2], setup.length
    variant = from_position(VARIANTS[name](setup.heads, length, "cpu"), length - queries)
    assert variant.mask_mod is not None
    arguments = (variant.mask_mod, None, None, queries, length, "cpu")
    runners = {OURS: functools.partial(create_block_mask, *arguments)}
    for peer in peers:
        runners[peer] = functools.partial(compiled(torch_flex.create_block_mask), *arguments)
    expected = _partial_and_full(variant.mask_mod, queries, length)
    for who, run in runners.items():
        mask = run()
        lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
        if not all(map(torch.equal, map(_listed, lists[::2], lists[1::2]), expected)):
            raise WrongResult(f"{who} lists the wrong blocks for {name}, so it was not measured.")
    return [
        Measurement(
            variant=name,
            phase="block_mask",
            implementation=who,
            setup=setup,
            threads=torch.get_num_threads(),
            timing=timing,
            error=0.0,
        )
        for who, timing in time_interleaved(runners, rounds).items()
    ]


def _partial_and_full(mask_mod: Mod, queries: int, length: int) -> tuple[Tensor, Tensor]:
    counts = []
    for strip in mask_strips(mask_mod, queries, length, _BLOCK):
        by_key = torch.nn.functional.pad(strip.sum(0), (0, -length % _BLOCK))
        counts.append(by_key.view(-1, _BLOCK).sum(1))
    visible = torch.stack(counts)
    full = visible == _BLOCK**2
    return (visible > 0) & ~full, full


def _listed(counts: Any, indices: Any) -> Tensor:
    is_listed = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
    return torch.zeros_like(is_listed).scatter(1, indices[0, 0].long(), is_listed)
