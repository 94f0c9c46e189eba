"""What every function needs: polynomials, and the sign, exponent and fraction of a float."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.loops import Value

T = TypeVar("T")


class FloatBits(NamedTuple):
    """How IEEE 754 lays out a dtype. `integer` is the signed dtype of the same width."""

    integer: DType
    fraction_bits: int
    bias: int

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to a whole one, which then fills the sum's low bits."""
        return 1.5 * 2.0**self.fraction_bits


def by_dtype(x: Value, for_float32: T, for_float64: T) -> T:
    return for_float32 if x.dtype == dtypes.float32 else for_float64


def format_of(x: Value) -> FloatBits:
    return by_dtype(x, FloatBits(dtypes.int32, 23, 127), FloatBits(dtypes.int64, 52, 1023))


def bits_of(x: Value) -> Value:
    return x.builder.bitcast(x, format_of(x).integer)


def widen(x: Value) -> Value:
    return x.builder.convert(x, dtypes.float64)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The constant term comes first."""
    *rest, highest = coefficients
    total = x.builder.constant(highest, x.dtype, x.lanes)
    for coefficient in reversed(rest):
        total = x.builder.fma(total, x, coefficient)
    return total


def odd_series(x: Value, coefficients: Sequence[float]) -> Value:
    """`x + x^3 P(x^2)`."""
    square = x * x
    return x.builder.fma(x * square, polynomial(square, coefficients), x)


# `min` and `max` give their second operand if either is NaN, so these three pass a NaN on.


def at_least(x: Value, low: float) -> Value:
    return x.builder.apply("max", low, x)


def at_most(x: Value, high: float) -> Value:
    return x.builder.apply("min", high, x)


def clamp(x: Value, low: float, high: float) -> Value:
    return at_most(at_least(x, low), high)


def times_sign(x: Value, source: Value) -> Value:
    """`x`, negated where the sign bit of `source` is set, as it is in -0."""
    sign_bit = 1 << (8 * x.dtype.itemsize - 1)
    return x.builder.bitcast(bits_of(x) ^ (bits_of(source) & sign_bit), x.dtype)


def decompose(x: Value) -> tuple[Value, Value]:
    """The `m` and `k` of a positive, finite `x = m * 2^k`, with `sqrt(1/2) <= m < sqrt(2)`."""
    b, width = x.builder, format_of(x).fraction_bits
    subnormal = x < format_of(x).smallest_normal
    bits = bits_of(x * b.select(subnormal, b.constant(2.0**width, x.dtype), 1))
    exponent = (bits - bits_of(b.constant(math.sqrt(0.5), x.dtype))) >> width
    m = b.bitcast(bits - (exponent << width), x.dtype)
    # Before AVX-512, x86 has no vector conversion from int64.
    k = b.convert(b.convert(exponent, dtypes.int32), x.dtype)
    return m, b.select(subnormal, k - width, k)


def split(x: Value) -> tuple[Value, Value]:
    """A float64 as its first 26 bits and its other 27. Either times 26 more bits is exact."""
    head = x.builder.bitcast(bits_of(x) & -(1 << 27), x.dtype)
    return head, x - head
