"""The attention ops' GE converters. They get GE nodes in place of tensors and of SymInt lists."""

from collections.abc import Callable, Sequence
from typing import Any

from torch_npu_ext.meta.attention.arguments import Arguments, VarlenArguments
from torch_npu_ext.meta.attention.block_lists import BlockLists, fitted_grid
from torch_npu_ext.meta.attention.block_states import MaskSizes
from torch_npu_ext.meta.attention.flex_attention import (
    FLOAT8_DTYPES,
    BackwardArguments,
    Gradients,
    Upstream,
    call_of,
)
from torch_npu_ext.meta.attention.hints import parse_hints
from torch_npu_ext.mods.graph import Captures
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.npu import classify
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.npu.pairs import Renderer
from torch_npu_ext.npu.targets.ge import GeTarget, array_of, known_sizes, output_of, sizes_of
from torch_npu_ext.npu.varlen.job import RaggedJob
from torch_npu_ext.ops.attention import varlen_jobs
from torch_npu_ext.ops.attention.jobs import choose_route, for_backward


def _seen_as(args: Any, tensor: Callable[[Any], Any], sizes: Callable[[Any], Any]) -> Any:
    args = args.with_tensors(map(tensor, args.all_tensors()))
    lists = [name for name, kind in args.SCHEMA_TYPES.items() if kind == "SymInt[]"]
    return args._replace(**{name: sizes(getattr(args, name)) for name in lists})


def _known(nodes: Any) -> Any:
    """The arguments as the compiler knows them, with fake tensors and SymInts."""
    return _seen_as(nodes, lambda node: node.meta, known_sizes)


def _for_backward(known: Any, differentiated: Sequence[int]) -> Any:
    if known.key.dtype in FLOAT8_DTYPES or known.value.dtype in FLOAT8_DTYPES:
        raise NotImplementedError(
            "flex_attention: torchair cannot compile backward for keys or values in float8, which "
            "GE only converts. Convert them before the call."
        )
    return for_backward(known, differentiated)


def _job(nodes: Arguments, known: Arguments) -> NpuJob:
    arrays, program = _seen_as(nodes, array_of, sizes_of), parse(nodes.mods)
    known_lists = lists = None
    if nodes.block_lists:
        # GE has no check at run time, so this one becomes a guard of the compiled graph.
        grid = fitted_grid(
            known.block_lists, known.block_grid, known.query.shape[2], known.key.shape[2]
        )
        known_lists = BlockLists(grid=grid, tensors=tuple(known.block_lists))
        *_, q_block, kv_block = arrays.block_grid
        grid = grid._replace(
            queries=arrays.query.shape[2],
            keys=arrays.key.shape[2],
            q_block=q_block,
            kv_block=kv_block,
        )
        lists = BlockLists(grid=grid, tensors=tuple(arrays.block_lists))
    call = call_of(arrays, program, lists)
    return NpuJob(
        target=GeTarget(),
        known=call_of(known._replace(scale=call.scale), program, known_lists),
        call=call,
        hints=parse_hints(known.hints),
        under_ge=True,
        may_read_host=False,
        requested=nodes.route,
    )


def convert_forward(*arguments: Any) -> list[Any]:
    nodes = Arguments(*arguments)
    known = _known(nodes)
    job = _job(nodes, known)
    choice = choose_route(job, known)
    choice.warn_if_fallback()
    return list(map(output_of, choice.forward(job)))


def convert_backward(*arguments: Any) -> list[Any]:
    upstream, wanted, nodes = BackwardArguments.of(*arguments)
    known = _for_backward(_known(nodes), wanted.tensors)
    job, upstream = _job(nodes, known), Upstream(*map(array_of, upstream))
    return _outputs(choose_route(job, known).backward(job, upstream, wanted))


def _varlen_job(nodes: VarlenArguments, differentiated: Sequence[int] | None = None) -> RaggedJob:
    known = _known(nodes)
    if differentiated is not None:
        known = _for_backward(known, differentiated)
    arrays, program = _seen_as(nodes, array_of, sizes_of), parse(nodes.mods)
    return RaggedJob(GeTarget(), known, arrays, program, may_read_host=False, under_ge=True)


def convert_varlen(*arguments: Any) -> list[Any]:
    job = _varlen_job(VarlenArguments(*arguments))
    choice = varlen_jobs.choose_route(job)
    choice.warn_if_fallback()
    return list(map(output_of, choice.forward(job)))


def convert_varlen_backward(*arguments: Any) -> list[Any]:
    upstream, wanted, nodes = BackwardArguments.of(*arguments, kind=VarlenArguments)
    job, upstream = _varlen_job(nodes, wanted.tensors), Upstream(*map(array_of, upstream))
    return _outputs(varlen_jobs.choose_route(job).backward(job, upstream, wanted))


def _outputs(gradients: Gradients) -> list[Any]:
    return [*map(output_of, gradients[:3]), list(map(output_of, gradients.tensors))]


def convert_block_states(
    like: Any, mods: str, tensors: Any, ints: Any, floats: Any, sizes: Any, hints: str = ""
) -> Any:
    captures = Captures(tensors=list(map(array_of, tensors)), ints=sizes_of(ints), floats=floats)
    named_sizes = MaskSizes(*sizes_of(sizes))
    renderer = Renderer(captures, like.meta.device, GeTarget(), named_sizes.extents)
    states = classify.block_states(renderer, parse(mods), named_sizes, under_ge=True)
    return output_of(states)
