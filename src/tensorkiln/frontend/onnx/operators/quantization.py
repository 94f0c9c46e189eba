"""Linear quantization, and the products of quantized tensors, which are exact in int32."""

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.operators.common import along, as_float, as_scalar, like, repeat
from tensorkiln.frontend.onnx.operators.registry import Ints, converts
from tensorkiln.frontend.onnx.operators.windows import AutoPad, add_bias, conv
from tensorkiln.graph import Node
from tensorkiln.ops.rules import check
from tensorkiln.symbolic import ceil_div


def _spread(x: Node, parameter: Node, axis: int, block_size: int = 0) -> Node:
    """A scale or zero point for the whole, an axis or each block, to broadcast against `x`."""
    if parameter.size == 1:
        return as_scalar(parameter)
    axis = ops.normalize_axis(axis, x.rank)
    size = x.shape[axis]
    if block_size <= 0:
        return along(ops.reshape(parameter, [size]), axis, x.rank)
    blocks = ops.broadcast_to(parameter, ops.with_size(x.shape, axis, ceil_div(size, block_size)))
    return ops.narrow(repeat(blocks, axis, block_size), axis, 0, size)


def _centered(x: Node, zero_point: Node | None) -> Node:
    check(dtypes.is_integer(x.dtype), f"quantized values can't be {x.dtype}")
    wide = ops.cast(x, dtypes.int32)
    return wide if zero_point is None else wide - like(x, ops.cast(zero_point, dtypes.int32))


def _rounded(steps: Node, zero_point: Node | None, dtype: DType) -> Node:
    """A cast from float saturates, so no clipping is needed."""
    check(dtypes.is_integer(dtype), f"quantized values can't be {dtype}")
    nearest = ops.rint(steps)
    if zero_point is not None:
        nearest += ops.cast(zero_point, steps.dtype)
    return ops.cast(nearest, dtype)


@converts("QuantizeLinear")
def quantize(
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Node:
    """`saturate` only concerns 8-bit floats."""
    dtype = dtype_of(output_dtype) if output_dtype else dtypes.uint8
    if zero_point is not None:
        dtype, zero_point = zero_point.dtype, _spread(x, zero_point, axis, block_size)
    real = dtype_of(precision) if precision else as_float(scale).dtype
    steps = ops.cast(x, real) / _spread(x, ops.cast(scale, real), axis, block_size)
    return _rounded(steps, zero_point, dtype)


@converts("DequantizeLinear")
def dequantize(
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    steps = _centered(x, zero_point and _spread(x, zero_point, axis, block_size))
    y = ops.cast(steps, scale.dtype) * _spread(x, scale, axis, block_size)
    return ops.cast(y, dtype_of(output_dtype)) if output_dtype else y


@converts("DynamicQuantizeLinear")
def dynamic_quantize(x: Node) -> tuple[Node, Node, Node]:
    """The range always takes in 0. A tensor of nothing but zeros gets a scale of 1."""
    low = ops.minimum(ops.reduce(x, "minimum", range(x.rank), keepdims=False), 0)
    high = ops.maximum(ops.reduce(x, "maximum", range(x.rank), keepdims=False), 0)
    scale = ops.where(ops.equal(low, high), 1, (high - low) / 255)
    zero_point = _rounded(-low / scale, None, dtypes.uint8)
    return _rounded(x / scale, zero_point, dtypes.uint8), scale, zero_point


def _per_row(parameter: Node) -> Node:
    return (
        ops.unsqueeze(parameter, [1]) if parameter.rank == 1 and parameter.size != 1 else parameter
    )


@converts("MatMulInteger")
def matmul_integer(
    a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    return ops.matmul(_centered(a, a_zero and _per_row(a_zero)), _centered(b, b_zero))


@converts("QLinearMatMul")
def quantized_matmul(
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    y_scale: Node,
    y_zero: Node,
) -> Node:
    sums = ops.cast(matmul_integer(a, b, a_zero, b_zero), y_scale.dtype)
    steps = sums * like(sums, _per_row(a_scale) * b_scale / _per_row(y_scale))
    return _rounded(steps, _per_row(y_zero), y_zero.dtype)


@converts("ConvInteger")
def conv_integer(
    x: Node,
    w: Node,
    x_zero: Node | None = None,
    w_zero: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    return conv(
        _centered(x, x_zero and as_scalar(x_zero)),
        _centered(w, w_zero and _spread(w, w_zero, 0)),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )


@converts("QLinearConv")
def quantized_conv(
    x: Node,
    x_scale: Node,
    x_zero: Node,
    w: Node,
    w_scale: Node,
    w_zero: Node,
    y_scale: Node,
    y_zero: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    sums = conv_integer(
        x,
        w,
        x_zero,
        w_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    factor = as_scalar(x_scale) * _spread(sums, w_scale, 1) / as_scalar(y_scale)
    steps = ops.cast(add_bias(sums, bias), factor.dtype) * factor
    return _rounded(steps, as_scalar(y_zero), y_zero.dtype)
