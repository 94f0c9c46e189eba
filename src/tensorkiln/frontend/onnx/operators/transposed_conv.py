"""ConvTranspose."""

from dataclasses import replace

from tensorkiln import ops
from tensorkiln.frontend.onnx.operators.conv_pool import (
    AutoPad,
    add_bias,
    conv_by_taps,
    explicit_window,
    extents_of,
    has_free_kernel,
    kernel_of,
    split_padding,
    with_kernel,
)
from tensorkiln.frontend.onnx.operators.registry import Ints, converts
from tensorkiln.graph import Node
from tensorkiln.ops import Window
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, maximum, minimum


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

    cuts, extents = [], extents_of(weights, window)
    for axis, (size, stride) in enumerate(zip(x.shape[2:], window.strides, strict=True)):
        length = (size - 1) * stride + extents[axis] + output_padding[axis]
        before, after = (0, 0) if auto_pad == "VALID" else window.pads[axis]
        if output_shape or auto_pad.startswith("SAME"):
            excess = length - (output_shape[axis] if output_shape else size * stride)
            before, after = split_padding(maximum(excess, 0), auto_pad)
            after += minimum(excess, 0)  # an output that falls short is extended at its end
        cuts.append((before, after - output_padding[axis]))
    transposed = _with_free_kernel if has_free_kernel(weights) else ops.conv_transpose
    return add_bias(transposed(x, weights, replace(window, pads=tuple(cuts)), group), bias)


def _with_free_kernel(x: Node, weights: Node, window: Window, groups: int) -> Node:
    """Spreads the input out by its strides, and convolves that with the reversed kernel."""
    check(groups > 0, f"there can't be {groups} groups")
    margins: list[tuple[Dim, Dim]] = [(0, 0), (0, 0)]
    axes = zip(window.strides, extents_of(weights, window), window.pads, strict=True)
    for axis, (stride, extent, (before, after)) in enumerate(axes, 2):
        gaps = [(0, stride - 1 if other == axis + 1 else 0) for other in range(x.rank + 1)]
        spread = ops.pad(ops.unsqueeze(x, [axis + 1]), gaps)
        x = ops.reshape(spread, ops.with_size(x.shape, axis, x.shape[axis] * stride))
        margins.append((extent - 1 - before, extent - stride - after))
        weights = ops.flip(weights, axis)
    inputs, outputs, kernel = weights.shape[0] // groups, weights.shape[1], weights.shape[2:]
    grouped = ops.reshape(weights, (groups, inputs, outputs, *kernel))
    swapped = ops.transpose(grouped, (0, 2, 1, *range(3, grouped.rank)))
    weights = ops.reshape(swapped, (groups * outputs, inputs, *kernel))
    plain = replace(window, strides=(1,) * len(kernel), pads=((0, 0),) * len(kernel))
    return conv_by_taps(ops.pad_or_crop(x, margins), weights, plain, groups)
