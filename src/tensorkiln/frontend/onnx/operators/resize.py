"""Resize and Upsample: one axis after another, each as a weighted sum of a few gathers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.operators import dynamic, static
from tensorkiln.frontend.onnx.operators.common import along, as_float, distinct_axes, repeat
from tensorkiln.frontend.onnx.operators.interpolation import cubic, triangle
from tensorkiln.frontend.onnx.operators.registry import Floats, Ints, converts
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, ceil_div, maximum, minimum, prove_at_most

Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy = Literal["stretch", "not_larger", "not_smaller"]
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
# A scale from data is measured in steps of one over this, which hold any float32 from 1/512 up.
SCALE_STEPS = 1 << 32


@dataclass(frozen=True)
class _Stretch:
    """How one axis changes. The scale is `up / down`, which `new / old` may only come close to."""

    axis: int
    old: Dim
    new: Dim
    up: Dim
    down: Dim
    is_from_data: bool = False  # if so, it may well turn out to be a batch axis, left as it is


@dataclass(frozen=True)
class _Method:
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


@converts("Upsample")
def upsample_by_attribute(
    x: Node, *, mode: Literal["nearest", "linear"] = "nearest", scales: Floats
) -> Node:
    return resize_from_corner(x, ops.constant(scales, dtypes.float32), mode=mode)


@converts("Upsample", since=9)
@converts("Resize")
def resize_from_corner(
    x: Node, scales: Node, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Node:
    y = x if mode == "nearest" else as_float(x)
    y = _resize_axes(y, _by_scales(x, range(x.rank), scales), _Method(mode, "asymmetric", None))
    return ops.cast(y, x.dtype)


@converts("Resize", since=11)
def resize(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Transform = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Node:
    axes = distinct_axes(axes or range(x.rank), x.rank)
    roi, scales, sizes = (None if v is None or v.size == 0 else v for v in (roi, scales, sizes))
    if scales is not None and sizes is not None and not isinstance(scales.size, int):
        scales = None  # opset 11 has no way to omit them but to leave them empty
    if scales is not None and sizes is None:
        stretches = _by_scales(x, axes, scales)
    elif sizes is not None and scales is None:
        stretches = _by_sizes(x, axes, sizes, keep_aspect_ratio_policy)
    else:
        raise ModelError("it needs either scales or sizes")
    transform = coordinate_transformation_mode
    method = _Method(mode, transform, nearest_mode, antialias, exclude_outside, cubic_coeff_a)

    y = x if mode == "nearest" else as_float(x)
    if transform == "tf_crop_and_resize":
        y = _crop_and_resize(y, stretches, roi, method, extrapolation_value)
    else:
        y = _resize_axes(y, stretches, method)
    return ops.cast(y, x.dtype)


def _one_for_each(values: Node, axes: Sequence[int], what: str) -> Node:
    fits = values.size == len(axes) or not isinstance(values.size, int)
    check(fits, f"{values.size} {what} were given for {len(axes)} axes")
    return ops.reshape(values, [len(axes)])


def _by_scales(x: Node, axes: Sequence[int], scales: Node) -> list[_Stretch]:
    scales = ops.cast(_one_for_each(scales, axes, "scales"), dtypes.float32)
    factors = static.partly_known(scales, "Resize's scales")
    old = [x.shape[axis] for axis in axes]
    measured = _measure_scales(old, scales) if None in factors else ()
    stretches = []
    for k, (axis, factor) in enumerate(zip(axes, factors, strict=True)):
        if factor is None:
            new, up = measured[k :: len(axes)]
            stretches.append(_Stretch(axis, old[k], new, up, SCALE_STEPS, is_from_data=True))
        else:
            check(2**-31 < factor < 2**31, f"a scale can't be {factor}")
            up, down = _intended(factor).as_integer_ratio()
            stretches.append(_Stretch(axis, old[k], old[k] * up // down, up, down))
    return stretches


def _measure_scales(old: Sequence[Dim], scales: Node) -> Sequence[Dim]:
    """Every new size, and then every scale. In float32, 10 * 0.7 comes to the 7 that is meant."""
    are_valid = ops.bit_and(ops.less(2**-31, scales), ops.less(scales, 2**16))
    scales = dynamic.checked(scales, are_valid, "a scale must be positive, and below 65536")
    new = ops.cast(ops.dims(old, scales.dtype) * scales, dtypes.int64)
    new = ops.where(ops.equal(scales, 1), ops.dims(old), new)
    return ops.measure(ops.concat([new, ops.cast(scales * SCALE_STEPS, dtypes.int64)], 0), low=0)


def _intended(scale: float) -> Fraction:
    """The float32 nearest to 0.7 stands for 7/10: it must take 10 elements to 7, and not to 6."""
    simple = Fraction(scale).limit_denominator(1024)
    return simple if np.float32(float(simple)) == np.float32(scale) else Fraction(scale)


def _by_sizes(x: Node, axes: Ints, sizes: Node, policy: Policy) -> list[_Stretch]:
    sizes = _one_for_each(sizes, axes, "sizes")
    wanted = static.sizes(sizes, "Resize's sizes", low=0)
    are_from_data = [size is None for size in static.partly_known(sizes, "Resize's sizes")]
    old = [x.shape[axis] for axis in axes]
    if policy == "stretch":
        columns = zip(axes, old, wanted, are_from_data, strict=True)
        return [_Stretch(axis, n, m, m, n, is_from_data) for axis, n, m, is_from_data in columns]
    up, down = _common_scale(wanted, old, policy)
    return [
        _Stretch(axis, n, (2 * n * up + down) // (2 * down), up, down)  # halves round up
        for axis, n in zip(axes, old, strict=True)
    ]


def _common_scale(wanted: Sequence[Dim], old: Sequence[Dim], policy: Policy) -> Sequence[Dim]:
    rule = "an empty tensor has no aspect ratio"
    check(0 not in old, rule)
    pairs = list(zip(wanted, old, strict=True))
    fixed = [Fraction(m, n) for m, n in pairs if isinstance(m, int) and isinstance(n, int)]
    if len(fixed) == len(pairs):
        return (min if policy == "not_larger" else max)(fixed).as_integer_ratio()
    ratios = ops.dims(wanted, dtypes.float64) / ops.dims(old, dtypes.float64)
    chosen = ops.arg_extreme(ratios, "minimum" if policy == "not_larger" else "maximum", 0)
    chosen = dynamic.checked(chosen, ops.less(0, ops.dims(old)), rule)
    return ops.measure(ops.gather(ops.dims(np.array(pairs, object)), [chosen]), low=0)


def _resize_axes(x: Node, stretches: list[_Stretch], method: _Method) -> Node:
    """A pass along the last axis is the slowest, so it is made while the tensor is smallest."""
    grows = all(prove_at_most(stretch.down, stretch.up) for stretch in stretches)
    for stretch in sorted(stretches, key=lambda stretch: stretch.axis, reverse=grows):
        x = _resize_axis(x, stretch, method)
    return x


def _resize_axis(x: Node, stretch: _Stretch, method: _Method) -> Node:
    if stretch.up == stretch.down:
        return x
    copies = 0 if stretch.down == 0 else stretch.up // stretch.down
    if method.repeats_evenly and stretch.up == copies * stretch.down:
        return repeat(x, stretch.axis, copies)
    at = _coordinates(stretch, method.transform)
    if stretch.is_from_data and method.transform == "tf_half_pixel_for_nn":
        at = ops.where(ops.equal(_real(stretch.up), _real(stretch.down)), ops.floor(at), at)
    return _sample(x, stretch, at, method)


def _real(size: Dim) -> Node:
    return ops.dims(size, dtypes.float64)


def _coordinates(stretch: _Stretch, transform: Transform) -> Node:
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


def _crop_and_resize(
    x: Node, stretches: list[_Stretch], roi: Node | None, method: _Method, outside: float
) -> Node:
    if roi is None:
        raise ModelError("tf_crop_and_resize needs a region of interest")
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
        is_inside = ops.bit_and(is_inside, along(within, stretch.axis, x.rank))
    return ops.where(is_inside, x, outside)


def _sample(x: Node, stretch: _Stretch, at: Node, method: _Method) -> Node:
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


def _nearest(at: Node, stretch: _Stretch, rounding: Rounding | None) -> Node:
    if rounding:
        return _ROUNDINGS[rounding](at)
    shrinks = ops.less(_real(stretch.up), _real(stretch.down))
    return ops.where(shrinks, ops.ceil(at), ops.floor(at))


def _filter(stretch: _Stretch, at: Node, method: _Method) -> tuple[Node, Node]:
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
