"""The table of simulated GE ops: one row, a plain function on CPU tensors, for each op type.

A row takes inputs and attributes by their names in the op's REG_OP definition (a Python keyword
such as `else` gains a trailing underscore). Attributes are keyword-only, with defaults filled in.
An unfed optional input is None and a dynamic input is a list. A node that feeds an input, or
changes an attribute, that its row does not name is refused.

A row returns None, a tensor, or a tuple in the definition's order with a list for a dynamic output.
Only a ref op, whose output is named after an input, may write to that input; it then returns it.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Row(NamedTuple):
    compute: Callable[..., Any]
    parameters: frozenset[str]
    same_dtype: tuple[str, ...]
    reshapes: bool


ROWS: dict[str, Row] = {}


def row(
    *op_types: str, same_dtype: tuple[str, ...] = (), reshapes: bool = False
) -> Callable[[Function], Function]:
    """Makes a function the row of these op types.

    The inputs in `same_dtype` must agree in dtype. An op that `reshapes` gives its first input's
    memory a new shape; every other output is made dense and gets memory of its own.
    """

    def register(compute: Function) -> Function:
        parameters = frozenset(inspect.signature(compute).parameters)
        for op_type in op_types:
            if op_type in ROWS:
                raise ValueError(f"The GE op {op_type} already has a row.")
            ROWS[op_type] = Row(compute, parameters, same_dtype, reshapes)
        return compute

    return register
