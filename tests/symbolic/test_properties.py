"""However an expression is simplified, it keeps the value that Python's ints would give."""

from contextlib import suppress

from formulas import SYMBOLS, Unspecified, expression_of, formulas, repeatable, samples, value_of
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.symbolic import (
    bounds,
    cancel_remainders,
    coefficient,
    evaluate,
    prove_at_most,
    substitute,
    symbols_of,
)

symbols = st.sampled_from(SYMBOLS)


def assert_same_values(dim, formula):
    for point, value in samples(formula):
        assert evaluate(dim, point) == value


@repeatable
@given(formulas)
def test_an_expression_evaluates_as_ints_do(formula):
    assert_same_values(expression_of(formula), formula)


@repeatable
@given(formulas, st.sampled_from(["//", "%"]), formulas)
def test_division_evaluates_as_ints_do(dividend, function, divisor):
    formula = (function, dividend, divisor)
    assert_same_values(expression_of(formula), formula)


@repeatable
@given(formulas)
def test_bounds_hold_every_value(formula):
    low, high = bounds(expression_of(formula))
    assert all(low <= value <= high for _, value in samples(formula))


@repeatable
@given(formulas, formulas)
def test_a_proof_is_never_wrong(a, b):
    if prove_at_most(expression_of(a), expression_of(b)):
        assert all(left <= right for _, left, right in samples(a, b))


@repeatable
@given(formulas)
def test_substituting_numbers_evaluates(formula):
    dim = expression_of(formula)
    for point, value in samples(formula)[:10]:
        assert substitute(dim, point) == value


@repeatable
@given(formulas, symbols, formulas)
def test_substituting_an_expression_keeps_values(formula, symbol, replacement):
    dim = substitute(expression_of(formula), {symbol: expression_of(replacement)})
    for point, new_value in samples(replacement):
        moved = {**point, symbol: new_value}
        with suppress(Unspecified):
            if is_allowed(point) and is_allowed(moved):
                expected = value_of(formula, moved)
                assert evaluate(dim, point) == expected


def is_allowed(point):
    return all(
        symbol.bounds[0] <= value <= symbol.bounds[1]
        and (symbol.limit is None or value < evaluate(symbol.limit, dict(point)))
        for symbol, value in point.items()
    )


@repeatable
@given(formulas, formulas, formulas)
def test_cancelling_remainders_keeps_values(index, size, stride):
    formula = ("+", ("*", ("//", index, size), stride), ("%", index, size))
    assert_same_values(cancel_remainders(expression_of(formula)), formula)


@repeatable
@given(formulas, symbols)
def test_a_coefficient_is_the_growth_for_each_step(formula, symbol):
    dim = expression_of(formula)
    slope = coefficient(dim, symbol)
    if slope is not None:
        assert symbol not in symbols_of(slope, dim - slope * symbol)
