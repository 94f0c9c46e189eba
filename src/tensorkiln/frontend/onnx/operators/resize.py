"""Resize and Upsample: one axis after another, each as a weighted sum of a few gathers."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.operators import static
from tensorkiln.frontend.onnx.operators.common import along, as_float, distinct_axes, repeat
from tensorkiln.frontend.onnx.operators.interpolation import cubic, triangle
from tensorkiln.frontend.onnx.operators.registry import Floats, Ints, converts
from tensorkiln.graph import Node
from tensorkiln.ops.rules import check
from tensorkiln.symbolic import Dim, maximum, minimum, prove_at_most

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

MOST_TAPS = 512  # antialiasing widens the filter as much as the axis shrinks


@dataclass(frozen=True)
class _Stretch:
    """How one axis changes. The scale is `up / down`, which `new / old` may only come close to."""

    axis: int
    old: Dim
    new: Dim
    up: Dim
    down: Dim


@dataclass(frozen=True)
class _Method:
    mode: Mode
    transform: Transform
    rounding: Rounding
    antialias: int = 0
    exclude_outside: int = 0
    cubic_slope: float = -0.75

    def weight(self, distance: Node) -> Node:
        return triangle(distance) if self.mode == "linear" else cubic(distance, self.cubic_slope)

    @property
    def repeats_evenly(self) -> bool:
        """Whether a whole scale only repeats each element, which needs no gather."""
        if self.transform == "asymmetric":
            return self.mode == "nearest" and self.rounding == "floor"
        is_centered = self.transform in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
        return self.mode == "nearest" and is_centered and self.rounding.startswith("round")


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
    """Before opset 11, the nearest element was found rounding down to enlarge and up to shrink."""
    y = x if mode == "nearest" else as_float(x)
    for stretch in _by_scales(x, range(x.rank), scales):
        rounding: Rounding = "floor" if prove_at_most(stretch.down, stretch.up) else "ceil"
        y = _resize_axis(y, stretch, _Method(mode, "asymmetric", rounding))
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
        for stretch in stretches:
            y = _resize_axis(y, stretch, method)
    return ops.cast(y, x.dtype)


def _by_scales(x: Node, axes: Sequence[int], scales: Node) -> list[_Stretch]:
    factors = static.floats(scales, "Resize's scales")
    check(len(factors) == len(axes), f"{len(factors)} scales were given for {len(axes)} axes")
    stretches = []
    for axis, factor in zip(axes, factors, strict=True):
        check(2**-31 < factor < 2**31, f"a scale can't be {factor}")
        up, down = _intended(factor).as_integer_ratio()
        stretches.append(_Stretch(axis, x.shape[axis], x.shape[axis] * up // down, up, down))
    return stretches


def _intended(scale: float) -> Fraction:
    """The float32 nearest to 0.7 stands for 7/10: it must take 10 elements to 7, and not to 6."""
    simple = Fraction(scale).limit_denominator(1024)
    return simple if np.float32(float(simple)) == np.float32(scale) else Fraction(scale)


def _by_sizes(x: Node, axes: Ints, sizes: Node, policy: Policy) -> list[_Stretch]:
    wanted = static.sizes(sizes, "Resize's sizes")
    check(len(wanted) == len(axes), f"{len(wanted)} sizes were given for {len(axes)} axes")
    old = [x.shape[axis] for axis in axes]
    if policy == "stretch":
        return [_Stretch(a, n, m, m, n) for a, n, m in zip(axes, old, wanted, strict=True)]
    what = f"a size given to Resize with keep_aspect_ratio_policy='{policy}'"
    numerators, denominators = static.integers(sizes, what), static.integers(ops.dims(old), what)
    check(0 not in denominators, "an empty tensor has no aspect ratio")
    choose = min if policy == "not_larger" else max
    up, down = choose(map(Fraction, numerators, denominators)).as_integer_ratio()
    return [
        _Stretch(axis, n, (2 * n * up + down) // (2 * down), up, down)  # halves round up
        for axis, n in zip(axes, old, strict=True)
    ]


def _resize_axis(x: Node, stretch: _Stretch, method: _Method) -> Node:
    if stretch.up == stretch.down:
        return x
    copies = 0 if stretch.down == 0 else stretch.up // stretch.down
    if method.repeats_evenly and stretch.up == copies * stretch.down:
        return repeat(x, stretch.axis, copies)
    return _sample(x, stretch, _coordinates(stretch, method.transform), method)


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
    last = ops.dims(stretch.old - 1)

    def elements(positions: Node) -> Node:
        return ops.gather(x, [ops.clip(ops.cast(positions, dtypes.int64), 0, last)], stretch.axis)

    if method.mode == "nearest":
        return elements(_ROUNDINGS[method.rounding](at))

    squeeze = _antialiasing_scale(stretch) if method.antialias else 1.0
    radius = math.ceil((1 if method.mode == "linear" else 2) / squeeze)
    if 2 * radius > MOST_TAPS:
        raise UnsupportedError(f"Resize with antialiasing over more than {MOST_TAPS} elements")
    taps = [ops.floor(at) + k for k in range(1 - radius, radius + 1)]
    weights = [method.weight((tap - at) * squeeze) for tap in taps]
    if method.exclude_outside:
        is_inside = [ops.equal(tap, ops.clip(tap, 0, _real(stretch.old - 1))) for tap in taps]
        weights = [ops.where(ok, w, 0) for ok, w in zip(is_inside, weights, strict=True)]
    if method.exclude_outside or method.antialias:
        total = functools.reduce(ops.add, weights)
        weights = [weight / ops.where(ops.equal(total, 0), 1, total) for weight in weights]
    terms = (
        elements(tap) * along(ops.cast(weight, x.dtype), stretch.axis, x.rank)
        for tap, weight in zip(taps, weights, strict=True)
    )
    return functools.reduce(ops.add, terms)


def _antialiasing_scale(stretch: _Stretch) -> float:
    up, down = static.integers(
        ops.dims([stretch.up, stretch.down]), "an antialiased Resize's scale"
    )
    return up / down if 0 < up < down else 1.0
