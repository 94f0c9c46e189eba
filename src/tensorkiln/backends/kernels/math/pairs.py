"""Numbers with twice the precision of float64, each held as a sum of two.

Nothing here relies on a fused multiply-add, which some targets lack.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from tensorkiln.backends.kernels.math.floats import polynomial, split
from tensorkiln.loops import Value


@dataclass(frozen=True)
class Pair:
    """`high` is the number rounded to float64, and `low` is what the rounding lost."""

    high: Value
    low: Value

    @staticmethod
    def of(x: Value) -> Pair:
        return Pair(x, x.builder.constant(0, x.dtype, x.lanes))

    @staticmethod
    def sum(a: Value, b: Value) -> Pair:
        """Exact, whichever is larger (Knuth's two-sum)."""
        total = a + b
        share_of_b = total - a
        return Pair(total, (a - (total - share_of_b)) + (b - share_of_b))

    @staticmethod
    def product(a: Value, b: Value) -> Pair:
        """Good to about 104 bits (Dekker's product)."""
        (a_head, a_tail), (b_head, b_tail) = split(a), split(b)
        rounded = a * b
        lost = a_head * b_head - rounded + a_head * b_tail + a_tail * b_head + a_tail * b_tail
        return Pair(rounded, lost)

    @staticmethod
    def quotient(a: Value, b: Pair) -> Pair:
        rounded = a / b.high
        rest = b * Pair.of(-rounded) + a
        return Pair(rounded, rest.high / b.high)

    def __add__(self, other: Pair | Value) -> Pair:
        if isinstance(other, Value):
            return Pair.sum(self.high, other)._plus_small(self.low)
        return Pair.sum(self.high, other.high)._plus_small(self.low + other.low)

    def __mul__(self, other: Pair) -> Pair:
        cross_terms = self.high * other.low + self.low * other.high
        return Pair.product(self.high, other.high)._plus_small(cross_terms)

    def _plus_small(self, amount: Value) -> Pair:
        low = self.low + amount
        high = self.high + low
        return Pair(high, low - (high - self.high))

    def series(self, coefficients: Sequence[Fraction], precise_terms: int) -> Pair:
        """A polynomial whose terms shrink so fast that only the first few need to be pairs."""
        b, dtype = self.high.builder, self.high.dtype
        total = Pair.of(polynomial(self.high, [float(c) for c in coefficients[precise_terms:]]))
        for coefficient in reversed(coefficients[:precise_terms]):
            high = float(coefficient)
            low = float(coefficient - Fraction(high))
            total = total * self + Pair(b.constant(high, dtype), b.constant(low, dtype))
        return total
