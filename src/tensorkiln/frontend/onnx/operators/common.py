"""Small steps that converters share. A check that can't be decided yet is made by each run."""

from collections.abc import Sequence

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators.registry import Ints
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check, require_same_shape
from tensorkiln.symbolic import Dim, Shape, format_shape, prove_below, require_equal


def check_float(x: Node) -> None:
    check(dtypes.is_float(x.dtype), f"it is not defined for {x.dtype}")


def check_rank(x: Node, *, at_least: int) -> None:
    check(x.rank >= at_least, f"it needs at least {at_least} dimensions, not {x.rank}")


def distinct_axes(axes: Sequence[int], rank: int) -> Ints:
    normal = tuple(ops.normalize_axis(axis, rank) for axis in axes)
    check(len(set(normal)) == len(normal), f"axes {list(axes)} repeat")
    return normal


def along(values: Node, axis: int, rank: int) -> Node:
    """A value for each position of one axis, shaped to broadcast against `rank` axes."""
    return ops.reshape(values, ops.with_size((1,) * rank, axis, values.size))


def like(x: Node, operand: Node) -> Node:
    """An operand that may stretch to the shape of `x`, but must not stretch `x`."""
    return ops.broadcast_to(operand, x.shape)


def as_float(x: Node) -> Node:
    return x if dtypes.is_float(x.dtype) else ops.cast(x, dtypes.float64)


def as_scalar(x: Node) -> Node:
    return ops.reshape(x, ())


def shaped(x: Node, shape: Shape, what: str) -> Node:
    """`x`, which must have this shape, with its sizes spelled that way."""
    reason = f"{what} must have the shape {format_shape(shape)}"
    return ops.reshape(ops.requiring(x, require_same_shape(x.shape, shape, reason)), shape)


def counts(x: Node, length: int, what: str, *, low: int = 0) -> Shape:
    """The `length` integers of an operand, as sizes."""
    require_equal(x.size, length, f"{what} must have {length} elements")
    sizes = ops.measure(ops.fold(ops.reshape(x, [length])), low=low, origin=what)
    check(not any(prove_below(n, low) for n in sizes), f"{what} must be at least {low}")
    return sizes


def count(x: Node, what: str, *, low: int = 0) -> Dim:
    return counts(x, 1, what, low=low)[0]
