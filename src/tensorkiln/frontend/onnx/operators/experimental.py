"""Operators that the standard dropped in opset 10, but that ONNX Runtime still runs.

Converters from Core ML, Keras and CNTK wrote them.
"""

from tensorkiln import ops
from tensorkiln.frontend.onnx.operators.common import along, check_float, check_rank, shaped
from tensorkiln.frontend.onnx.operators.registry import Floats, Ints, converts
from tensorkiln.frontend.onnx.operators.slicing import slice_
from tensorkiln.graph import Node
from tensorkiln.ops import activations
from tensorkiln.ops.type_rules import check


@converts("Affine")
def affine(x: Node, *, alpha: float = 1.0, beta: float = 0.0) -> Node:
    check_float(x)
    return alpha * x + beta


@converts("Scale")
def scaled(x: Node, *, scale: float = 1.0) -> Node:
    check_float(x)
    return scale * x


@converts("ImageScaler")
def image_scaler(x: Node, *, bias: Floats = (), scale: float = 1.0) -> Node:
    check_rank(x, at_least=2)
    y = scaled(x, scale=scale)
    if not bias:
        return y
    by_channel = shaped(ops.constant(bias, x.dtype), x.shape[1:2], "the bias")
    return y + along(by_channel, 1, x.rank)


@converts("ParametricSoftplus")
def parametric_softplus(x: Node, *, alpha: float, beta: float) -> Node:
    check_float(x)
    return alpha * activations.softplus(beta * x)


@converts("ScaledTanh")
def scaled_tanh(x: Node, *, alpha: float, beta: float) -> Node:
    check_float(x)
    return alpha * ops.tanh(beta * x)


@converts("Crop")
def crop(x: Node, *, border: Ints, scale: Ints = ()) -> Node:
    """`scale` is the height and the width to keep. It overrides the last two borders."""
    check(x.rank == 4, f"it needs 4 dimensions, not {x.rank}")
    check(len(border) == 4 and min(border) >= 0, "its border must be 4 sizes")
    check(len(scale) in (0, 2), "its scale must be a height and a width")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return ops.narrow(ops.narrow(x, 2, top, height), 3, left, width)


@converts("DynamicSlice")
def dynamic_slice(x: Node, starts: Node, ends: Node, axes: Node | None = None) -> Node:
    return slice_(x, starts, ends, axes)
