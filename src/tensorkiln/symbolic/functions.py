"""Division, remainder, extremes and broadcasting, each simplified as far as can be proved.

Division by a symbol that turns out to be 0 has no defined value, but never traps. It only
arises in the indices and shapes of empty tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from tensorkiln.symbolic import expr
from tensorkiln.symbolic.expr import (
    Call,
    Dim,
    Expr,
    Symbol,
    bounds,
    from_terms,
    leaves_of,
    symbols_of,
    terms_of,
)

# Each step of a proof may try both sides of a min or max, so its depth is kept small.
PROOF_DEPTH = 6
MAX_PROOF_TERMS = 256
MAX_REMEMBERED = 1 << 13

T = TypeVar("T")


def _remembered(function: Callable[[Dim, Dim], T]) -> Callable[[Dim, Dim], T]:
    """Each kernel asks much the same as the one before."""
    answers: dict[tuple[object, ...], T] = {}

    @wraps(function)
    def remembering(a: Dim, b: Dim) -> T:
        key = a, b, type(a), type(b)
        if (answer := answers.get(key)) is None:
            answer = function(a, b)
            if _may_be_kept(a) and _may_be_kept(b):
                if len(answers) >= MAX_REMEMBERED:
                    answers.clear()
                answers[key] = answer
        return answer

    return remembering


def _may_be_kept(dim: Dim | None) -> bool:
    """Other kinds of symbol may lead to a graph, whose weights would then never be freed."""
    symbols = symbols_of(dim) if isinstance(dim, Expr) else ()
    return all(type(x) is Symbol and _may_be_kept(x.limit) for x in symbols)


@_remembered
def prove_at_most(a: Dim, b: Dim) -> bool:
    """True if `a <= b` always holds. False means only that no proof was found."""
    return _prove_non_negative(b - a, PROOF_DEPTH)


def prove_below(a: Dim, b: Dim) -> bool:
    return prove_at_most(a + 1, b)


def _prove_non_negative(dim: Dim, depth: int) -> bool:
    """Use bounds, or else replace one atom by an expression that can only make `dim` smaller."""
    low, high = bounds(dim)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    assert isinstance(dim, Expr)
    if len(dim.terms) > MAX_PROOF_TERMS:
        return False
    terms = sorted(dim.sorted_terms(), key=lambda term: term[1] > 0)
    for monomial, factor in terms:
        for position, atom in enumerate(monomial):
            others = monomial[:position] + monomial[position + 1 :]
            stand_ins = _upper_limits(atom) if factor < 0 else _lower_limits(atom)
            if factor < 0 and not others and (least := _least_multiple(atom, factor)) is not None:
                return _prove_non_negative(dim + least - factor * atom, depth - 1)
            if stand_ins and all(other.bounds[0] >= 0 for other in others):
                scale = from_terms({others: factor})
                weaker = (dim + scale * (stand_in - atom) for stand_in in stand_ins)
                return any(_prove_non_negative(candidate, depth - 1) for candidate in weaker)
    for (atom,), factor in (term for term in terms if len(term[0]) == 1 and term[1] > 0):
        if (least := _least_multiple(atom, factor)) is not None:
            rest = dim - factor * atom
            if not atom.leaves.isdisjoint(leaves_of(rest)):
                return _prove_non_negative(rest + least, depth - 1)
    return False


def _least_multiple(atom: expr.Atom, factor: int) -> Dim | None:
    """A lower limit for a term like `7*(n // 7)`, which lies from `n - 6` to `n`."""
    if not (isinstance(atom, Call) and atom.function == "//" and isinstance(atom.right, int)):
        return None
    if atom.right <= 0 or factor % atom.right:
        return None
    return factor // atom.right * (atom.left if factor < 0 else atom.left - atom.right + 1)


def _upper_limits(atom: expr.Atom) -> list[Dim]:
    match atom:
        case Symbol(limit=limit) if limit is not None:
            return [limit - 1]
        case Call(function="%") if bounds(atom.right)[0] >= 0:
            return [atom.right - 1]
        case Call(function="min"):
            return [atom.left, atom.right]
        case Call(function="//") if min(bounds(atom.left)[0], bounds(atom.right)[0]) >= 0:
            return [atom.left]
    return []


def _lower_limits(atom: expr.Atom) -> list[Dim]:
    return [atom.left, atom.right] if isinstance(atom, Call) and atom.function == "max" else []


def _long_division(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Some `q` and `r` with `dividend == q * divisor + r`, with every whole multiple in `q`."""
    lead, scale = max(
        terms_of(divisor).items(), key=lambda term: (len(term[0]), [a.text for a in term[0]])
    )
    quotient: Dim = 0
    while True:
        whole: expr.Terms = {}
        for monomial, factor in terms_of(dividend).items():
            divisible = factor % scale == 0 or not (monomial or lead)
            if divisible and all(monomial.count(atom) >= lead.count(atom) for atom in lead):
                rest = list(monomial)
                for atom in lead:
                    rest.remove(atom)
                whole[tuple(rest)] = factor // scale
        step = from_terms(whole)
        if step == 0:
            return quotient, dividend
        quotient, dividend = quotient + step, dividend - step * divisor


