"""Pools that round their size up, and pools that average."""

from dataclasses import replace

from tensorkiln.graph import Node
from tensorkiln.ops.composites import full
from tensorkiln.ops.convolution import Window, pool
from tensorkiln.ops.movement import Padding
from tensorkiln.ops.sources import dims
from tensorkiln.symbolic import product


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
