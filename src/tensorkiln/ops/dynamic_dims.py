"""Sizes that come from data: a count of matches, or a shape that is given as an input."""

import math

from tensorkiln import dtypes
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Measured, Node, Op, Type
from tensorkiln.ops.elementwise import cast
from tensorkiln.ops.folding import known
from tensorkiln.ops.type_rules import Inferred, check
from tensorkiln.symbolic import Shape, Symbol

NOTHING = Type(dtypes.bool_, ())  # the type of a node that stands for no tensor of its own
MAX_MEASURED = 1024


def by_the_interpreter(*_: object, **__: object) -> None:
    raise AssertionError("this operator sets sizes, so the interpreter evaluates it itself")


def _infer_measure(x: Node, *, defines: tuple[Symbol, ...]) -> Inferred:
    check(x.dtype == dtypes.int64 and x.size == len(defines), f"{x.type} can't give these sizes")
    return NOTHING, ()


MEASURE = Op("measure", "control", _infer_measure, by_the_interpreter)
"""Sets each symbol that it defines to one element of its operand."""


def measure(x: Node, *, low: float = -math.inf, origin: str = "") -> Shape:
    """The elements of a small integer tensor as sizes. A run fails if one is below `low`."""
    check(dtypes.is_integer(x.dtype), f"sizes must be integers, not {x.dtype}")
    if (values := known(x)) is not None:
        return tuple(values.ravel().tolist())
    count = x.size
    if not isinstance(count, int) or count > MAX_MEASURED:
        raise UnsupportedError(f"{count} sizes that aren't known until the model runs")
    symbols = tuple(Measured.fresh(low) for _ in range(count))
    Measured.define(MEASURE(cast(x, dtypes.int64), defines=symbols)).origin = origin
    return symbols
