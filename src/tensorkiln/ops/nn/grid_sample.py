"""Reads an image at fractional positions that are themselves data."""

import functools
import itertools
from typing import Literal, NamedTuple

from tensorkiln import dtypes, ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Node
from tensorkiln.ops.math_functions import is_finite
from tensorkiln.ops.nn.resize import cubic
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim

Mode = Literal["nearest", "linear", "bilinear", "cubic", "bicubic"]
Padding = Literal["zeros", "border", "reflection"]

MAX_SPATIAL_AXES = 4  # the number of gathers is exponential in them


class _Tap(NamedTuple):
    """One neighbour along one axis."""

    position: Node
    weight: Node


def sample_at(x: Node, grid: Node, mode: Mode, padding: Padding, aligned: bool) -> Node:
    check(x.rank >= 3, f"it needs at least 3 dimensions, not {x.rank}")
    rank = x.rank - 2
    check(grid.rank == x.rank, "the image and the grid must have one rank")
    if rank > MAX_SPATIAL_AXES:
        raise UnsupportedError(f"GridSample in more than {MAX_SPATIAL_AXES} dimensions")
    grid = ops.reshape(grid, (x.shape[0], *grid.shape[1:-1], rank))

    taps_by_axis = []
    for axis, size in enumerate(x.shape[2:]):
        position = ops.squeeze(ops.narrow(grid, -1, rank - 1 - axis, 1), [-1])  # x comes first
        taps_by_axis.append(_taps(position, size, mode, padding, aligned))

    # With the channels last, one position and one weight serve a whole vector of them.
    image, terms = ops.transpose(x, (0, *range(2, x.rank), 1)), []
    for corner in itertools.product(*taps_by_axis):
        indices = [ops.positions(grid.shape[:-1], 0), *(tap.position for tap in corner)]
        weight = ops.cast(functools.reduce(ops.mul, (tap.weight for tap in corner)), image.dtype)
        weight = ops.unsqueeze(weight, [-1])
        pixels = ops.gather(image, indices)
        # An infinity must not spill over, yet a weight of 0 still needs its gradient.
        spills = ops.bit_and(ops.equal(weight, 0), ops.bit_not(is_finite(pixels)))
        terms.append(weight * ops.where(spills, 0, pixels))
    total = functools.reduce(ops.add, terms)
    return ops.transpose(total, (0, rank + 1, *range(1, rank + 1)))


def _taps(position: Node, size: Dim, mode: Mode, padding: Padding, aligned: bool) -> list[_Tap]:
    """`position` runs from -1 to 1 between the outer elements' centres, or else their edges."""
    last = ops.dims(size - 1, position.dtype)
    low, span = (0.0, last) if aligned else (-0.5, last + 1)

    def padded(at: Node) -> Node:
        if padding == "reflection":
            phase = ops.mod(at - low, ops.maximum(2 * span, 1))
            at = low + span - ops.absolute(phase - span)
        return at if padding == "zeros" else ops.clip(at, 0, last)

    at = (position + 1) / 2 * span + low
    if mode == "nearest":
        neighbours = [(ops.rint(padded(at)), ops.constant(1, at.dtype))]
    elif "linear" in mode:
        below = ops.floor(at)
        neighbours = [(padded(below), 1 - (at - below)), (padded(below + 1), at - below)]
    else:
        points = [ops.floor(at) + offset for offset in range(-1, 3)]
        neighbours = [(padded(point), cubic(point - at)) for point in points]

    taps = []
    for point, weight in neighbours:
        index = ops.clip(ops.cast(point, dtypes.int64), 0, ops.dims(size - 1))
        is_inside = ops.equal(ops.cast(index, point.dtype), point)
        taps.append(_Tap(index, ops.where(is_inside, weight, 0)))
    return taps
