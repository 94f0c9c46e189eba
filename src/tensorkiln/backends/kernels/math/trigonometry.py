"""`sin`, `cos` and `atan`. The first two write their angle as `n pi/2 + r`, with `|r| <= pi/4`."""

import math

from tensorkiln import dtypes
from tensorkiln.backends.kernels.math import coefficients, floats
from tensorkiln.backends.kernels.math.floats import by_dtype, format_of, polynomial
from tensorkiln.backends.kernels.math.pairs import Pair
from tensorkiln.loops import Value

# Below this, `n` has at most 20 bits, so its products with the 33-bit parts of pi/2 are exact.
HUGE_ANGLE = 2.0**20 * 1.5
DIGIT_BITS = 26  # in each digit of `TWO_OVER_PI`: as many as a `split` number multiplies exactly
# No float64 is within 2^-62 of a multiple of pi/2, so this many bits leave `r` its own 53 and more.
FRACTION_BITS_NEEDED = 128


def sin(x: Value) -> Value:
    n, r = _quarter_turns(abs(x))
    return floats.times_sign(_sine(n, r), x)


def cos(x: Value) -> Value:
    n, r = _quarter_turns(abs(x))
    return _sine(n + 1, r)


def atan(x: Value) -> Value:
    """Above 1, `atan(a)` is `pi/2 - atan(1/a)`."""
    b, a = x.builder, abs(x)
    series = by_dtype(x, coefficients.ATAN_32, coefficients.ATAN_64)
    angle = floats.odd_series(b.select(a > 1, 1 / a, a), series)
    return floats.times_sign(b.select(a > 1, math.pi / 2 - angle, angle), x)


def _sine(n: Value, r: Value) -> Value:
    """`sin(n pi/2 + r)`."""
    b = r.builder
    sine = floats.odd_series(r, by_dtype(r, coefficients.SIN_32, coefficients.SIN_64))
    cosine = polynomial(r * r, (1, *by_dtype(r, coefficients.COS_32, coefficients.COS_64)))
    unsigned = b.select((n & 1).equals(0), sine, cosine)
    return b.select((n & 2).equals(0), unsigned, -unsigned)


def _quarter_turns(angle: Value) -> tuple[Value, Value]:
    """An integer with the last two bits of `n`, and `r`. The work is always done in float64."""
    b, wide = angle.builder, floats.widen(angle)
    is_huge = wide >= HUGE_ANGLE
    n, r = map(b.variable, _reduce_moderate(wide, is_float32=angle.dtype == dtypes.float32))
    # What is computed from a variable stays in the branch, where a plain value would be hoisted.
    unreduced = b.variable(wide)
    with b.when(b.any(is_huge)):
        huge_n, huge_r = _reduce_huge(unreduced.get(), format_of(angle).bias)
        n.set(b.select(is_huge, huge_n, n.get()))
        r.set(b.select(is_huge, huge_r, r.get()))
    # Unlike a conversion, reading the bits is defined for NaN too.
    whole = b.bitcast(n.get() + format_of(wide).rounder, dtypes.int64)
    return b.convert(whole, format_of(angle).integer), b.convert(r.get(), angle.dtype)


def _reduce_moderate(angle: Value, *, is_float32: bool) -> tuple[Value, Value]:
    """Takes off `n pi/2` one part at a time (Cody and Waite's method)."""
    b = angle.builder
    first, *rest = coefficients.HALF_PI
    n, r = b.apply("rint", angle * (2 / math.pi)), angle
    for part in (first, sum(rest)) if is_float32 else (first, *rest):
        r = b.fma(n, -part, r)
    return n, r


def _reduce_huge(angle: Value, largest_exponent: int) -> tuple[Value, Value]:
    """Multiplies by 2/pi one digit at a time, dropping whole turns (Payne and Hanek's method)."""
    b = angle.builder
    count = math.ceil((largest_exponent + FRACTION_BITS_NEEDED) / DIGIT_BITS)
    digits = b.local(angle.dtype, count)
    for place in range(count):
        b.store(digits, place, coefficients.TWO_OVER_PI[place])

    zero = b.constant(0, angle.dtype, angle.lanes)
    scaled, n, high, low = map(b.variable, (angle, zero, zero, zero))
    with b.range(count, name="place") as i:
        scaled.set(scaled.get() * 2.0**-DIGIT_BITS)
        digit, fraction = b.load(digits, i), Pair(high.get(), low.get())
        for part in floats.split(scaled.get()):
            quarters = part * digit
            fraction += quarters - 4 * b.apply("rint", quarters * 0.25)
        whole = b.apply("rint", fraction.high)
        fraction += -whole
        n.set(n.get() + whole)
        high.set(fraction.high)
        low.set(fraction.low)
    return n.get(), high.get() * (math.pi / 2)
