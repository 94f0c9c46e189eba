"""`log(m * 2^k)` is `k ln(2) + 2 atanh(s)`, where `s = (m - 1) / (m + 1)` is small."""

import math
from fractions import Fraction

from tensorkiln.backends.kernels.math import coefficients
from tensorkiln.backends.kernels.math.exponential import ln2_parts
from tensorkiln.backends.kernels.math.floats import by_dtype, decompose, polynomial
from tensorkiln.backends.kernels.math.pairs import Pair
from tensorkiln.loops import Value

# Taylor's series for 2 atanh(s) / s, in s^2 < 0.03. The first term left out is below 2^-69.
TAYLOR_SERIES = [Fraction(2, 2 * k + 1) for k in range(13)]


def log(x: Value) -> Value:
    m, k = decompose(x)
    return _with_special_cases(x, _add_doublings(_log_near_one(m), k))


def log1p(x: Value) -> Value:
    """`1 + x` loses some `d` to rounding, and `log(u + d)` is about `log(u) + d / u`."""
    u = x + 1
    m, k = decompose(u)
    correction = (x - (u - 1)) / u
    result = _with_special_cases(u, _add_doublings(_log_near_one(m) + correction, k))
    return x.builder.select(u.equals(1), x, result)


def log_as_pair(x: Value) -> Pair:
    """The logarithm of a float64, to about 68 bits."""
    m, k = decompose(x)
    s = Pair.quotient(m - 1, Pair.sum(m, x.builder.constant(1, x.dtype)))
    ln2_high, ln2_low = ln2_parts(x)
    total = s * (s * s).series(TAYLOR_SERIES, precise_terms=3) + Pair.sum(k * ln2_high, k * ln2_low)
    return Pair(_with_special_cases(x, total.high), total.low)


def _log_near_one(m: Value) -> Value:
    """With `f = m - 1`, which is exact, `2 s` is `f - s f`. So `s` rounds only the small terms."""
    b, f = m.builder, m - 1
    s = f / (m + 1)
    series = [2 * c for c in by_dtype(m, coefficients.ATANH_32, coefficients.ATANH_64)]
    return b.fma(s, b.fma(s * s, polynomial(s * s, series), -f), f)


def _add_doublings(logarithm: Value, k: Value) -> Value:
    high, low = ln2_parts(k)
    return k.builder.fma(k, high, k.builder.fma(k, low, logarithm))


def _with_special_cases(x: Value, logarithm: Value) -> Value:
    select = x.builder.select
    special = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), logarithm, special)
