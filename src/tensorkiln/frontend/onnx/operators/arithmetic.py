"""Elementwise mathematics, comparisons and logic."""

import functools
import math
from collections.abc import Callable
from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators.common import as_scalar, check_float
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node
from tensorkiln.ops import activations, math_functions

_UNARY: dict[str, Callable[[Node], Node]] = {
    "Abs": ops.absolute,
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
    "Mish": activations.mish,
    "Neg": ops.neg,
    "Not": ops.bit_not,
    "Reciprocal": lambda x: 1 / x,
    "Round": ops.rint,
    "Sigmoid": ops.sigmoid,
    "Sin": ops.sin,
    "Softplus": activations.softplus,
    "Sqrt": ops.sqrt,
    "Tanh": ops.tanh,
    "Sign": math_functions.sign,
    **{name.title(): function for name, function in math_functions.TRIGONOMETRIC.items()},
    **{f"A{name}": function for name, function in math_functions.INVERSES.items()},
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


@converts("IsInf")
def is_inf(x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    check_float(x)
    if detect_negative and detect_positive:
        return math_functions.is_inf(x)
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
