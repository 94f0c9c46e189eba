"""Pools that round their size up, pools that average, and where peaks are."""

from dataclasses import replace

from tensorkiln import dtypes
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Node
from tensorkiln.ops import elementwise as ew
from tensorkiln.ops.composites import full, is_nan
from tensorkiln.ops.convolution import Ints, Window, pool
from tensorkiln.ops.movement import Padding, narrow, pad, reshape, transpose
from tensorkiln.ops.sources import dims, iota
from tensorkiln.symbolic import product

# MaxPool's indices take a few nodes for each tap of the window.
MAX_INDEXED_TAPS = 1024


def rounded_up(x: Node, window: Window) -> Window:
    """The window with enough padding at the end for a last, partial step.

    `stride - 1` more turns the floor into a ceiling, and no more than `extent - 1` in all keeps a
    window from starting in the padding. Neither depends on the input's size.
    """
    pads = []
    axes = zip(x.shape[2:], window.pads, window.extents, window.strides, strict=True)
    for size, (before, after), extent, stride in axes:
        assert isinstance(after, int)
        ample = min(after + stride - 1, max(extent - 1, after))
        steps = (size + before + ample - extent) // stride
        is_needed = steps != (size + before + after - extent) // stride
        pads.append((before, ample if is_needed or after >= extent else after))
    return replace(window, pads=tuple(pads))


def average(x: Node, window: Window, counted: Padding) -> Node:
    """The part of the window's padding that is `counted` adds to the divisor."""
    sums = pool(x, "add", **vars(window))
    if window.pads == counted:
        return sums / dims(product(window.sizes), x.dtype)
    # Pooling ones counts the elements under each window.
    sizes = [size + a + b for size, (a, b) in zip(x.shape[2:], counted, strict=True)]
    others = tuple((a - c, b - d) for (a, b), (c, d) in zip(window.pads, counted, strict=True))
    return sums / pool(
        full((1, 1, *sizes), 1, x.dtype), "add", **vars(replace(window, pads=others))
    )


def peak_indices(x: Node, peaks: Node, window: Window, *, column_major: bool) -> Node:
    """Where in the flattened `x` each window first meets its peak."""
    if (taps := product(window.sizes)) not in range(MAX_INDEXED_TAPS + 1):
        raise UnsupportedError(f"MaxPool's indices for a window of {taps} elements")
    spatial = range(2, x.rank)
    order = (0, 1, *(reversed(spatial) if column_major else spatial))
    offsets = transpose(reshape(iota(x.size), [x.shape[a] for a in order]), order)
    padding = ((0, 0), (0, 0), *window.pads)
    values, offsets = pad(x, padding), pad(offsets, padding, -1)

    def seen_by(tap: Ints, padded: Node) -> Node:
        for axis, k, gap, stride in zip(
            spatial, tap, window.dilations, window.strides, strict=True
        ):
            padded = narrow(padded, axis, k * gap, peaks.shape[axis], stride)
        return padded

    found = full(peaks.shape, -1, dtypes.int64)
    for tap in reversed(window.taps):
        value, offset = seen_by(tap, values), seen_by(tap, offsets)
        is_peak = ew.bit_or(ew.equal(value, peaks), is_nan(value))
        found = ew.where(ew.bit_and(is_peak, ew.less_equal(0, offset)), offset, found)
    return found
