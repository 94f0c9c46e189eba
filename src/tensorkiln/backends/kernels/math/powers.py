"""`x^y` is `exp(y log|x|)`, with a sign.

`exp` turns the absolute error of its argument into a relative one, and that argument may be in the
hundreds. So the work is done at twice the precision, which also keeps results like `3^4` exact.
"""

import math

from tensorkiln import dtypes
from tensorkiln.backends.kernels.math.exponential import exp, exp_of_pair
from tensorkiln.backends.kernels.math.floats import bits_of, widen
from tensorkiln.backends.kernels.math.logarithm import log, log_as_pair
from tensorkiln.backends.kernels.math.pairs import Pair
from tensorkiln.loops import Value


def power(x: Value, y: Value) -> Value:
    b = x.builder
    magnitude = b.select(y.equals(0) | abs(x).equals(1), 1, _power_of_positive(abs(x), y))
    is_odd = _is_whole(y) & ~_is_whole(y * 0.5)
    signed = b.select(is_odd & (bits_of(x) < 0), -magnitude, magnitude)
    is_complex = (x < 0) & (x > -math.inf) & ~_is_whole(y)
    return b.select(is_complex, math.nan, signed)


def _is_whole(x: Value) -> Value:
    return x.builder.apply("floor", x).equals(x)


def _power_of_positive(x: Value, y: Value) -> Value:
    b = x.builder
    if x.dtype == dtypes.float32:
        return b.convert(exp(widen(y) * log(widen(x))), x.dtype)
    logarithm = log_as_pair(x)
    # Arithmetic on pairs turns an infinity into NaN, where the plain product keeps it.
    plain, precise = y * logarithm.high, Pair.of(y) * logarithm
    high = b.select(abs(precise.high) < math.inf, precise.high, plain)
    return exp_of_pair(Pair(high, precise.low))
