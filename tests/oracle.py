"""Dense float64 attention. It shares no code with the package: torch.vmap runs the mods."""

import math

import torch
from torch.overrides import TorchFunctionMode


class LookupsAsGathers(TorchFunctionMode):
    """Indexing would read a 0-dim index on the host, which vmap cannot do."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            return torch.ops.aten.index(args[0], [torch.as_tensor(index) for index in indices])
        return func(*args, **(kwargs or {}))


def over_all_pairs(mod, extents, scores=None):
    leading = () if scores is None else (scores,)

    def function(*args):
        return torch.as_tensor(mod(*args))

    for dim in reversed(range(4)):
        in_dims = [0 if other == dim else None for other in range(4)]
        function = torch.vmap(function, in_dims=(*[0] * len(leading), *in_dims))
    with LookupsAsGathers():
        return function(*leading, *map(torch.arange, extents))


def reference(
    query, key, value, score_mod=None, mask_mod=None, scale=None, visible=None, dropout=1.0
):
    """The output, lse and row maxima. `dropout` has a factor for each weight."""
    query, key, value = query.double(), key.double(), value.double()
    key, value = (t.repeat_interleave(query.shape[1] // key.shape[1], 1) for t in (key, value))
    scores = query @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if mask_mod:
        visible = over_all_pairs(mask_mod, scores.shape)
    if score_mod:
        scores = over_all_pairs(score_mod, scores.shape, scores).double()
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    safe = scores.masked_fill(empty, 0.0)
    out = (safe.softmax(-1).masked_fill(empty, 0.0) * dropout) @ value
    lse = safe.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    return out, lse, scores.detach().amax(-1)
