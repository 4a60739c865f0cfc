"""Fits keys that a batch shares to the vendor's ops, which take keys for each batch entry."""

from torch_npu_ext.meta.attention.flex_attention import shares_keys
from torch_npu_ext.npu.facts import Facts
from torch_npu_ext.npu.targets.interface import Array, Launch


def fitted_to_batch(facts: Facts, launch: Launch) -> Launch:
    if not shares_keys(launch.query, launch.key):
        return launch
    if not facts.folds_batch:
        key, value = (a.expand(launch.query.shape[0], *a.shape[1:]) for a in launch.qkv[1:])
        return launch._replace(key=key, value=value)
    masking = launch.masking
    hidden, bias = (
        None
        if array is None
        else folded(facts, array.expand(launch.query.shape[0], *array.shape[1:]))
        for array in (masking.hidden, masking.bias)
    )
    masking = masking._replace(hidden=hidden, bias=bias)
    return launch._replace(query=folded(facts, launch.query), masking=masking)


def folded(facts: Facts, rows: Array) -> Array:
    """[B, H, n, X] as [1, H, B * n, X], if the launch folds its batch."""
    if not facts.folds_batch:
        return rows
    batches, heads, length, depth = rows.shape
    return rows.transpose(0, 1).reshape(1, heads, batches * length, depth)


def unfolded(facts: Facts, rows: Array, launch: Launch) -> Array:
    """Undoes `folded`, for a result of this launch."""
    if not facts.folds_batch:
        return rows
    batches, heads, length, _ = launch.query.shape
    return rows.reshape(heads, batches, length, rows.shape[3]).transpose(0, 1)
