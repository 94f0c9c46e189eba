"""Linear quantization, and the products of quantized tensors, which are exact in int32."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array, DType
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.operators.casts import converted
from tensorkiln.frontend.onnx.operators.common import along, as_scalar, like
from tensorkiln.frontend.onnx.operators.conv_pool import add_bias, conv
from tensorkiln.frontend.onnx.operators.registry import converts, forwards_attributes
from tensorkiln.frontend.onnx.operators.widening import narrowed
from tensorkiln.graph import Node
from tensorkiln.ops.encodings import BLOCK_ELEMENTS, MIN_ENCODED_ELEMENTS
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import ceil_div

MIN_CHANNEL_BLOCK, MAX_CHANNEL_BLOCK = 32, 128

Formula = Callable[[Node, Node, Node | None], Node]  # of a tensor, its scale and its zero point


def _spread(x: Node, parameter: Node, axis: int) -> Node:
    """A scale or zero point for the whole or for an axis, to broadcast against `x`."""
    if parameter.size == 1:
        return as_scalar(parameter)
    axis = ops.normalize_axis(axis, x.rank)
    values = ops.reshape(parameter, [parameter.size])  # a length that varies may turn out to be 1
    return along(ops.broadcast_to(values, [x.shape[axis]]), axis, x.rank)


def _apply(
    formula: Formula, x: Node, scale: Node, zero_point: Node | None, axis: int, block_size: int
) -> Node:
    """Give each element of `x` the scale and the zero point that are meant for it."""
    check(block_size >= 0, f"the block size can't be {block_size}")
    if block_size == 0 or scale.size == 1:
        return formula(x, _spread(x, scale, axis), zero_point and _spread(x, zero_point, axis))
    axis = ops.normalize_axis(axis, x.rank)
    size = x.shape[axis]
    blocks = ops.with_size(x.shape, axis, ceil_div(size, block_size))

    def using(values: Node, arrange: Callable[[Node], Node]) -> Node:
        zero = zero_point and arrange(ops.broadcast_to(zero_point, blocks))
        return formula(values, arrange(ops.broadcast_to(scale, blocks)), zero)

    if not isinstance(size, int):
        return using(x, lambda each: ops.narrow(ops.repeat(each, axis, block_size), axis, 0, size))

    def run_of_blocks(first: int, count: int, length: int) -> Node:
        piece = ops.narrow(x, axis, first * block_size, count * length)
        rows = ops.reshape(piece, (*x.shape[:axis], count, length, *x.shape[axis + 1 :]))
        y = using(
            rows, lambda each: ops.unsqueeze(ops.narrow(each, axis, first, count), [axis + 1])
        )
        return ops.reshape(y, piece.shape)

    # Repeating the scales would make more elements than are stored, which folding never does.
    whole, rest = divmod(size, block_size)
    y = run_of_blocks(0, whole, block_size)
    return ops.concat([y, run_of_blocks(whole, 1, rest)], axis) if rest else y


def _is_whole(dtype: DType) -> bool:
    return dtypes.is_integer(dtype) or dtype in dtypes.NARROW_INTEGERS


def centered(x: Node, zero_point: Node | None) -> Node:
    """The form in which the operands of an integer product are recognised."""
    check(_is_whole(x.dtype), f"quantized values can't be {x.dtype}")
    wide = ops.cast(x, dtypes.int32)
    zeros = constant_of(zero_point) if zero_point else None
    if zeros is not None and zeros.size == 1 and not zeros.astype(dtypes.int32).any():
        return wide  # so that weights stay encoded
    return wide if zero_point is None else wide - like(x, ops.cast(zero_point, dtypes.int32))


def rounded(steps: Node, zero_point: Node | None, dtype: DType) -> Node:
    """A cast from float to a native integer saturates by itself."""
    check(_is_whole(dtype), f"quantized values can't be {dtype}")
    nearest = ops.rint(steps)
    if zero_point is not None:
        nearest += ops.cast(zero_point, steps.dtype)
    if dtype in dtypes.NARROW_INTEGERS:
        nearest = ops.clip(nearest, dtypes.lowest(dtype), dtypes.highest(dtype))
    return ops.cast(nearest, dtype)


def unpacked(x: Node, bits: int) -> Node:
    """A byte for each field of `bits` bits along the last axis, lowest first."""
    check(x.dtype == dtypes.uint8 and x.rank > 0, f"packed values can't be {x.type}")
    if bits == 8:
        return x
    column = ops.unsqueeze(x, [-1])
    fields = [ops.bit_and(ops.shift_right(column, n), (1 << bits) - 1) for n in range(0, 8, bits)]
    return ops.reshape(ops.concat(fields, -1), (*x.shape[:-1], x.shape[-1] * len(fields)))


def _native(x: Node) -> Node:
    return ops.cast(x, dtypes.widened(x.dtype))


@converts("QuantizeLinear")
@converts("com.microsoft.QuantizeLinear")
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
    dtype = dtype if zero_point is None else zero_point.dtype
    real = dtype_of(precision) if precision else scale.dtype  # in which to divide
    if real != dtypes.float32 and real not in dtypes.HALVES:
        real = dtypes.float32 if real in dtypes.NARROW_FLOATS else dtypes.float64

    def formula(x: Node, scale: Node, zero_point: Node | None) -> Node:
        steps = _native(ops.cast(_native(ops.cast(x, real)) / _native(ops.cast(scale, real)), real))
        if dtype not in dtypes.NARROW_FLOATS:
            return rounded(steps, zero_point, dtype)
        if zero_point is not None:
            steps += ops.cast(zero_point, steps.dtype)
        return converted(steps, dtype, saturate)

    return _apply(formula, x, scale, zero_point, axis, block_size)


def real_values(x: Node, scale: Node, zero_point: Node | None) -> Node:
    """The numbers that `x` stands for, given parameters that broadcast to its shape."""
    scale = _native(scale)
    check(dtypes.is_float(scale.dtype), f"a scale can't be {scale.dtype}")
    if x.dtype in dtypes.NARROW_FLOATS or (zero_point and dtypes.is_float(zero_point.dtype)):
        steps = ops.cast(x, scale.dtype)
        steps = steps if zero_point is None else steps - like(x, ops.cast(zero_point, scale.dtype))
    else:
        steps = ops.cast(centered(x, zero_point), scale.dtype)
    return steps * like(x, scale)


def constant_of(x: Node, dtype: DType | None = None) -> Array | None:
    """An operand's value, if it is a constant."""
    value = ops.known(x) if x.op in (ops.CONSTANT, ops.DECODE) else None
    return value if value is None or dtype is None else value.astype(dtype, copy=False)


