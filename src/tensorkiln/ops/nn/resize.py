"""Resizing: one axis after another, each as a weighted sum of a few gathers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.ops.nn.norms import per_channel
from tensorkiln.symbolic import Dim, ceil_div, hint, maximum, minimum

Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Transform = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]

# Antialiasing widens the filter as much as the axis shrinks. More taps than this get a loop.
MAX_UNROLLED_TAPS = 8


@dataclass(frozen=True)
class Stretch:
    """How one axis changes. The scale is `up / down`, which `new / old` may only come close to."""

    axis: int
    old: Dim
    new: Dim
    up: Dim
    down: Dim
    is_from_data: bool = False  # if so, it may well turn out to be a batch axis, left as it is


@dataclass(frozen=True)
class Sampling:
    mode: Mode
    transform: Transform
    rounding: Rounding | None  # None rounds down to enlarge and up to shrink
    antialias: int = 0
    exclude_outside: int = 0
    cubic_slope: float = -0.75

    def weight(self, distance: Node) -> Node:
        return triangle(distance) if self.mode == "linear" else cubic(distance, self.cubic_slope)

    @property
    def repeats_evenly(self) -> bool:
        """Whether a whole scale only repeats each element, which needs no gather."""
        if self.transform == "asymmetric":
            return self.mode == "nearest" and self.rounding in ("floor", None)
        is_centered = self.transform in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
        return self.mode == "nearest" and is_centered and self.rounding not in ("floor", "ceil")


_ROUNDINGS: dict[Rounding, Callable[[Node], Node]] = {
    "round_prefer_floor": lambda at: ops.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: ops.floor(at + 0.5),
    "floor": ops.floor,
    "ceil": ops.ceil,
}


def triangle(distance: Node) -> Node:
    """The filter of linear interpolation."""
    return ops.maximum(1 - ops.absolute(distance), 0)


def cubic(distance: Node, a: float = -0.75) -> Node:
    """Keys's filter, whose slope at a distance of 1 is `a`."""
    d = ops.absolute(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = a * (((d - 5) * d + 8) * d - 4)
    return ops.where(ops.less(d, 1), near, ops.where(ops.less(d, 2), far, 0))


def resize_axes(x: Node, stretches: list[Stretch], method: Sampling) -> Node:
    """A pass along the last axis is the slowest, so it is made while the tensor is smallest."""
    grows = all(hint(stretch.down) <= hint(stretch.up) for stretch in stretches)
    for stretch in sorted(stretches, key=lambda stretch: stretch.axis, reverse=grows):
        x = _resize_axis(x, stretch, method)
    return x


def _resize_axis(x: Node, stretch: Stretch, method: Sampling) -> Node:
    if stretch.up == stretch.down:
        return x
    copies = 0 if stretch.down == 0 else stretch.up // stretch.down
    if method.repeats_evenly and stretch.up == copies * stretch.down:
        return ops.repeat(x, stretch.axis, copies)
    at = _coordinates(stretch, method.transform)
    if stretch.is_from_data and method.transform == "tf_half_pixel_for_nn":
        at = ops.where(ops.equal(_real(stretch.up), _real(stretch.down)), ops.floor(at), at)
    return _sample(x, stretch, at, method)


def _real(size: Dim) -> Node:
    return ops.dims(size, dtypes.float64)


def _coordinates(stretch: Stretch, transform: Transform) -> Node:
    """Where in the input each output lies.

    Each is one quotient of whole numbers, `(i*slope + offset) / divisor`, so a coordinate that is
    exactly halfway between two elements comes out as exactly that.
    """
    old, new, up, down = stretch.old, stretch.new, stretch.up, stretch.down
    slope, offset, divisor = {
        "half_pixel": (2 * down, down - up, 2 * up),
        "half_pixel_symmetric": (2 * down, down - up + old * up - new * down, 2 * up),
        "pytorch_half_pixel": (2 * down, (down - up) * minimum(new - 1, 1), 2 * up),
        "tf_half_pixel_for_nn": (2 * down, down, 2 * up),
        "align_corners": (old - 1, 0, maximum(new - 1, 1)),
        "asymmetric": (down, 0, up),
    }[transform]
    steps = ops.cast(ops.iota(new), dtypes.float64)
    return (steps * _real(slope) + _real(offset)) / _real(divisor)


def crop_and_resize(
    x: Node, stretches: list[Stretch], roi: Node, method: Sampling, outside: float
) -> Node:
    """`roi` has each axis's start, and then each end, as shares of the axis."""
    corners = ops.reshape(ops.cast(roi, dtypes.float64), [2 * len(stretches)])
    is_inside = ops.constant(True)
    for k, stretch in enumerate(stretches):
        start, end = (ops.narrow(corners, 0, at, 1) for at in (k, len(stretches) + k))
        last, gaps = _real(stretch.old - 1), _real(stretch.new - 1)
        steps = ops.cast(ops.iota(stretch.new), dtypes.float64)
        travelled = (end - start) * last
        at = start * last + ops.where(ops.less(0, gaps), steps * travelled / gaps, travelled / 2)
        x = _sample(x, stretch, at, method)
        within = ops.bit_and(ops.less_equal(0, at), ops.less_equal(at, last))
        is_inside = ops.bit_and(is_inside, per_channel(within, x, stretch.axis))
    return ops.where(is_inside, x, outside)


def _sample(x: Node, stretch: Stretch, at: Node, method: Sampling) -> Node:
    def inside(positions: Node) -> Node:
        return ops.clip(ops.cast(positions, dtypes.int64), 0, ops.dims(stretch.old - 1))

    axis = stretch.axis
    if method.mode == "nearest":
        return ops.gather(x, [inside(_nearest(at, stretch, method.rounding))], axis)

    def weighted(positions: Node, weights: Node) -> Node:
        weights = ops.reshape(weights, weights.shape + (1,) * (x.rank - 1 - axis))
        terms = ops.gather(x, [positions], axis) * weights
        # An infinity must not spill over from a neighbour along an axis that isn't resized.
        return ops.where(ops.equal(weights, 0), 0, terms) if stretch.is_from_data else terms

    taps, weights = _filter(stretch, at, method)
    tables, count = (inside(taps), ops.cast(weights, x.dtype)), taps.shape[0]
    if not isinstance(count, int) or count > MAX_UNROLLED_TAPS:
        return ops.reduce(weighted(*tables), "add", [axis], keepdims=False)
    rows = ([ops.squeeze(ops.narrow(t, 0, k, 1), [0]) for t in tables] for k in range(count))
    return functools.reduce(ops.add, (weighted(*row) for row in rows))


def _nearest(at: Node, stretch: Stretch, rounding: Rounding | None) -> Node:
    if rounding:
        return _ROUNDINGS[rounding](at)
    shrinks = ops.less(_real(stretch.up), _real(stretch.down))
    return ops.where(shrinks, ops.ceil(at), ops.floor(at))


def _filter(stretch: Stretch, at: Node, method: Sampling) -> tuple[Node, Node]:
    """The positions that are read and their weights, with a row for each tap."""
    radius: Dim = 1 if method.mode == "linear" else 2
    squeeze = _real(1)
    if method.antialias:
        up = maximum(stretch.up, 1)
        radius = maximum(ceil_div(radius * stretch.down, up), radius)
        squeeze = ops.minimum(_real(up) / _real(stretch.down), 1)
    offsets = ops.cast(ops.iota(2 * radius), dtypes.float64) + _real(1 - radius)
    taps = ops.floor(at) + ops.unsqueeze(offsets, [1])
    weights = method.weight((taps - at) * squeeze)
    if method.exclude_outside:
        weights = ops.where(ops.equal(taps, ops.clip(taps, 0, _real(stretch.old - 1))), weights, 0)
    if method.exclude_outside or method.antialias:
        total = ops.reduce(weights, "add", [0])
        weights = weights / ops.where(ops.equal(total, 0), 1, total)
    return taps, weights
