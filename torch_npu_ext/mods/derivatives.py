"""Reverse-mode differentiation of a score graph, with torch's conventions at kinks."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from torch_npu_ext.mods.builder import Builder, Term
from torch_npu_ext.mods.graph import Node
from torch_npu_ext.mods.lowering import LoweredMod
from torch_npu_ext.mods.operations import FLOATS, ROUNDINGS


@dataclass(frozen=True, eq=False)
class ScoreGradient:
    """The nodes of a lowered score mod, then those that carry the `grad` input back through it."""

    nodes: tuple[Node, ...]
    score: int
    loads: tuple[tuple[int, int], ...]  # (a `load` node, the gradient to add where it read)


def _extremum(grad: Term, wins: Term, ties: Term) -> Term:
    return (grad * 0.5).where(ties, grad).where(wins | ties, 0)


def _pow(g: Term, out: Term, x: Term, y: Term) -> tuple[Term, Term]:
    for_base = (g * y * x.apply("pow", y - 1)).where(y.apply("ne", 0), 0)
    for_exponent = (g * out * x.apply("log")).where(x.apply("ne", 0) | (y < 0), 0)
    return for_base, for_exponent


def _gaussian(x: Term) -> Term:
    return (-(x * x)).apply("exp") * (2 / math.sqrt(math.pi))


# (gradient of the result, the result, the operands) -> one gradient for each operand
RULES: dict[str, Callable[..., tuple[Term | None, ...]]] = {
    "add": lambda g, out, x, y: (g, g),
    "sub": lambda g, out, x, y: (g, -g),
    "mul": lambda g, out, x, y: (g * y, g * x),
    "div": lambda g, out, x, y: (g / y, -g * out / y),
    "neg": lambda g, out, x: (-g,),
    "abs": lambda g, out, x: (g.where(x > 0, (-g).where(x < 0, 0)),),
    "pow": _pow,
    "minimum": lambda g, out, x, y: (
        _extremum(g, x < y, x.apply("eq", y)),
        _extremum(g, y < x, x.apply("eq", y)),
    ),
    "maximum": lambda g, out, x, y: (
        _extremum(g, x > y, x.apply("eq", y)),
        _extremum(g, y > x, x.apply("eq", y)),
    ),
    "remainder": lambda g, out, x, y: (g, -g * x.apply("floor_div", y)),
    "fmod": lambda g, out, x, y: (g, -g * x.apply("trunc_div", y)),
    "atan2": lambda g, out, x, y: (g * y / (x * x + y * y), -g * x / (x * x + y * y)),
    "exp": lambda g, out, x: (g * out,),
    "exp2": lambda g, out, x: (g * out * math.log(2),),
    "expm1": lambda g, out, x: (g * (out + 1),),
    "log": lambda g, out, x: (g / x,),
    "log2": lambda g, out, x: (g / (x * math.log(2)),),
    "log10": lambda g, out, x: (g / (x * math.log(10)),),
    "log1p": lambda g, out, x: (g / (x + 1),),
    "sqrt": lambda g, out, x: (g / (out + out),),
    "sigmoid": lambda g, out, x: (g * out * (1 - out),),
    "erf": lambda g, out, x: (g * _gaussian(x),),
    "erfc": lambda g, out, x: (-g * _gaussian(x),),
    "sin": lambda g, out, x: (g * x.apply("cos"),),
    "cos": lambda g, out, x: (-g * x.apply("sin"),),
    "tan": lambda g, out, x: (g * (out * out + 1),),
    "asin": lambda g, out, x: (g / (1 - x * x).apply("sqrt"),),
    "acos": lambda g, out, x: (-g / (1 - x * x).apply("sqrt"),),
    "atan": lambda g, out, x: (g / (x * x + 1),),
    "sinh": lambda g, out, x: (g * x.apply("cosh"),),
    "cosh": lambda g, out, x: (g * x.apply("sinh"),),
    "tanh": lambda g, out, x: (g * (1 - out * out),),
    "asinh": lambda g, out, x: (g / (x * x + 1).apply("sqrt"),),
    "acosh": lambda g, out, x: (g / (x * x - 1).apply("sqrt"),),
    "atanh": lambda g, out, x: (g / (1 - x * x),),
    "where": lambda g, out, c, x, y: (None, g.where(c, 0), g.like(0).where(c, g)),
    "cast": lambda g, out, x: (g.cast(x.dtype),),
    "round_bfloat16": lambda g, out, x: (g,),
    "round_float16": lambda g, out, x: (g,),
}
FLAT = frozenset({*ROUNDINGS, "floor_div", "trunc_div", "detach"})


@functools.lru_cache(maxsize=1024)
def differentiate(mod: LoweredMod, tensors: tuple[int, ...]) -> ScoreGradient:
    """The gradients for the score, and for the captured tensors at these positions."""
    varies: set[int] = set()
    for position, node in enumerate(mod.nodes):
        is_source = node.op == "score" or (node.op == "load" and node.attr in tensors)
        passes_on = node.op not in FLAT and not varies.isdisjoint(node.args)
        if node.dtype in FLOATS and (is_source or passes_on):
            varies.add(position)

    builder = Builder(mod.nodes)
    grads = {mod.result: builder.add("grad", mod.nodes[mod.result].dtype)}
    score = grads[mod.result].like(0)
    loads = []
    for position in sorted(varies, reverse=True):
        if position not in grads:
            continue
        node, grad = mod.nodes[position], grads[position]
        if node.op == "score":
            score = grad
        elif node.op == "load":
            loads.append((position, grad.position))
        else:
            terms = [Term(builder, at) for at in (position, *node.args)]
            for arg, share in zip(node.args, RULES[node.op](grad, *terms), strict=True):
                if share is not None and arg in varies:
                    grads[arg] = grads[arg] + share if arg in grads else share
    return ScoreGradient(tuple(builder.nodes), score.position, tuple(loads))
