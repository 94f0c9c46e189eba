"""Works with axes and sizes that only arrive as the model runs.

Ranks are fixed all the same. So a converter computes its result's shape as a small tensor, checks
what it was given, and measures that.
"""

from collections.abc import Sequence

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.unsupported import FreeSizeError
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Shape, require_equal


def checked(x: Node, holds: Node, rule: str) -> Node:
    """`x`, in a graph whose runs fail with the `rule` unless all of `holds` is true."""
    breaches = ops.cast(ops.bit_not(holds), dtypes.int64)
    [count] = ops.measure(ops.reduce(breaches, "add", range(holds.rank)), low=0)
    return ops.requiring(x, require_equal(count, 0, rule))


def check_integers(x: Node, what: str) -> None:
    check(dtypes.is_integer(x.dtype), f"{what} must be integers, not {x.dtype}")


def as_integers(x: Node, what: str) -> Node:
    """`x` as a list of int64."""
    check_integers(x, what)
    return ops.fold(ops.reshape(ops.fold(ops.cast(x, dtypes.int64)), [x.size]))


def length_of(x: Node, what: str) -> int:
    """The length of a list that decides a rank."""
    if not isinstance(length := x.size, int):
        raise FreeSizeError(f"the length of {what} not being known until the model runs", (length,))
    return length


def entry(values: Node, position: int) -> Node:
    return ops.reshape(ops.narrow(values, 0, position, 1), ())


def stacked(scalars: Sequence[Node]) -> Node:
    return ops.concat([ops.reshape(scalar, [1]) for scalar in scalars], 0)


def axis_table(axes: Node, rank: int, what: str) -> Node:
    """One row for each listed axis, in which that axis's column alone is true."""
    column = ops.unsqueeze(as_integers(axes, what), [1])
    table = ops.equal(ops.where(ops.less(column, 0), column + rank, column), ops.iota(rank))
    # Each entry marks one column at most, so this finds both those that miss and those that repeat.
    marked = ops.reduce(ops.cast(listed(table), dtypes.int64), "add", [0])
    rule = f"{what} must lie from {-rank} to {rank - 1}, and must not repeat"
    return checked(table, ops.equal(marked, ops.dims(axes.size)), rule)


def listed(table: Node) -> Node:
    """For each axis, whether it is in the table."""
    return ops.reduce(table, "maximum", [0], keepdims=False)


def spread(values: Node, table: Node, default: int) -> Node:
    """From a value for each listed axis to one for every axis."""
    column = ops.reshape(values, [table.shape[0], 1])
    given = ops.reduce(ops.where(table, column, 0), "add", [0], keepdims=False)
    return ops.where(listed(table), given, default)


def _places(is_kept: Node, count: int) -> Node:
    """A table that pairs each of `count` rows with the next column that is kept."""
    number = ops.scan(ops.cast(is_kept, dtypes.int64), "add", 0) - 1
    return ops.bit_and(is_kept, ops.equal(ops.unsqueeze(ops.iota(count), [1]), number))


def without_axes(shape: Shape, is_dropped: Node, count: int) -> Shape:
    places = _places(ops.bit_not(is_dropped), len(shape) - count)
    return ops.measure(ops.reduce(ops.where(places, ops.dims(shape), 0), "add", [1]), low=0)


def with_unit_axes(shape: Shape, is_new: Node) -> Shape:
    places = _places(ops.bit_not(is_new), len(shape))
    return ops.measure(spread(ops.dims(shape), places, 1), low=0)