def _split_small_part(dividend: Dim, divisor: Dim) -> tuple[int, Dim, Dim] | None:
    """Write the dividend as `g * large + small`, where `g` divides the divisor and `small < g`.

    With `lane < 16`, `(16*tile + lane) // 64` is `tile // 4`: the lane can't carry. It could if
    the divisor were negative: `1 // -2` is not `0 // -1`.
    """
    if bounds(divisor)[0] < 0:
        return None
    common = math.gcd(*terms_of(divisor).values())
    factors = {math.gcd(common, factor) for factor in terms_of(dividend).values()}
    for g in sorted(factors - {1}, reverse=True):
        large, small = _long_division(dividend, g)
        low, high = bounds(small)
        if low >= 0 and high < g:
            return g, large, small
    return None


def _is_remainder(dim: Dim, divisor: Dim) -> bool:
    return dim == 0 or (prove_at_most(0, dim) and prove_below(dim, divisor))


@_remembered
def floor_div(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if bounds(b)[1] <= 0 and bounds(b)[0] < 0:
        return floor_div(-a, -b)
    quotient, rest = _long_division(a, b)
    if _is_remainder(rest, b):
        return quotient
    if split := _split_small_part(rest, b):
        g, large, _ = split
        return quotient + floor_div(large, floor_div(b, g))
    if isinstance(b, int) and isinstance(rest, Expr):
        offset = rest.terms.get((), 0)
        inner = rest - offset
        if bounds(inner)[1] <= 0 and max(terms_of(inner).values()) < 0:  # `-(-n // 7)` rounds up
            return quotient - floor_div(b - 1 - rest, b)
        if isinstance(inner, Call) and inner.function == "//" and bounds(inner.right)[0] > 0:
            return quotient + floor_div(inner.left + offset * inner.right, inner.right * b)
    low, high = bounds(rest)
    if isinstance(b, int):
        low, high = (end if math.isinf(end) else end // b for end in (low, high))
    elif bounds(b)[0] >= 0:
        low, high = min(low, 0), max(high, 0)
    else:
        low, high = -math.inf, math.inf
    return quotient + (int(low) if low == high else Call("//", rest, b, (low, high)))


@_remembered
def mod(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    _, rest = _long_division(a, b)
    if _is_remainder(rest, b):
        return rest
    if split := _split_small_part(rest, b):
        g, large, small = split
        return g * mod(large, floor_div(b, g)) + small
    low, high = bounds(b)
    return Call("%", rest, b, (min(low + 1, 0), max(high - 1, 0)))


def ceil_div(a: Dim, b: Dim) -> Dim:
    """Rounds up. The divisor must be positive."""
    return floor_div(a + b - 1, b)


def round_up(a: Dim, multiple: int) -> Dim:
    return ceil_div(a, multiple) * multiple


def _parts(function: str, dim: Dim) -> list[Dim]:
    """The operands of nested calls of one function: `min(a, min(b, c))` has a, b and c."""
    if isinstance(dim, Call) and dim.function == function:
        return _parts(function, dim.left) + _parts(function, dim.right)
    return [dim]


def _commutative(function: str, a: Dim, b: Dim, span: expr.Bounds) -> Dim:
    if all(part in _parts(function, a) for part in _parts(function, b)):
        return a
    if all(part in _parts(function, b) for part in _parts(function, a)):
        return b
    left, right = sorted((a, b), key=lambda dim: (isinstance(dim, int), str(dim)))
    return Call(function, left, right, span)


@_remembered
def minimum(a: Dim, b: Dim) -> Dim:
    if prove_at_most(a, b):
        return a
    if prove_at_most(b, a):
        return b
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _commutative("min", a, b, (min(a_low, b_low), min(a_high, b_high)))


@_remembered
def maximum(a: Dim, b: Dim) -> Dim:
    if prove_at_most(b, a):
        return a
    if prove_at_most(a, b):
        return b
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _commutative("max", a, b, (max(a_low, b_low), max(a_high, b_high)))


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def may_stretch(size: Dim, target: Dim) -> bool:
    """Whether `size` could be 1 while `target` isn't, so that broadcasting repeats it."""
    low, high = bounds(size)
    if size == target or target == 1 or not low <= 1 <= high:
        return False
    return not (_is_capped(size, target) or _is_capped(target, size))


def _is_capped(dim: Dim, other: Dim) -> bool:
    """Whether `dim` is like `min(other, 512)`, which is 1 exactly when `other` is."""
    parts = _parts("min", dim)
    return other in parts and all(part == other or bounds(part)[0] > 1 for part in parts)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that `a` and `b` broadcast to, given that they are equal or one of them is 1."""
    fixed = [size for size, other in ((a, b), (b, a)) if not may_stretch(size, other)]
    if fixed:
        return min(fixed, key=lambda size: (isinstance(size, Expr), len(str(size))))
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _commutative("broadcast", a, b, (min(a_low, b_low), max(a_high, b_high)))
