"""ConvTranspose."""

from dataclasses import replace

from tensorkiln import ops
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
from tensorkiln.ops.rules import check
from tensorkiln.symbolic import maximum, minimum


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

    cuts = []
    for axis, (size, stride) in enumerate(zip(x.shape[2:], window.strides, strict=True)):
        length = (size - 1) * stride + window.extents[axis] + output_padding[axis]
        before, after = (0, 0) if auto_pad == "VALID" else window.pads[axis]
        if output_shape or auto_pad.startswith("SAME"):
            excess = length - (output_shape[axis] if output_shape else size * stride)
            before, after = split_padding(maximum(excess, 0), auto_pad)
            after += minimum(excess, 0)  # an output that falls short is extended at its end
        cuts.append((before, after - output_padding[axis]))
    return add_bias(ops.conv_transpose(x, weights, replace(window, pads=tuple(cuts)), group), bias)
