"""Random integer formulas, which can be worked out both with symbols and with Python's ints."""

import operator
import random
from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st

from tensorkiln import symbolic
from tensorkiln.symbolic import Symbol

n, m = Symbol("n"), Symbol("m", low=1)
signed, negative = Symbol("signed", -5, 5), Symbol("negative", -float("inf"), -1)
i, lane = Symbol("i", limit=n), Symbol("lane", limit=4)
tile = Symbol("tile", limit=symbolic.ceil_div(n, 4))
SYMBOLS = (n, m, signed, negative, i, lane, tile)  # each after those that its limit mentions
LARGEST_SAMPLE = 20

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=200)


class Unspecified(Exception):
    """The formula has no defined value at this point."""


def _broadcast(a, b):
    if min(a, b) < 0 or (a != b and 1 not in (a, b)):
        raise Unspecified
    return b if a == 1 else a


# What each function means for ints, and what builds it from expressions.
FUNCTIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, symbolic.functions.floor_div),
    "%": (operator.mod, symbolic.functions.mod),
    "min": (min, symbolic.minimum),
    "max": (max, symbolic.maximum),
    "broadcast": (_broadcast, symbolic.broadcast),
}

_constants = st.sampled_from([0, 1, 2, 3, 4, 8, 12, -1, -2, -4, -8])
_symbols = st.sampled_from(SYMBOLS)
_scaled = st.tuples(st.just("*"), _constants, _symbols)
# Most simplifications are of sums like `4*tile + lane`, which chance alone would seldom build.
_leaves = _symbols | _constants | _scaled | st.tuples(st.just("+"), _scaled, _symbols | _constants)

# A formula is an int, a symbol, or a tuple of a function's name and two formulas.
formulas = st.recursive(
    _leaves, lambda inner: st.tuples(st.sampled_from(list(FUNCTIONS)), inner, inner), max_leaves=6
)


def expression_of(formula):
    if not isinstance(formula, tuple):
        return formula
    name, left, right = formula
    return FUNCTIONS[name][1](expression_of(left), expression_of(right))


def value_of(formula, point):
    if isinstance(formula, int):
        return formula
    try:
        if isinstance(formula, Symbol):
            return point[formula]
        name, left, right = formula
        return FUNCTIONS[name][0](value_of(left, point), value_of(right, point))
    except (KeyError, ZeroDivisionError):
        raise Unspecified from None


def _random_point(rng):
    """A value for each symbol, often at an end of its range. An empty loop's index has none."""
    point = {}
    for symbol in SYMBOLS:
        low, high = max(symbol.bounds[0], -LARGEST_SAMPLE), min(symbol.bounds[1], LARGEST_SAMPLE)
        if symbol.limit is not None:
            high = symbolic.evaluate(symbol.limit, dict(point)) - 1
        if low <= high:
            point[symbol] = rng.choice([low, min(low + 1, high), high, rng.randint(low, high)])
    return point


POINTS = [_random_point(random.Random(seed)) for seed in range(80)]


def samples(*formulas):
    """Each point at which all the formulas are defined, followed by their values there."""
    found = []
    for point in POINTS:
        with suppress(Unspecified):
            found.append((dict(point), *(value_of(formula, point) for formula in formulas)))
    return found
