"""Functions of each element, as `math` and NumPy have them, that are spelled in the primitives."""

import math

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node


def floor_divide(a: Node, b: Node) -> Node:
    """Taking the remainder off first is what makes `1 // 0.1` nine."""
    remainder = ops.rem(a, b)
    is_past = ops.bit_xor(ops.less(remainder, 0), ops.less(b, 0))
    down = ops.cast(ops.bit_and(is_past, ops.bit_not(ops.equal(remainder, 0))), a.dtype)
    if not dtypes.is_float(a.dtype):
        return a / b - down
    return ops.where(ops.equal(b, 0), a / b, ops.rint((a - remainder) / b) - down)


def sign(x: Node) -> Node:
    """Zero and NaN stay as they are."""
    positive = ops.where(ops.less(0, x), 1, x)
    return positive if x.dtype.kind == "u" else ops.where(ops.less(x, 0), -1, positive)


def _has_minus(x: Node) -> Node:
    return ops.less(ops.bitcast(x, np.dtype(f"int{8 * x.dtype.itemsize}")), 0)


def copysign(x: Node, sign: Node) -> Node:
    return ops.where(_has_minus(sign), -ops.absolute(x), ops.absolute(x))


def atan2(y: Node, x: Node) -> Node:
    """Two zeros, or two infinities, have no quotient."""
    up, across = ops.absolute(y), ops.absolute(x)
    slope = ops.where(ops.equal(up, across), ops.cast(ops.less(0, up), y.dtype), up / across)
    angle = ops.atan(slope)
    return copysign(ops.where(_has_minus(x), math.pi - angle, angle), y)


def hypot(x: Node, y: Node) -> Node:
    """Scaled, so that no square overflows."""
    x, y = ops.absolute(x), ops.absolute(y)
    large = ops.maximum(x, y)
    ratio = ops.where(ops.equal(large, 0), 0, ops.minimum(x, y) / large)
    is_infinite = ops.bit_or(is_inf(x), is_inf(y))
    return ops.where(is_infinite, math.inf, large * ops.sqrt(1 + ratio * ratio))


def logarithm(x: Node, base: int) -> Node:
    """Exact for a power of the base, since users round it down."""
    rough = ops.log(x) / math.log(base)
    whole = ops.rint(rough)
    # A far power may be off by a step itself. Any `x` this near has a logarithm that rounds to it.
    slack = ops.absolute(whole) * (float(np.finfo(x.dtype).eps) / 6)
    is_power = ops.less_equal(ops.absolute(ops.power(base, whole) / x - 1), slack)
    return ops.where(is_power, whole, rough)


def truncate(x: Node) -> Node:
    return ops.where(ops.less(x, 0), ops.ceil(x), ops.floor(x))


def is_inf(x: Node) -> Node:
    return ops.equal(ops.absolute(x), math.inf)


def is_finite(x: Node) -> Node:
    return ops.less(ops.absolute(x), math.inf)


def tan(x: Node) -> Node:
    return ops.sin(x) / ops.cos(x)


# The formulas below are arranged so that no digits cancel near 0 or 1, and so that nothing
# overflows before the result does.

_ONE_IS_LOST = 2.0**28  # beyond this, x*x + 1 rounds to x*x, even in float64


def _with_sign_of(x: Node, magnitude: Node) -> Node:
    return ops.where(ops.less(x, 0), -magnitude, magnitude)


def asin(x: Node) -> Node:
    return ops.atan(x / ops.sqrt((1 - x) * (1 + x)))


def acos(x: Node) -> Node:
    return 2 * ops.atan(ops.sqrt((1 - x) / (1 + x)))


def _half_exp(x: Node) -> Node:
    root = ops.exp(0.5 * x)
    return (0.5 * root) * root


def sinh(x: Node) -> Node:
    size = ops.absolute(x)
    growth = ops.expm1(size)
    moderate = 0.5 * (growth + growth / (growth + 1))
    return _with_sign_of(x, ops.where(ops.less(growth, _ONE_IS_LOST), moderate, _half_exp(size)))


def cosh(x: Node) -> Node:
    half = _half_exp(ops.absolute(x))
    return half + 0.25 / half


def _log_of_twice_if_huge(x: Node, otherwise: Node) -> Node:
    return ops.where(ops.less(_ONE_IS_LOST, x), ops.log(x) + math.log(2), otherwise)


def asinh(x: Node) -> Node:
    size, square = ops.absolute(x), x * x
    moderate = ops.log1p(size + square / (1 + ops.sqrt(1 + square)))
    return _with_sign_of(x, _log_of_twice_if_huge(size, moderate))


def acosh(x: Node) -> Node:
    excess = x - 1
    return _log_of_twice_if_huge(x, ops.log1p(excess + ops.sqrt(excess) * ops.sqrt(x + 1)))


def atanh(x: Node) -> Node:
    size = ops.absolute(x)
    return _with_sign_of(x, 0.5 * ops.log1p(2 * size / (1 - size)))


TRIGONOMETRIC = {"tan": tan, "sinh": sinh, "cosh": cosh}
INVERSES = {"sin": asin, "cos": acos, "tan": ops.atan, "sinh": asinh, "cosh": acosh, "tanh": atanh}
