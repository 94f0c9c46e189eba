"""The exact remainder of two floats, by long division."""

import math

from tensorkiln.backends.kernels.math.floats import bits_of, decompose, split, times_sign, widen
from tensorkiln.loops import Value

# Each step's quotient has at most 2 bits more than this, so its products with the two parts of a
# `split` divisor are exact, and so are the differences.
BITS_PER_STEP = 22


def fmod(x: Value, y: Value) -> Value:
    """Has the sign of `x`. One step is enough unless `x / y` is in the millions."""
    b = x.builder
    dividend, divisor = widen(abs(x)), widen(abs(y))
    rest = b.variable(b.select((dividend < math.inf) & (divisor > 0), dividend, math.nan))
    with b.repeat():
        current = rest.get()
        unfinished = current >= divisor
        b.break_if(~b.any(unfinished))
        rest.set(b.select(unfinished, _take_multiple(current, divisor), current))
    lanes = max(x.lanes, y.lanes)
    return times_sign(b.convert(rest.get(), x.dtype), b.splat(x, lanes))


def _take_multiple(rest: Value, divisor: Value) -> Value:
    """The remainder after dividing by the divisor, doubled until the quotient is short."""
    b = rest.builder
    exponent_field = bits_of(b.constant(math.inf, rest.dtype))
    leading_bit = b.bitcast(bits_of(rest) & exponent_field, rest.dtype)
    significand, _ = decompose(divisor)
    step = b.apply("max", significand * 2.0**-BITS_PER_STEP * leading_bit, divisor)
    quotient = b.apply("floor", rest / step)
    head, tail = split(step)
    rest = rest - quotient * head - quotient * tail
    return b.select(rest < 0, rest + step, rest)  # the division may have rounded up
