"""A transposed convolution, as an ordinary one that multiplies no inserted zeros.

With stride s, the output at `i*s + r` is the sum over j of `x[i - j] * w[j*s + r]`. So each phase r
is a convolution of stride 1 with every s-th weight. The phases are computed as extra output
channels, and then interleaved.
"""

import itertools

from tensorkiln.graph import Node
from tensorkiln.ops.convolution import Ints, Window, conv
from tensorkiln.ops.movement import (
    broadcast_to,
    flip,
    pad,
    pad_or_crop,
    reshape,
    transpose,
    unsqueeze,
)
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, product, prove_at_most, round_up

_flatten = itertools.chain.from_iterable


def conv_transpose(x: Node, weights: Node, window: Window, groups: int = 1) -> Node:
    """`weights` are (channels, outputs per group, *kernel).

    The window's pads are cut off the positions that the input reaches. Negative ones add zeros.
    """
    check(groups > 0, f"there can't be {groups} groups")
    axes = zip(window.extents, window.pads, strict=True)
    pads = tuple((extent - 1 - a, extent - 1 - b) for extent, (a, b) in axes)
    if max(window.strides) == 1 and all(prove_at_most(0, n) for n in _flatten(pads)):
        flipped = _weights_by_phase(weights, window.strides, groups)
        return conv(
            x, flipped, strides=window.strides, dilations=window.dilations, pads=pads, groups=groups
        )
    y = _whole_output(x, weights, window, groups)
    margins: list[tuple[Dim, Dim]] = [(0, 0), (0, 0)]
    for axis, (before, after) in enumerate(window.pads):
        length = (x.shape[2 + axis] - 1) * window.strides[axis] + window.extents[axis]
        margins.append((-before, length - after - y.shape[2 + axis]))
    return pad_or_crop(y, margins)


def _whole_output(x: Node, weights: Node, window: Window, groups: int) -> Node:
    """Every position that an input reaches, and up to `stride - 1` more at the end."""
    rank, strides = x.rank - 2, window.strides
    phased = _weights_by_phase(_without_gaps(weights, window), strides, groups)
    batch, outputs, phases = x.shape[0], weights.shape[1], product(strides)
    inner_groups = groups
    if phased.shape[:2] == (groups * phases, 1) and groups > 1:
        # Repeating the input for each phase keeps a depthwise convolution depthwise.
        by_group = reshape(phased, (groups, phases, *phased.shape[2:]))
        phased = reshape(transpose(by_group, (1, 0, *range(2, x.rank))), phased.shape)
        copies = broadcast_to(unsqueeze(x, [1]), (batch, phases, *x.shape[1:]))
        x = reshape(copies, (batch, phases * x.shape[1], *x.shape[2:]))
        assert isinstance(phases, int)
        inner_groups, groups, outputs = groups * phases, 1, groups
    pads, ones = tuple((taps - 1, taps - 1) for taps in phased.shape[2:]), (1,) * rank
    y = conv(x, phased, strides=ones, dilations=ones, pads=pads, groups=inner_groups)

    sizes = y.shape[2:]
    y = reshape(y, (batch, groups, *strides, outputs, *sizes))
    y = transpose(y, (0, 1, 2 + rank, *_flatten((3 + rank + a, 2 + a) for a in range(rank))))
    return reshape(y, (batch, groups * outputs, *map(product, zip(sizes, strides, strict=True))))


def _without_gaps(weights: Node, window: Window) -> Node:
    """The kernel with zeros in the gaps of its dilation, and up to a multiple of the stride."""
    channels, untouched = weights.shape[:2], [(0, 0), (0, 0)]
    if max(window.dilations) > 1:
        spaced = reshape(weights, (*channels, *_flatten((n, 1) for n in window.sizes)))
        gaps = _flatten([(0, 0), (0, gap - 1)] for gap in window.dilations)
        lengths = map(product, zip(window.sizes, window.dilations, strict=True))
        weights = reshape(pad(spaced, [*untouched, *gaps]), (*channels, *lengths))
    axes = zip(weights.shape[2:], window.extents, window.strides, strict=True)
    return pad_or_crop(weights, [*untouched, *((0, round_up(e, s) - n) for n, e, s in axes)])


def _weights_by_phase(weights: Node, strides: Ints, groups: int) -> Node:
    """From (inputs, outputs per group, *kernel) to (all outputs, inputs per group, *taps).

    Within a group the phase varies slowest, so that each output pixel's channels lie together.
    """
    inputs, outputs = weights.shape[0] // groups, weights.shape[1]
    taps = [size // stride for size, stride in zip(weights.shape[2:], strides, strict=True)]
    split = reshape(weights, (groups, inputs, outputs, *_flatten(zip(taps, strides, strict=True))))
    tap_axes, phase_axes = range(3, split.rank, 2), range(4, split.rank, 2)
    for axis in tap_axes:
        split = flip(split, axis)
    arranged = transpose(split, (0, *phase_axes, 2, 1, *tap_axes))
    return reshape(arranged, (groups * outputs * product(strides), inputs, *taps))
