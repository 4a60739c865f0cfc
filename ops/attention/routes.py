"""The table of routes, and the one function that chooses among them."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_npu_ext._warnings import warn_once
from torch_npu_ext.cpu import route as cpp
from torch_npu_ext.cpu import varlen as cpp_varlen
from torch_npu_ext.meta.attention.flex_attention import Gradients, Results, Upstream, Wanted
from torch_npu_ext.meta.attention.routes import PORTABLE, Obstacle, Plan, Route
from torch_npu_ext.npu.routes import alibi, band, decode, documents, gathered, strips, triton
from torch_npu_ext.npu.routes import portable as portable_on_npu
from torch_npu_ext.npu.varlen import packed, padded, paged, paged_mask
from torch_npu_ext.npu.varlen import triton as triton_varlen
from torch_npu_ext.portable import route as portable

AUTO = "auto"
FLEX, VARLEN = "flex_attention", "varlen_attn"
# Each device's routes, the cheapest first. The last one serves every call.
ROUTES: dict[str, tuple[Route, ...]] = {
    "cpu": (
        cpp.ROUTE,
        portable.ROUTE,
    ),
    "npu": (
        decode.ROUTE,
        band.ROUTE,
        documents.ROUTE,
        alibi.ROUTE,
        gathered.ROUTE,
        strips.ROUTE,
        triton.ROUTE,
        portable_on_npu.ROUTE,
    ),
}
VARLEN_ROUTES: dict[str, tuple[Route, ...]] = {
    "cpu": (
        cpp_varlen.ROUTE,
        padded.PORTABLE_ROUTE,
    ),
    "npu": (
        paged.ROUTE,
        paged_mask.ROUTE,
        packed.ROUTE,
        padded.FUSED_ROUTE,
        triton_varlen.ROUTE,
        padded.PORTABLE_ROUTE,
    ),
}
_TABLES = {FLEX: ROUTES, VARLEN: VARLEN_ROUTES}


class Declined(NamedTuple):
    """A route, and the fields of the Obstacle that it met."""

    route: str
    cause: str
    reason: str
    way_out: str


class RouteRefused(ValueError):
    """No route of the name in kernel_options can serve the call."""


class Choice(NamedTuple):
    op: str
    route: Route
    plan: Any
    declined: tuple[Declined, ...] = ()
    switched_off: tuple[Route, ...] = ()

    @property
    def is_fallback(self) -> bool:
        return self.route.family == PORTABLE and bool(self.declined)

    @property
    def reason(self) -> str:
        # The last route to decline is the most general one, so its obstacle is the one to remove.
        return self.declined[-1].reason if self.is_fallback else str(self.plan.reason)

    def warn_if_fallback(self) -> None:
        if self.is_fallback:
            warn_of_portable(self.declined[-1], self.op, self.switched_off)

    def forward(self, job: Any) -> Results:
        return job.results_of_nothing() if job.is_empty else self.route.forward(job, self.plan)

    def backward(self, job: Any, upstream: Upstream, wanted: Wanted) -> Gradients:
        if job.is_empty:
            return job.gradients_of_nothing(wanted)
        assert self.route.backward is not None  # Backward always has the feature ROW_MAX.
        return self.route.backward(job, self.plan, upstream, wanted)

    def count_pairs(self, job: Any) -> int:
        return 0 if job.is_empty else self.route.count_pairs(job, self.plan)


def routes_named(op: str, device_type: str, requested: str) -> tuple[Route, ...]:
    """Raises if the device has none."""
    routes = _TABLES[op].get(device_type, _TABLES[op]["cpu"][-1:])
    if requested != AUTO:
        routes = tuple(route for route in routes if requested in (route.name, route.family))
        if not routes:
            _check_is_known(op, requested)
            raise _refusal(op, requested, f"the tensors are on {device_type}")
    return routes


def choose(
    op: str,
    device_type: str,
    requested: str,
    *,
    is_empty: bool,
    features: Sequence[Obstacle],
    plan: Callable[[Route], Any],
) -> Choice:
    """The device's first route that answers to `requested`, has the features and finds a plan."""
    routes = routes_named(op, device_type, requested)
    if is_empty:
        # No kernel runs, so nothing can be an obstacle.
        return Choice(op, route=routes[-1], plan=Plan("there are no scores to compute"))
    declined: list[Declined] = []
    switched_off: list[Route] = []
    for route in routes:
        lacking = [feature for feature in features if feature.cause not in route.accepts]
        if requested == AUTO and route.switch and os.environ.get(route.switch) != "1":
            switched_off += [] if lacking else [route]
            continue
        outcome = lacking[0] if lacking else plan(route)
        if not isinstance(outcome, Obstacle):
            return Choice(op, route, outcome, tuple(declined), tuple(switched_off))
        declined.append(Declined(route=route.name, **outcome._asdict()))
    raise _refusal(op, requested, declined[-1].reason)


def warn_of_portable(
    obstacle: Obstacle | Declined, op: str = FLEX, switched_off: Sequence[Route] = ()
) -> None:
    offers = "".join(
        f" Outside torchair, {route.switch}=1 tries the {route.name} route first."
        for route in switched_off
    )
    warn_once(
        f"{op}: taking the slower portable route, because {obstacle.reason}. "
        f"{obstacle.way_out} To take it without this warning, pass "
        f"kernel_options={{'route': 'portable'}}.{offers}"
    )


def _check_is_known(op: str, requested: str) -> None:
    every_route = [route for routes in _TABLES[op].values() for route in routes]
    names = sorted({name for route in every_route for name in (route.name, route.family)})
    if requested not in names:
        raise ValueError(
            f"{op}: kernel_options['route'] is {requested!r}. "
            f"Choose one of {', '.join(map(repr, names))}, or leave it out. "
            "If a later release exported this program, upgrade torch_npu_ext."
        )


def _refusal(op: str, requested: str, reason: str) -> RouteRefused:
    return RouteRefused(
        f"{op}: kernel_options['route'] is {requested!r}, which cannot serve this "
        f"call: {reason}. Leave the option out, or pass 'portable'."
    )
