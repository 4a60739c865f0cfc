"""Runs flex_attention's CPU kernel without the dispatcher, where nothing could tell.

Dispatching, checking and packing the arguments take many times as long as a short call's
arithmetic. So the first call of a form is checked and packed by the same code as inside the op, and
leaves guards, which tell that a later one would pass the same checks.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.compat.autograd import may_be_differentiated
from torch_npu_ext.compat.dispatcher import PLAIN_TYPES, is_plain_cpu_call
from torch_npu_ext.compat.guards import TensorGuard, is_observed, raw_variable
from torch_npu_ext.cpu import route as cpp
from torch_npu_ext.cpu.launch import BadBlockList
from torch_npu_ext.cpu.prepared import PreparedForward
from torch_npu_ext.meta.attention import flex_attention as meta
from torch_npu_ext.meta.attention.arguments import Arguments
from torch_npu_ext.meta.attention.block_lists import MAX_LENGTH
from torch_npu_ext.mods.graph import Captures
from torch_npu_ext.ops.attention.jobs import choose_route, eager_job

_MAX_KEYS = 256
_MAX_UNDER_A_KEY = 8


class Form:
    """A query, and keys and values of any length, like some that have passed every check."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        self.guard = TensorGuard((query, key, value), free_dims=((), (2,), (2,)))
        self.score_dtype = meta.compute_dtype(query.dtype)
        self.is_grouped = query.shape[1] != key.shape[1]
        self.shares_keys = meta.shares_keys(query, key)
        # Each guard is for the block lists and the captured tensors, if there are any.
        self._prepared: dict[Hashable, list[tuple[TensorGuard | None, PreparedForward]]] = {}

    def run(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mods: str,
        captures: Captures,
        lists: Sequence[Tensor],
        grid: Sequence[int],
        scale: float | None,
        route: str,
        only_out: bool,
    ) -> list[Tensor] | None:
        """None unless such a call has been prepared, and this one is valid too."""
        if lists and not _is_made_for(grid, key):
            return None
        for guard, prepared in self._prepared.get(_setting(mods, lists, grid, scale, route), ()):
            if guard is None or guard.admits(*lists, *captures.tensors):
                try:
                    if results := prepared.run(query, key, value, lists, captures, only_out):
                        return results
                except BadBlockList:
                    return None  # The op meets the same entry, and names it in its error.
        return None

    def prepare(self, args: Arguments, call: meta.AttentionCall) -> None:
        tensors = (*args.block_lists, *args.tensors)
        free_dims = [*[()] * len(args.block_lists), *(range(t.dim()) for t in args.tensors)]
        guard = TensorGuard(tensors, free_dims) if tensors else None
        setting = _setting(args.mods, args.block_lists, args.block_grid, args.scale, args.route)
        _keep(self._prepared, setting, (guard, PreparedForward(call)))


_forms: dict[torch.Size, list[Form]] = {}  # by the query's shape


def known_form(query: Any, key: Any, value: Any) -> Form | None:
    """None also if the call needs a gradient, or anything could see the op."""
    if type(query) not in PLAIN_TYPES or is_observed() or query.is_nested:
        return None
    for form in _forms.get(query.shape, ()):
        if form.guard.admits(query, key, value):
            return form
    return None


def direct_forward(args: Arguments, only_out: bool) -> Sequence[Tensor] | None:
    """The op's results, or with `only_out` its first. None if the call needs the op itself."""
    tensors = args.all_tensors()
    if args.dropout_p or not is_plain_cpu_call(tensors) or may_be_differentiated(tensors):
        return None
    # Numbers of other types are for the schema to convert or refuse. 0.0 would equal -0.0.
    if (
        not (args.scale is None or (type(args.scale) is float and args.scale))
        or any(type(number) is not int for number in (*args.ints, *args.block_grid))
        or is_observed()
    ):
        return None
    options = (args.block_lists, args.block_grid, args.scale, args.route, only_out)
    given = (*args.qkv, args.mods, args.captures, *options)
    form = known_form(*args.qkv)
    if form and (results := form.run(*given)):
        return results
    job = eager_job(args)
    lists = job.call.lists.tensors if job.call.lists else ()
    # The kernel must be able to read each tensor as it was given, and have something to do.
    if (
        job.is_empty
        or not all(map(operator.is_, lists, args.block_lists))
        or not all(tensor.numel() for tensor in args.tensors)
        or choose_route(job, args).route is not cpp.ROUTE
    ):
        return None
    if form is None:
        _keep(_forms, args.query.shape, form := Form(*args.qkv))
    form.prepare(args, job.call)
    return form.run(*given)


def _is_made_for(grid: Sequence[int], key: Tensor) -> bool:
    """What `fitted_grid` checks of the keys. The rest of the grid is part of the setting."""
    if len(grid) != 4:
        return False
    queries, keys, q_block, kv_block = grid
    are_ints = type(queries) is type(keys) is type(q_block) is type(kv_block) is int
    return are_ints and (keys == key.shape[2] or q_block == kv_block == MAX_LENGTH)


def _setting(
    mods: str, lists: Sequence[Tensor], grid: Sequence[int], scale: float | None, route: str
) -> Hashable:
    compiler = raw_variable(b"CXX")  # Without a working one, the call takes another route.
    if lists:
        return mods, scale, route, compiler, len(lists), grid[0], grid[2], grid[3]
    return mods, scale, route, compiler


def _keep(table: dict[Any, list[Any]], key: Hashable, entry: Any) -> None:
    """The newest comes first. Lists are replaced, because another thread may be reading one."""
    if len(table) >= _MAX_KEYS and key not in table:
        table.clear()
    table[key] = [entry, *table.get(key, ())][:_MAX_UNDER_A_KEY]
