"""Pooling over regions of interest.

A loop takes one region on each trip, because its size decides how many pixels each bin reads. The
image is put channels-last, so that a pixel is read as one vector. Within a trip the axes are
(row of bins, column of bins, row in the bin, column in the bin, channel).
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, Literal

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators.common import along, as_scalar, check_float, shaped
from tensorkiln.frontend.onnx.operators.registry import Ints, converts, forwards_attributes
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, Symbol

Span = tuple[Node, Node]  # where a region starts and ends along one axis
Reader = Callable[[Node, Node], Node]  # the pixels at these rows and columns
Mode = Literal["avg", "max"]


def _for_each_region(
    x: Node, images: Node, corners: Node, pool: Callable[[Reader, list[Span]], Node]
) -> Node:
    """`corners` has a row (left, top, right, bottom) for each region."""
    check_float(x)
    check(x.rank == 4, "the image must be (batch, channels, height, width)")
    pixels, count = ops.transpose(x, (0, 2, 3, 1)), corners.shape[0]
    if count == 0:  # the loop's body needs a region to be built from, though it never runs
        images, corners = ops.dims([0]), ops.full((1, 4), 0, corners.dtype)

    def trip(number: Symbol, _: list[Node]) -> list[Node]:
        image, own = as_scalar(ops.narrow(images, 0, number, 1)), ops.narrow(corners, 0, number, 1)
        left, top, right, bottom = (as_scalar(ops.narrow(own, 1, k, 1)) for k in range(4))
        spans = [(top, bottom), (left, right)]
        return [pool(lambda rows, columns: ops.gather(pixels, [image, rows, columns]), spans)]

    (pooled,) = ops.loop(trip, [], limit=count)
    return ops.transpose(pooled, (0, 3, 1, 2))


def _numbered(count: Dim, axis: int, dtype: dtypes.DType) -> Node:
    return along(ops.cast(ops.iota(count), dtype), axis, 4)


@converts("RoiAlign", since=16)
def roi_align(
    x: Node,
    rois: Node,
    batch_indices: Node,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Mode = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Node:
    check(min(output_height, output_width) > 0, "its output's height and width must be positive")
    check(sampling_ratio >= 0, "its sampling_ratio can't be negative")
    is_shifted = coordinate_transformation_mode == "half_pixel"
    corners = shaped(rois, (batch_indices.size, 4), "the regions") * spatial_scale

    def samples(axis: int, span: Span, bins: int) -> Node:
        start, end = span
        bin_size = (end - start if is_shifted else ops.maximum(end - start, 1)) / bins
        adaptive = ops.maximum(ops.cast(ops.ceil(bin_size), dtypes.int64), 0)
        count = sampling_ratio or ops.measure(adaptive, low=0, origin="RoiAlign's regions")[0]
        within = (_numbered(count, axis + 2, x.dtype) + 0.5) * bin_size / ops.dims(count, x.dtype)
        return start + _numbered(bins, axis, x.dtype) * bin_size + within

    def pool(read: Reader, spans: list[Span]) -> Node:
        rows, columns = samples(0, spans[0], output_height), samples(1, spans[1], output_width)
        pairs = itertools.product(_neighbours(rows, x.shape[2]), _neighbours(columns, x.shape[3]))
        terms = [ops.unsqueeze(a * b, [4]) * read(i, j) for (i, a), (j, b) in pairs]
        count = ops.dims(rows.shape[2] * columns.shape[3], x.dtype)
        if mode == "avg":
            total = ops.reduce(functools.reduce(ops.add, terms), "add", [2, 3], keepdims=False)
            return total / ops.maximum(count, 1)
        # The standard takes the largest weighted neighbour, and not the largest interpolated value.
        peak = ops.reduce(functools.reduce(ops.maximum, terms), "maximum", [2, 3], keepdims=False)
        return ops.where(ops.equal(count, 0), 0, peak)

    images = shaped(batch_indices, (batch_indices.size,), "the batch indices")
    return _for_each_region(x, images, corners - 0.5 if is_shifted else corners, pool)


@converts("RoiAlign")
@forwards_attributes(roi_align, without=["coordinate_transformation_mode"])
def roi_align_without_shift(x: Node, rois: Node, batch_indices: Node, **attributes: Any) -> Node:
    attributes["coordinate_transformation_mode"] = "output_half_pixel"
    return roi_align(x, rois, batch_indices, **attributes)


def _neighbours(at: Node, size: Dim) -> list[tuple[Node, Node]]:
    """The two pixels around each position, and their weights. An edge reaches one pixel further."""
    is_near = ops.bit_and(ops.less_equal(-1, at), ops.less_equal(at, ops.dims(size, at.dtype)))
    at = ops.clip(at, 0, ops.dims(size - 1, at.dtype))
    low, fraction = ops.cast(at, dtypes.int64), at - ops.floor(at)
    high = ops.minimum(low + 1, ops.dims(size - 1))
    return [(low, ops.where(is_near, 1 - fraction, 0)), (high, ops.where(is_near, fraction, 0))]


@converts("MaxRoiPool")
def max_roi_pool(x: Node, rois: Node, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Node:
    check(len(pooled_shape) == 2 and min(pooled_shape) > 0, "it needs a positive height and width")
    check(rois.rank == 2, "the regions must be a matrix")
    rois = shaped(rois, (rois.shape[0], 5), "the regions")
    scaled = ops.narrow(rois, 1, 1, 4) * spatial_scale
    corners = ops.where(ops.less(scaled, 0), ops.ceil(scaled - 0.5), ops.floor(scaled + 0.5))

    def pixels(axis: int, span: Span) -> tuple[Node, Node]:
        """Each bin's pixels, and whether it has any. A short bin repeats its last one."""
        (start, end), size, bins = span, ops.dims(x.shape[axis + 2]), pooled_shape[axis]
        bin_size, number = ops.maximum(end - start + 1, 1) / bins, _numbered(bins, axis, x.dtype)
        edges = ops.floor(number * bin_size), ops.ceil((number + 1) * bin_size)
        first, stop = (ops.clip(ops.cast(start + edge, dtypes.int64), 0, size) for edge in edges)
        (longest,) = ops.measure(ops.reduce(stop - first, "maximum", [axis]), low=0)
        places = first + _numbered(longest, axis + 2, dtypes.int64)
        return ops.maximum(ops.minimum(places, stop - 1), 0), ops.less(first, stop)

    def pool(read: Reader, spans: list[Span]) -> Node:
        (rows, has_rows), (columns, has_columns) = pixels(0, spans[0]), pixels(1, spans[1])
        peak = ops.reduce(read(rows, columns), "maximum", [2, 3], keepdims=False)
        return ops.where(ops.squeeze(ops.bit_and(has_rows, has_columns), [3]), peak, 0)

    return _for_each_region(x, ops.cast(ops.narrow(rois, 1, 0, 1), dtypes.int64), corners, pool)
