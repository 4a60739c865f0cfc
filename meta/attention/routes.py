"""The terms in which a route is written. ops/attention/routes.py has the table of routes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_npu_ext.meta.attention.flex_attention import (
    AttentionCall,
    Gradients,
    Results,
    Upstream,
    Wanted,
    empty_gradients,
    empty_results,
)

PORTABLE, FUSED, TRITON = "portable", "fused", "triton"


class Obstacle(NamedTuple):
    """Why a route cannot serve a call.

    `cause` is for programs, and docs/api.md lists it. `reason` completes "because ...", and
    `way_out` is a sentence that says what would remove the obstacle.
    """

    cause: str
    reason: str
    way_out: str


# An optional feature of a call is given as the obstacle that it is to a route without it. A route
# declines each feature that it does not list in `accepts`, so none can be ignored by oversight.
ROW_MAX = Obstacle(
    cause="row_max",
    reason="a gradient or max_scores needs each row's maximum",
    way_out="Call under torch.no_grad(), and leave max_scores out.",
)
LEARNED = Obstacle(
    cause="learned",
    reason="a captured tensor needs a gradient, which no fused kernel for the NPU gives",
    way_out="Detach the tensor if it is not being trained.",
)
DROPOUT = Obstacle(
    cause="dropout",
    reason="it has no dropout",
    way_out="Pass dropout_p=0.",
)
REPLAYED_DROPOUT = Obstacle(
    cause="replayed_dropout",
    reason="the vendor's dropout takes its seed from the host, which an aclgraph would freeze",
    way_out="Run this call outside the aclgraph.",
)
# The first pass of a reentrant checkpoint runs without gradients. If that let it take a fused route
# and the second pass took `portable`, they would drop different weights.
MAYBE_LEARNED = Obstacle(
    cause="maybe_learned",
    reason="with dropout the route must not depend on whether score_mod's tensor is being trained",
    way_out="If that tensor is fixed, force the route 'fused'.",
)
NARROW_KEYS = Obstacle(
    cause="narrow_keys",
    reason="it takes no keys or values in a narrower dtype than the query's",
    way_out="Give all three one dtype.",
)
PYTHON_MOD = "python_mod"
_OF_THE_OP = (ROW_MAX, LEARNED, DROPOUT, REPLAYED_DROPOUT, MAYBE_LEARNED, NARROW_KEYS)
# What the route that serves every call accepts. Mods outside the closed set never reach the op:
# portable/python/ runs them for that route.
EVERY_FEATURE = frozenset({PYTHON_MOD, *(f.cause for f in _OF_THE_OP)})
VENDOR_FEATURES = frozenset(feature.cause for feature in (ROW_MAX, DROPOUT, NARROW_KEYS))


def python_mod_feature(use: str) -> Obstacle:
    """`use` says how a mod leaves the closed set."""
    return Obstacle(
        cause=PYTHON_MOD,
        reason=f"{use}, which is outside the closed set of scalar operations",
        way_out="Rewrite the mod without it.",
    )


class Job:
    """A checked call, as the routes of its device get it. npu/job.py extends it."""

    def __init__(self, call: AttentionCall) -> None:
        self.call, self.is_empty = call, has_no_pairs(call.extents)

    def results_of_nothing(self) -> Results:
        out, lse, row_max, row_sum = results = empty_results(self.call.query, self.call.value)
        out.zero_(), lse.fill_(-torch.inf), row_max.fill_(-torch.inf), row_sum.zero_()
        return results

    def gradients_of_nothing(self, wanted: Wanted) -> Gradients:
        gradients = empty_gradients(self.call, wanted)
        for gradient in (gradients.query, gradients.key, gradients.value, *gradients.tensors):
            gradient.zero_()
        return gradients


def has_no_pairs(extents: tuple[Any, ...]) -> bool:
    """A size that is not an int is symbolic, and a graph is never compiled for 0 of those."""
    return any(isinstance(size, int) and size == 0 for size in extents)


class Plan(NamedTuple):
    """For a route that has nothing to decide. Other plans have a `reason` too, for `explain`."""

    reason: str


class Route(NamedTuple):
    """One way to run a call. Each function takes the Job, and all but `plan` then the route's plan.

    `plan` returns a plan or an Obstacle. It must not depend on anything that only backward knows,
    so that both directions of a call take the same route. `backward` may be None if the route does
    not accept ROW_MAX. `count_pairs` gives the scores that forward would compute. A route with a
    `switch` is only tried if it is forced, or if that environment variable is 1.
    """

    name: str
    family: str  # kernel_options may force either name, and `explain` reports both.
    accepts: frozenset[str]
    plan: Callable[[Any], Any]
    forward: Callable[[Any, Any], Results]
    backward: Callable[[Any, Any, Upstream, Wanted], Gradients] | None
    count_pairs: Callable[[Any, Any], int]
    switch: str | None = None
