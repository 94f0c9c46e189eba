"""The filters that resampling weighs neighbours with. Each is a function of their distance."""

from tensorkiln import ops
from tensorkiln.graph import Node


def triangle(distance: Node) -> Node:
    return ops.maximum(1 - ops.absolute(distance), 0)


def cubic(distance: Node, a: float = -0.75) -> Node:
    """Keys's filter, whose slope at a distance of 1 is `a`."""
    d = ops.absolute(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = a * (((d - 5) * d + 8) * d - 4)
    return ops.where(ops.less(d, 1), near, ops.where(ops.less(d, 2), far, 0))
