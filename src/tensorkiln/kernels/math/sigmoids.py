"""`tanh` and `erf`: odd functions that level off at 1."""

from collections.abc import Sequence

from tensorkiln import dtypes
from tensorkiln.kernels.math import coefficients
from tensorkiln.kernels.math.exponential import exp_of_negative, expm1
from tensorkiln.kernels.math.floats import at_most, clamp, polynomial, times_sign
from tensorkiln.loops import Value

# From about here on, each function rounds to 1. The fits reach this far.
TANH_LEVEL_32, TANH_LEVEL_64 = 9, 20
ERF_LEVEL_32, ERF_LEVEL_64 = 4, 6


def tanh(x: Value) -> Value:
    if x.dtype == dtypes.float32:
        return _levelling_ratio(x, coefficients.TANH_32_P, coefficients.TANH_32_Q, TANH_LEVEL_32)
    growth = expm1(2 * at_most(abs(x), TANH_LEVEL_64))
    return times_sign(growth / (growth + 2), x)


def erf(x: Value) -> Value:
    if x.dtype == dtypes.float32:
        return _levelling_ratio(x, coefficients.ERF_32_P, coefficients.ERF_32_Q, ERF_LEVEL_32)
    a = at_most(abs(x), ERF_LEVEL_64)
    ratio = polynomial(a, coefficients.ERF_TAIL_64_P) / polynomial(a, coefficients.ERF_TAIL_64_Q)
    far = times_sign(1 - exp_of_negative(-(a * a)) * ratio, x)
    return x.builder.select(a < 1, x * polynomial(a * a, coefficients.ERF_64), far)


def _levelling_ratio(x: Value, p: Sequence[float], q: Sequence[float], level: float) -> Value:
    """`x P(x^2) / Q(x^2)`. Past `level` it goes on as a straight line, which is cut off at 1."""
    square = at_most(x * x, level**2)
    return clamp(x * polynomial(square, p) / polynomial(square, q), -1, 1)
