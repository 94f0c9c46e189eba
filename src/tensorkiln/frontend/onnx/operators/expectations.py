"""Holds operands to what an operator expects. What can't be decided yet is checked by each run."""

from tensorkiln import ops
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check, require_same_shape
from tensorkiln.symbolic import Dim, Shape, format_shape, prove_below, require_equal


def shaped(x: Node, shape: Shape, what: str) -> Node:
    """`x`, which must have this shape, with its sizes spelled that way."""
    reason = f"{what} must have the shape {format_shape(shape)}"
    return ops.reshape(ops.requiring(x, require_same_shape(x.shape, shape, reason)), shape)


def counts(x: Node, length: int, what: str, *, least: int = 0) -> Shape:
    """The `length` integers of an operand, as sizes."""
    require_equal(x.size, length, f"{what} must have {length} elements")
    sizes = ops.measure(ops.fold(ops.reshape(x, [length])), low=least, origin=what)
    check(not any(prove_below(n, least) for n in sizes), f"{what} must be at least {least}")
    return sizes


def count(x: Node, what: str, *, least: int = 0) -> Dim:
    return counts(x, 1, what, least=least)[0]
