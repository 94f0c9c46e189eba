"""Elementwise mathematics, comparisons and logic."""

import functools
import math
from collections.abc import Callable
from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators.common import as_scalar, check_float
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node

_UNARY: dict[str, Callable[[Node], Node]] = {
    "Abs": ops.absolute,
    "Atan": ops.atan,
    "BitwiseNot": ops.bit_not,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "IsNaN": ops.is_nan,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Neg": ops.neg,
    "Not": ops.bit_not,
    "Reciprocal": lambda x: 1 / x,
    "Round": ops.rint,
    "Sin": ops.sin,
    "Sqrt": ops.sqrt,
    "Tan": lambda x: ops.sin(x) / ops.cos(x),
    "Tanh": ops.tanh,
}

BINARY: dict[str, Callable[[Node, Node], Node]] = {
    "Add": ops.add,
    "And": ops.bit_and,
    "BitwiseAnd": ops.bit_and,
    "BitwiseOr": ops.bit_or,
    "BitwiseXor": ops.bit_xor,
    "Div": ops.div,
    "Equal": ops.equal,
    "Greater": lambda a, b: ops.less(b, a),
    "GreaterOrEqual": lambda a, b: ops.less_equal(b, a),
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Mul": ops.mul,
    "Or": ops.bit_or,
    "Sub": ops.sub,
    "Xor": ops.bit_xor,
}

_VARIADIC = {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}


def _register_unary(op_type: str, function: Callable[[Node], Node]) -> None:
    @converts(op_type)
    def unary(x: Node) -> Node:
        return function(x)


def _register_binary(op_type: str, function: Callable[[Node, Node], Node]) -> None:
    @converts(op_type)
    def binary(a: Node, b: Node) -> Node:
        return function(a, b)


def _register_variadic(op_type: str, function: Callable[[Node, Node], Node]) -> None:
    @converts(op_type)
    def variadic(*operands: Node) -> Node:
        return functools.reduce(function, operands)


for _op_type, _unary in _UNARY.items():
    _register_unary(_op_type, _unary)
for _op_type, _binary in BINARY.items():
    _register_binary(_op_type, _binary)
for _op_type, _binary in _VARIADIC.items():
    _register_variadic(_op_type, _binary)


@converts("Mean")
def mean(*operands: Node) -> Node:
    return functools.reduce(ops.add, operands) / len(operands)


@converts("Mod")
def mod(a: Node, b: Node, *, fmod: int = 0) -> Node:
    return ops.rem(a, b) if fmod else ops.mod(a, b)


@converts("Pow")
def power(base: Node, exponent: Node) -> Node:
    if dtypes.is_integer(base.dtype) and dtypes.is_float(exponent.dtype):
        exact = ops.power(ops.cast(base, dtypes.float64), ops.cast(exponent, dtypes.float64))
        return ops.cast(exact, base.dtype)
    return ops.power(base, ops.cast(exponent, base.dtype))


@converts("BitShift")
def bit_shift(x: Node, amount: Node, *, direction: Literal["LEFT", "RIGHT"]) -> Node:
    return ops.shift_left(x, amount) if direction == "LEFT" else ops.shift_right(x, amount)


@converts("Sign")
def sign(x: Node) -> Node:
    """Zero and NaN stay as they are."""
    positive = ops.where(ops.less(0, x), 1, x)
    return positive if x.dtype.kind == "u" else ops.where(ops.less(x, 0), -1, positive)


@converts("IsInf")
def is_inf(x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    check_float(x)
    if detect_negative and detect_positive:
        return ops.equal(ops.absolute(x), math.inf)
    if detect_negative or detect_positive:
        return ops.equal(x, math.inf if detect_positive else -math.inf)
    return ops.full(x.shape, False, dtypes.bool_)


@converts("Where")
def where(condition: Node, a: Node, b: Node) -> Node:
    return ops.where(condition, a, b)


@converts("Clip")
def clip_by_attributes(x: Node, *, min: float = -math.inf, max: float = math.inf) -> Node:
    check_float(x)
    return ops.clip(x, min, max)


@converts("Clip", since=11)
def clip(x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    x = x if low is None else ops.maximum(x, as_scalar(low))
    return x if high is None else ops.minimum(x, as_scalar(high))


# The formulas below are arranged so that no digits cancel near 0 or 1, and so that nothing
# overflows before the result does.

_ONE_IS_LOST = 2.0**28  # beyond this, x*x + 1 rounds to x*x, even in float64


def _with_sign_of(x: Node, magnitude: Node) -> Node:
    return ops.where(ops.less(x, 0), -magnitude, magnitude)


@converts("Asin")
def asin(x: Node) -> Node:
    return ops.atan(x / ops.sqrt((1 - x) * (1 + x)))


@converts("Acos")
def acos(x: Node) -> Node:
    return 2 * ops.atan(ops.sqrt((1 - x) / (1 + x)))


def _half_exp(x: Node) -> Node:
    root = ops.exp(0.5 * x)
    return (0.5 * root) * root


@converts("Sinh")
def sinh(x: Node) -> Node:
    size = ops.absolute(x)
    growth = ops.expm1(size)
    moderate = 0.5 * (growth + growth / (growth + 1))
    return _with_sign_of(x, ops.where(ops.less(growth, _ONE_IS_LOST), moderate, _half_exp(size)))


@converts("Cosh")
def cosh(x: Node) -> Node:
    half = _half_exp(ops.absolute(x))
    return half + 0.25 / half


def _log_of_twice_if_huge(x: Node, otherwise: Node) -> Node:
    return ops.where(ops.less(_ONE_IS_LOST, x), ops.log(x) + math.log(2), otherwise)


@converts("Asinh")
def asinh(x: Node) -> Node:
    size, square = ops.absolute(x), x * x
    moderate = ops.log1p(size + square / (1 + ops.sqrt(1 + square)))
    return _with_sign_of(x, _log_of_twice_if_huge(size, moderate))


@converts("Acosh")
def acosh(x: Node) -> Node:
    excess = x - 1
    return _log_of_twice_if_huge(x, ops.log1p(excess + ops.sqrt(excess) * ops.sqrt(x + 1)))


@converts("Atanh")
def atanh(x: Node) -> Node:
    size = ops.absolute(x)
    return _with_sign_of(x, 0.5 * ops.log1p(2 * size / (1 - size)))
