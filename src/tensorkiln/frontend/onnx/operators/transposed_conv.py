"""ConvTranspose, as an ordinary convolution that multiplies no inserted zeros.

With stride s, the output at `i*s + r` is the sum over j of `x[i - j] * w[j*s + r]`. So each phase r
is a convolution of stride 1 with every s-th weight. The phases are computed as extra output
channels, and then interleaved.
"""

import itertools

from tensorkiln import ops
from tensorkiln.frontend.onnx.operators.common import flip, pad_or_crop
from tensorkiln.frontend.onnx.operators.registry import Ints, converts
from tensorkiln.frontend.onnx.operators.windows import (
    AutoPad,
    add_bias,
    explicit_window,
    kernel_of,
    split_padding,
    with_kernel,
)
from tensorkiln.graph import Node
from tensorkiln.ops import Window
from tensorkiln.ops.rules import check
from tensorkiln.symbolic import Dim, maximum, minimum, product, round_up

_flatten = itertools.chain.from_iterable


@converts("ConvTranspose")
def conv_transpose(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    weights = with_kernel(weights, kernel_shape)
    window = explicit_window(x, kernel_of(weights, kernel_shape), strides, dilations, pads)
    rank = x.rank - 2
    output_padding, output_shape = output_padding or (0,) * rank, output_shape[-rank:]
    check(len(output_padding) == rank, f"output_padding doesn't fit {rank} spatial axes")
    check(len(output_shape) in (0, rank), f"output_shape doesn't fit {rank} spatial axes")
    check(group > 0, f"there can't be {group} groups")

    y = _whole_output(x, weights, window, group)
    margins: list[tuple[Dim, Dim]] = [(0, 0), (0, 0)]
    for axis, (size, stride) in enumerate(zip(x.shape[2:], window.strides, strict=True)):
        length = (size - 1) * stride + window.extents[axis] + output_padding[axis]
        before, after = (0, 0) if auto_pad == "VALID" else window.pads[axis]
        if output_shape or auto_pad.startswith("SAME"):
            excess = length - (output_shape[axis] if output_shape else size * stride)
            before, after = split_padding(maximum(excess, 0), auto_pad)
            after += minimum(excess, 0)  # an output that falls short is extended at its end
        margins.append((-before, length - after - y.shape[2 + axis]))
    return add_bias(pad_or_crop(y, margins), bias)


def _whole_output(x: Node, weights: Node, window: Window, groups: int) -> Node:
    """Every position that an input reaches, and up to `stride - 1` more at the end."""
    rank, strides = x.rank - 2, window.strides
    phased = _weights_by_phase(_without_gaps(weights, window), strides, groups)
    batch, outputs, phases = x.shape[0], weights.shape[1], product(strides)
    inner_groups = groups
    if phased.shape[:2] == (groups * phases, 1) and groups > 1:
        # Repeating the input for each phase keeps a depthwise convolution depthwise.
        by_group = ops.reshape(phased, (groups, phases, *phased.shape[2:]))
        phased = ops.reshape(ops.transpose(by_group, (1, 0, *range(2, x.rank))), phased.shape)
        copies = ops.broadcast_to(ops.unsqueeze(x, [1]), (batch, phases, *x.shape[1:]))
        x = ops.reshape(copies, (batch, phases * x.shape[1], *x.shape[2:]))
        assert isinstance(phases, int)
        inner_groups, groups, outputs = groups * phases, 1, groups
    pads, ones = tuple((taps - 1, taps - 1) for taps in phased.shape[2:]), (1,) * rank
    y = ops.conv(x, phased, strides=ones, dilations=ones, pads=pads, groups=inner_groups)

    sizes = y.shape[2:]
    y = ops.reshape(y, (batch, groups, *strides, outputs, *sizes))
    y = ops.transpose(y, (0, 1, 2 + rank, *_flatten((3 + rank + a, 2 + a) for a in range(rank))))
    return ops.reshape(
        y, (batch, groups * outputs, *map(product, zip(sizes, strides, strict=True)))
    )


def _without_gaps(weights: Node, window: Window) -> Node:
    """The kernel with zeros in the gaps of its dilation, and up to a multiple of the stride."""
    channels, untouched = weights.shape[:2], [(0, 0), (0, 0)]
    if max(window.dilations) > 1:
        spaced = ops.reshape(weights, (*channels, *_flatten((n, 1) for n in window.sizes)))
        gaps = _flatten([(0, 0), (0, gap - 1)] for gap in window.dilations)
        lengths = map(product, zip(window.sizes, window.dilations, strict=True))
        weights = ops.reshape(ops.pad(spaced, [*untouched, *gaps]), (*channels, *lengths))
    axes = zip(weights.shape[2:], window.extents, window.strides, strict=True)
    return pad_or_crop(weights, [*untouched, *((0, round_up(e, s) - n) for n, e, s in axes)])


def _weights_by_phase(weights: Node, strides: Ints, groups: int) -> Node:
    """From (inputs, outputs per group, *kernel) to (all outputs, inputs per group, *taps).

    Within a group the phase varies slowest, so that each output pixel's channels lie together.
    """
    inputs, outputs = weights.shape[0] // groups, weights.shape[1]
    taps = [size // stride for size, stride in zip(weights.shape[2:], strides, strict=True)]
    split = ops.reshape(
        weights, (groups, inputs, outputs, *_flatten(zip(taps, strides, strict=True)))
    )
    tap_axes, phase_axes = range(3, split.rank, 2), range(4, split.rank, 2)
    for axis in tap_axes:
        split = flip(split, axis)
    arranged = ops.transpose(split, (0, *phase_axes, 2, 1, *tap_axes))
    return ops.reshape(arranged, (groups * outputs * product(strides), inputs, *taps))
