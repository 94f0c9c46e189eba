"""`tanh` and `erf`: odd functions that level off at 1."""

from tensorkiln import dtypes
from tensorkiln.backends.kernels.math import coefficients
from tensorkiln.backends.kernels.math.exponential import exp_of_negative, expm1
from tensorkiln.backends.kernels.math.floats import at_most, clamp, polynomial, times_sign
from tensorkiln.loops import Value

# From about here on, each function rounds to 1. The fits reach this far.
TANH_LEVEL_32, TANH_LEVEL_64 = 9, 20
ERF_LEVEL_32, ERF_LEVEL_64 = 4, 6


def tanh(x: Value) -> Value:
    if x.dtype == dtypes.float32:
        # Past its level, the ratio goes on as a straight line, which is cut off at 1.
        square = at_most(x * x, TANH_LEVEL_32**2)
        p, q = (polynomial(square, c) for c in (coefficients.TANH_32_P, coefficients.TANH_32_Q))
        return clamp(x * p / q, -1, 1)
    growth = expm1(2 * at_most(abs(x), TANH_LEVEL_64))
    return times_sign(growth / (growth + 2), x)


def erf(x: Value) -> Value:
    """From 1 on, it is found as a distance from 1, which is all that GELU keeps of it there."""
    if x.dtype == dtypes.float32:
        a = at_most(abs(x), ERF_LEVEL_32)
        near = polynomial(a * a, coefficients.ERF_32)
        distance = polynomial(a - 1, coefficients.ERF_TAIL_32)
        for _ in range(3):
            distance *= distance
    else:
        a = at_most(abs(x), ERF_LEVEL_64)
        near = polynomial(a * a, coefficients.ERF_64)
        p, q = (polynomial(a, c) for c in (coefficients.ERF_TAIL_64_P, coefficients.ERF_TAIL_64_Q))
        distance = exp_of_negative(-(a * a)) * (p / q)
    return x.builder.select(a < 1, x * near, times_sign(1 - distance, x))
