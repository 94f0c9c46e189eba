"""The gradients of pools. Each input collects from the windows over it, so nothing is scattered."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from tensorkiln import ops
from tensorkiln.graph import Node
from tensorkiln.ops import Window
from tensorkiln.ops.gradients.contractions import seen_by, trimmed
from tensorkiln.ops.gradients.movement import spaced
from tensorkiln.ops.gradients.reductions import through_own_products
from tensorkiln.ops.gradients.reverse import differentiates, gradients

# Finding an extreme takes a few nodes for each tap, so a larger window goes one axis at a time.
MAX_TAPS_AT_ONCE = 16

_flatten = itertools.chain.from_iterable


@differentiates(ops.POOL)
def pool(node: Node, g: Node, position: int) -> Node:
    """As in PyTorch, the first element that reaches a window's extreme gets all its gradient."""
    (x,), window = node.inputs, ops.window_of(node)

    def spread(totals: Node) -> Node:
        return _through_sums(x, totals, window)

    if node.attrs["combine"] == "add":
        return spread(g)
    if node.attrs["combine"] == "mul":
        return through_own_products(x, g, functools.partial(ops.pool, **vars(window)), spread)
    if math.prod(window.sizes) > max(MAX_TAPS_AT_ONCE, *window.sizes):
        return _axis_by_axis(node, g, window)
    winners = _with_phases(_first_extremes(node, window))
    return _add_windows(
        x, g, window, lambda taps: ops.where(ops.equal(winners, taps), _with_phases(g), 0)
    )


def _through_sums(x: Node, g: Node, window: Window) -> Node:
    if window.sizes == window.extents == window.strides:
        return _add_windows(x, g, window, lambda _: _with_phases(g))
    margins = trimmed(window, x, g).pads
    for axis, stride in enumerate(window.strides, 2):
        g = spaced(g, axis, stride)
    axes = zip(margins, window.extents, window.strides, strict=True)
    pads = [(extent - 1 - a, extent - stride - b) for (a, b), extent, stride in axes]
    rank = len(pads)
    dense = Window(window.sizes, (1,) * rank, window.dilations, ((0, 0),) * rank)
    return ops.pool(ops.pad_or_crop(g, [(0, 0), (0, 0), *pads]), "add", **vars(dense))


def _axis_by_axis(node: Node, g: Node, window: Window) -> Node:
    """The first row that has the extreme, and the first place in it, is still the first of all."""
    x = y = ops.detach(node.inputs[0])
    idle = {"sizes": 1, "strides": 1, "dilations": 1, "pads": (0, 0)}
    for axis in reversed(range(len(window.sizes))):
        along = {
            name: tuple(value if n == axis else idle[name] for n, value in enumerate(values))
            for name, values in vars(window).items()
        }
        y = ops.POOL(y, combine=node.attrs["combine"], **along)
    (result,) = gradients([y], [g], [x])
    assert result is not None
    return result


def _first_extremes(node: Node, window: Window) -> Node:
    """The number of the tap at which each window first meets its result. Padding equals nothing."""
    padded = ops.pad(node.inputs[0], ((0, 0), (0, 0), *window.pads), math.nan)
    found = ops.full(node.shape, -1, node.dtype)
    for number, tap in reversed(list(enumerate(window.taps))):
        is_extreme = ops.equal(seen_by(tap, padded, window, node.shape[2:]), node)
        found = ops.where(is_extreme, number, found)
    return found


def _with_phases(y: Node) -> Node:
    """Each spatial axis is followed by one for the positions within a stride.

    Channels go last, as windows have them in memory. What is made of this then lies that way too.
    """
    return ops.unsqueeze(ops.transpose(y, (0, *range(2, y.rank), 1)), range(2, 2 * y.rank - 2, 2))


def _add_windows(x: Node, y: Node, window: Window, term: Callable[[Node], Node]) -> Node:
    """The sum, for each element of `x`, of what the windows over it give it.

    The windows are cut into pieces of one stride, since those of neighbours lie side by side.
    `term` is given a piece's tap numbers, with NaN where it has none, and gives its values.
    """
    pieces = [-(-n // stride) for n, stride in zip(window.extents, window.strides, strict=True)]
    numbers = np.full(np.multiply(pieces, window.strides), np.nan, x.dtype)
    taps = tuple(np.s_[:n:gap] for n, gap in zip(window.extents, window.dilations, strict=True))
    numbers[taps] = np.arange(math.prod(window.sizes)).reshape(window.sizes)
    numbers = numbers.reshape(*_flatten(zip(pieces, window.strides, strict=True)))

    batch, channels = x.shape[:2]
    shape = (batch, *_flatten(zip(y.shape[2:], window.strides, strict=True)), channels)
    terms = []
    for piece in np.ndindex(*pieces):
        own = numbers[tuple(_flatten((np.s_[n : n + 1], np.s_[:]) for n in piece))]
        if not np.isnan(own).all():
            shifts = (((n, count - 1 - n), (0, 0)) for n, count in zip(piece, pieces, strict=True))
            values = ops.broadcast_to(term(ops.constant(own[..., None].copy())), shape)
            terms.append(ops.pad(values, [(0, 0), *_flatten(shifts), (0, 0)]))
    total = functools.reduce(ops.add, terms)
    lengths = [total.shape[axis] * total.shape[axis + 1] for axis in range(1, total.rank - 1, 2)]
    total = ops.reshape(total, (batch, *lengths, channels))
    total = ops.transpose(total, (0, x.rank - 1, *range(1, x.rank - 1)))
    axes = zip(window.pads, lengths, x.shape[2:], strict=True)
    margins = [(-before, size + before - length) for (before, _), length, size in axes]
    return ops.pad_or_crop(total, [(0, 0), (0, 0), *margins])
