"""The attention ops' GE converters. They get GE nodes in place of tensors and of SymInt lists."""

from collections.abc import Sequence
from typing import Any

from torch_npu_ext.meta.block_lists import BlockGrid, BlockLists, fitted_grid
from torch_npu_ext.meta.flex_attention import Arguments, AttentionCall, resolved_scale
from torch_npu_ext.mods.graph import Captures
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.npu import classify
from torch_npu_ext.npu.ge_target import GeTarget, array_of, output_of, sizes_of
from torch_npu_ext.npu.job import Job, Upstream
from torch_npu_ext.npu.pairs import Pairs
from torch_npu_ext.npu.target import Array
from torch_npu_ext.ops.ascend import hints_for, run_backward, run_forward


def _arrays(nodes: Sequence[Any]) -> list[Array]:
    return list(map(array_of, nodes))


def _fakes(nodes: Sequence[Any]) -> list[Any]:
    return [node.meta for node in nodes]


def _job(args: Arguments, wanted: Sequence[int] | None = None) -> Job:
    (known_ints, ints), (known_grid, grid) = sizes_of(args.ints), sizes_of(args.block_grid)
    query, key, value = _arrays(args[:3])
    fake_query, fake_key, fake_value = _fakes(args[:3])
    known_lists = lists = None
    if args.block_lists:
        fake_lists = _fakes(args.block_lists)
        # GE has no check at run time, so this one becomes a guard of the compiled graph.
        fitted = fitted_grid(fake_lists, known_grid, fake_query.shape[2], fake_key.shape[2])
        known_lists = BlockLists(fitted, tuple(fake_lists))
        lists = BlockLists(
            BlockGrid(query.shape[2], key.shape[2], *grid[2:]), tuple(_arrays(args.block_lists))
        )
    program, scale = parse(args.mods), resolved_scale(args.scale, query.shape[3])
    known_captures = Captures(_fakes(args.tensors), known_ints, args.floats)
    known = AttentionCall(
        fake_query, fake_key, fake_value, program, known_captures, known_lists, scale
    )
    captures = Captures(_arrays(args.tensors), ints, args.floats)
    call = AttentionCall(query, key, value, program, captures, lists, scale)
    return Job(GeTarget(), known, call, hints_for(args, wanted), may_read_host=False)


def _has_no_pairs(sizes: Sequence[Any]) -> bool:
    return any(isinstance(size, int) and size == 0 for size in sizes)


def convert_forward(*arguments: Any) -> list[Any]:
    args = Arguments(*arguments)
    job = _job(args)
    if _has_no_pairs(job.call.extents):
        results: Sequence[Array] = job.assemble([job.nothing_seen(job.whole())])
    else:
        results = run_forward(job, args.route)
    return list(map(output_of, results))


def convert_backward(*arguments: Any) -> list[Any]:
    upstream, wanted, args = arguments[:5], arguments[5], Arguments(*arguments[6:])
    job = _job(args, wanted)
    if _has_no_pairs(job.call.extents):
        inputs = [*job.call[:3], *(job.call.captures.tensors[slot] for slot in wanted)]
        gradients = [job.target.full(array.shape, 0, array.dtype) for array in inputs]
    else:
        *gradients, of_captures = run_backward(
            job, args.route, Upstream(*_arrays(upstream)), wanted
        )
        gradients += of_captures
    nodes = list(map(output_of, gradients))
    return [*nodes[:3], nodes[3:]]


def convert_block_states(
    like: Any, mods: str, tensors: Any, ints: Any, floats: Any, sizes: Any, hints: str = ""
) -> Any:
    captures, sizes = Captures(_arrays(tensors), sizes_of(ints)[1], floats), sizes_of(sizes)[1]
    pairs = Pairs(GeTarget(), like.meta.device, parse(mods), captures, sizes[:4], checked=False)
    return output_of(classify.block_states(pairs, BlockGrid(*sizes[2:])))
