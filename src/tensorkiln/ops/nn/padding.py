"""Padding that repeats a tensor's own elements."""

from collections.abc import Sequence
from typing import Literal

from tensorkiln import ops
from tensorkiln.graph import Node
from tensorkiln.symbolic import Dim, maximum

Mode = Literal["constant", "edge", "reflect", "wrap"]
Pairs = Sequence[tuple[Dim, Dim]]


def repeat_border(x: Node, pairs: Pairs, mode: Mode) -> Node:
    x = ops.crop(x, pairs)
    for axis, pair in enumerate(pairs):
        before, after = (maximum(amount, 0) for amount in pair)
        if (before, after) != (0, 0):
            size = x.shape[axis]
            if axis < x.rank - 1:
                x = _border(x, axis, -before, before + size + after, mode)
            else:  # whole vectors can be read from the middle of a row, unless it is gathered
                left, right = (
                    _border(x, axis, -before, before, mode),
                    _border(x, axis, size, after, mode),
                )
                x = ops.concat([left, x, right], axis)
    return x


def _border(x: Node, axis: int, start: Dim, count: Dim, mode: Mode) -> Node:
    positions = ops.iota(count) + ops.dims(start)
    return ops.gather(x, [_brought_inside(positions, x.shape[axis], mode)], axis)


def _brought_inside(positions: Node, size: Dim, mode: Mode) -> Node:
    """For positions that may lie off either end of an axis, the ones whose values they repeat."""
    last = ops.dims(size - 1)
    if mode == "edge":
        return ops.clip(positions, 0, last)
    if mode == "wrap":
        return ops.mod(positions, ops.dims(size))
    # Reflections of 0 1 2 3 run 0 1 2 3 2 1, and then start again.
    phase = ops.mod(positions, ops.dims(maximum(2 * (size - 1), 1)))
    return last - ops.absolute(phase - last)
