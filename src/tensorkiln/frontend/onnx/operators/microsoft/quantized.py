"""More operators on 8-bit tensors. Products are exact in int32, and the rest work in float32."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators import activations, conv_pool, rnn
from tensorkiln.frontend.onnx.operators.common import as_scalar, check_rank, like
from tensorkiln.frontend.onnx.operators.microsoft.fused import biased
from tensorkiln.frontend.onnx.operators.microsoft.skip_norms import (
    channels_to_back,
    channels_to_front,
)
from tensorkiln.frontend.onnx.operators.quantization import (
    dynamic_quantize,
    matmul_integer,
    real_values,
    rounded,
)
from tensorkiln.frontend.onnx.operators.registry import converts, forwards_attributes
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import product


def _real(x: Node, scale: Node, zero_point: Node | None) -> Node:
    return real_values(x, as_scalar(scale), zero_point and as_scalar(zero_point))


def _stored(y: Node, scale: Node, zero_point: Node | None, dtype: dtypes.DType) -> Node:
    return rounded(y / as_scalar(scale), zero_point and as_scalar(zero_point), dtype)


def _register_binary(op_type: str, function: Callable[[Node, Node], Node]) -> None:
    @converts(op_type)
    def binary(
        a: Node,
        a_scale: Node,
        a_zero: Node | None,
        b: Node,
        b_scale: Node,
        b_zero: Node | None,
        y_scale: Node,
        y_zero: Node | None = None,
    ) -> Node:
        y = function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
        return _stored(y, y_scale, y_zero, a.dtype)


_register_binary("com.microsoft.QLinearAdd", ops.add)
_register_binary("com.microsoft.QLinearMul", ops.mul)


def _register_unary(op_type: str, function: Callable[..., Node]) -> None:
    @converts(op_type)
    @forwards_attributes(function)
    def unary(
        x: Node,
        x_scale: Node,
        x_zero: Node | None,
        y_scale: Node,
        y_zero: Node | None = None,
        **attributes: Any,
    ) -> Node:
        return _stored(function(_real(x, x_scale, x_zero), **attributes), y_scale, y_zero, x.dtype)


def _softmax(x: Node, *, axis: int = -1, opset: int) -> Node:
    """`opset` is that of the Softmax that the quantizer replaced."""
    axis = ops.normalize_axis(axis, x.rank)
    rows = ops.reshape(x, (*x.shape[:axis], product(x.shape[axis:]))) if opset < 13 else x
    return ops.reshape(ops.softmax(rows, axis), x.shape)


_register_unary("com.microsoft.QLinearSigmoid", ops.sigmoid)
_register_unary("com.microsoft.QLinearLeakyRelu", activations.leaky_relu)
_register_unary("com.microsoft.QLinearSoftmax", _softmax)


@converts("com.microsoft.QLinearAveragePool")
@forwards_attributes(conv_pool.average_pool, without=["dilations"])
def average_pool(
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    y_scale: Node,
    y_zero: Node | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Node:
    real = _real(channels_to_front(x) if channels_last else x, x_scale, x_zero)
    y = conv_pool.average_pool(real, **attributes)
    return _stored(channels_to_back(y) if channels_last else y, y_scale, y_zero, x.dtype)


@converts("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(
    x: Node, x_scale: Node, x_zero: Node, y_scale: Node, y_zero: Node, *, channels_last: int = 0
) -> Node:
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return _stored(ops.mean(_real(x, x_scale, x_zero), axes), y_scale, y_zero, x.dtype)


@converts("com.microsoft.QLinearConcat")
def concat(y_scale: Node, y_zero: Node, *operands: Node, axis: int) -> Node:
    check(len(operands) % 3 == 0, "each tensor must come with a scale and a zero point")
    pieces = [_real(*operands[first : first + 3]) for first in range(0, len(operands), 3)]
    return ops.concat([_stored(piece, y_scale, y_zero, y_zero.dtype) for piece in pieces], axis)


@converts("com.microsoft.QLinearWhere")
def where(
    condition: Node,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    y_scale: Node,
    y_zero: Node,
) -> Node:
    y = ops.where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _stored(y, y_scale, y_zero, a.dtype)


def _scaled(sums: Node, factor: Node) -> Node:
    factor = as_scalar(factor) if factor.size == 1 else factor
    return ops.cast(sums, factor.dtype) * like(sums, factor)


@converts("com.microsoft.QGemm")
def gemm(
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    c: Node | None = None,
    y_scale: Node | None = None,
    y_zero: Node | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    """The result is float unless it is given a scale."""
    check_rank(a, at_least=2)
    check_rank(b, at_least=2)
    sums = matmul_integer(
        ops.swap_last(a) if transA else a, ops.swap_last(b) if transB else b, a_zero, b_zero
    )
    factor = alpha * a_scale * b_scale
    if y_scale is None:
        return _scaled(biased(sums, c), factor)
    dtype = a.dtype if y_zero is None else y_zero.dtype
    return rounded(_scaled(biased(sums, c), factor / y_scale), y_zero and as_scalar(y_zero), dtype)


@converts("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    return biased(_scaled(matmul_integer(a, b, a_zero, b_zero), a_scale * b_scale), bias)


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Node, b: Node, b_scale: Node, b_zero: Node | None = None, bias: Node | None = None
) -> Node:
    a, a_scale, a_zero = dynamic_quantize(a)
    return matmul_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@converts("com.microsoft.DynamicQuantizeLSTM")
@forwards_attributes(rnn.lstm, without=["layout"])
def lstm(
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None,
    lengths: Node | None,
    initial_h: Node | None,
    initial_c: Node | None,
    peepholes: Node | None,
    w_scale: Node,
    w_zero: Node,
    r_scale: Node,
    r_zero: Node,
    **attributes: Any,
) -> Sequence[Node]:
    """The weights are dequantized. ONNX Runtime also rounds the inputs and the state to 8 bits."""

    def real(weights: Node, *parameters: Node) -> Node:
        check(weights.rank == 3, f"the weights must have 3 dimensions, not {weights.rank}")
        scale, zero = (ops.unsqueeze(p, [1, 2] if p.rank == 1 else [1]) for p in parameters)
        return ops.swap_last(real_values(weights, scale, zero))

    w, r = real(w, w_scale, w_zero), real(r, r_scale, r_zero)
    return rnn.lstm(x, w, r, bias, lengths, initial_h, initial_c, peepholes, **attributes)