def _as_encoded(
    x: Node, scale: Node, zero_point: Node | None, axis: int, block: int
) -> Node | None:
    """Constant weights keep their codes. Anything unusual is left to the general formula."""
    codes, scales = constant_of(x), constant_of(scale, dtypes.float32)
    zeros = constant_of(zero_point) if zero_point else np.zeros((), dtypes.int8)
    if codes is None or scales is None or zeros is None or codes.size < MIN_ENCODED_ELEMENTS:
        return None
    if codes.dtype.name not in BLOCK_ELEMENTS or _native(scale).dtype != dtypes.float32:
        return None
    if zero_point and zero_point.dtype != x.dtype:
        return None
    zeros = zeros.astype(dtypes.uint8 if codes.dtype == dtypes.uint8 else dtypes.int8)
    axis = x.rank - 1 if scales.size == 1 else ops.normalize_axis(axis, x.rank)
    if block > 0 and scales.size > 1:
        blocks = ops.with_size(codes.shape, axis, codes.shape[axis] // block)
        if (
            codes.shape[axis] % block
            or block % 4
            or scales.shape != blocks
            or zeros.shape not in ((), blocks)
        ):
            return None
        return ops.decode_blocks(
            codes, scales, np.broadcast_to(zeros, scales.shape), axis=axis, block=block
        )
    if not {scales.size, zeros.size} <= {1, codes.shape[axis]} or zeros.size > scales.size:
        return None
    scales, zeros = (
        y.reshape([-1 if a == axis else 1 for a in range(x.rank)]) for y in (scales, zeros)
    )
    is_packed = dtypes.bit_width(codes.dtype) < 8
    if not (is_packed or zeros.any()):
        return ops.decode(codes, scales)

    @cache
    def steps() -> Array:
        wide: Array = codes.astype(dtypes.int16) - zeros
        return wide.astype(dtypes.int8) if wide.min() >= -128 and wide.max() <= 127 else wide

    if x.rank == 2 and (is_packed or (scales.size > 1 and steps().itemsize > 1)):
        # Only blocks have packed codes and zero points, so each channel is cut into some.
        length = codes.shape[other := 1 - axis]
        if (block := math.gcd(length, MAX_CHANNEL_BLOCK)) >= MIN_CHANNEL_BLOCK:
            counts = [n // block if a == other else n for a, n in enumerate(codes.shape)]
            scales, zeros = (np.broadcast_to(y, counts).copy() for y in (scales, zeros))
            return ops.decode_blocks(codes, scales, zeros, axis=other, block=block)
    return ops.decode(steps(), scales)


@converts("DequantizeLinear")
@converts("com.microsoft.DequantizeLinear")
def dequantize(
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    y = _as_encoded(x, scale, zero_point, axis, block_size)
    y = y or _apply(real_values, x, scale, zero_point, axis, block_size)
    return ops.cast(narrowed(y, dtype), dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(x: Node) -> tuple[Node, Node, Node]:
    """The range always takes in 0. A tensor of nothing but zeros gets a scale of 1."""
    low = ops.minimum(ops.reduce(x, "minimum", range(x.rank), keepdims=False), 0)
    high = ops.maximum(ops.reduce(x, "maximum", range(x.rank), keepdims=False), 0)
    scale = ops.where(ops.equal(low, high), 1, (high - low) / 255)
    zero_point = rounded(-low / scale, None, dtypes.uint8)
    return rounded(x / scale, zero_point, dtypes.uint8), scale, zero_point


def _per_row(parameter: Node) -> Node:
    return (
        ops.unsqueeze(parameter, [1]) if parameter.rank == 1 and parameter.size != 1 else parameter
    )


@converts("MatMulInteger")
def matmul_integer(
    a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    return ops.matmul(centered(a, a_zero and _per_row(a_zero)), centered(b, b_zero))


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
    return rounded(steps, _per_row(y_zero), y_zero.dtype)


@converts("ConvInteger")
@forwards_attributes(conv)
def conv_integer(
    x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None, **attributes: Any
) -> Node:
    x = centered(x, x_zero and as_scalar(x_zero))
    return conv(x, centered(w, w_zero and _spread(w, w_zero, 0)), **attributes)


@converts("QLinearConv")
@forwards_attributes(conv)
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
    **attributes: Any,
) -> Node:
    sums = conv_integer(x, w, x_zero, w_zero, **attributes)
    factor = as_scalar(x_scale) * _spread(sums, w_scale, 1) / as_scalar(y_scale)
    steps = ops.cast(add_bias(sums, bias), factor.dtype) * factor
    return rounded(steps, as_scalar(y_zero), y_zero.dtype)
