"""Resize and Upsample: how their scales, sizes and policies stretch each axis."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.operators import dynamic, static
from tensorkiln.frontend.onnx.operators.common import as_float, distinct_axes
from tensorkiln.frontend.onnx.operators.registry import Floats, Ints, converts
from tensorkiln.graph import Node
from tensorkiln.ops.nn.resize import (
    Mode,
    Rounding,
    Sampling,
    Stretch,
    Transform,
    crop_and_resize,
    resize_axes,
)
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim

Policy = Literal["stretch", "not_larger", "not_smaller"]
# A scale from data is measured in steps of one over this, which hold any float32 from 1/512 up.
SCALE_STEPS = 1 << 32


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
    y = resize_axes(y, _by_scales(x, range(x.rank), scales), Sampling(mode, "asymmetric", None))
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
    method = Sampling(mode, transform, nearest_mode, antialias, exclude_outside, cubic_coeff_a)

    y = x if mode == "nearest" else as_float(x)
    if transform != "tf_crop_and_resize":
        return ops.cast(resize_axes(y, stretches, method), x.dtype)
    if roi is None:
        raise ModelError("tf_crop_and_resize needs a region of interest")
    return ops.cast(crop_and_resize(y, stretches, roi, method, extrapolation_value), x.dtype)


def _one_for_each(values: Node, axes: Sequence[int], what: str) -> Node:
    fits = values.size == len(axes) or not isinstance(values.size, int)
    check(fits, f"{values.size} {what} were given for {len(axes)} axes")
    return ops.reshape(values, [len(axes)])


def _by_scales(x: Node, axes: Sequence[int], scales: Node) -> list[Stretch]:
    scales = ops.cast(_one_for_each(scales, axes, "scales"), dtypes.float32)
    factors = static.partly_known(scales, "Resize's scales")
    old = [x.shape[axis] for axis in axes]
    measured = _measure_scales(old, scales) if None in factors else ()
    stretches = []
    for k, (axis, factor) in enumerate(zip(axes, factors, strict=True)):
        if factor is None:
            new, up = measured[k :: len(axes)]
            stretches.append(Stretch(axis, old[k], new, up, SCALE_STEPS, is_from_data=True))
        else:
            check(2**-31 < factor < 2**31, f"a scale can't be {factor}")
            up, down = _intended(factor).as_integer_ratio()
            stretches.append(Stretch(axis, old[k], old[k] * up // down, up, down))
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


def _by_sizes(x: Node, axes: Ints, sizes: Node, policy: Policy) -> list[Stretch]:
    sizes = _one_for_each(sizes, axes, "sizes")
    wanted = static.sizes(sizes, "Resize's sizes", low=0)
    are_from_data = [size is None for size in static.partly_known(sizes, "Resize's sizes")]
    old = [x.shape[axis] for axis in axes]
    if policy == "stretch":
        columns = zip(axes, old, wanted, are_from_data, strict=True)
        return [Stretch(axis, n, m, m, n, is_from_data) for axis, n, m, is_from_data in columns]
    up, down = _common_scale(wanted, old, policy)
    return [
        Stretch(axis, n, (2 * n * up + down) // (2 * down), up, down)  # halves round up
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
