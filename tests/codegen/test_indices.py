"""Native code gives an expression the same value as Python does."""

import native
import numpy as np
from formulas import SYMBOLS, expression_of, formulas, n, repeatable, samples, signed
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln import dtypes
from tensorkiln.loops import Builder, pointer_to


def compile_expressions(dims):
    b = Builder("evaluate")
    out = b.parameter("out", pointer_to(dtypes.int64))
    for symbol in SYMBOLS:
        b.bind(symbol, b.parameter(symbol.name))
    for position, dim in enumerate(dims):
        b.store(out, position, b.index(dim))
    function = native.build(b.function)

    def evaluate(point):
        values = np.empty(len(dims), np.int64)
        function(values, *(point.get(symbol, 0) for symbol in SYMBOLS))
        return values

    return evaluate


@settings(repeatable, max_examples=60)
@given(st.lists(formulas, min_size=5, max_size=5))
def test_an_index_evaluates_as_ints_do(batch):
    evaluate = compile_expressions([expression_of(formula) for formula in batch])
    for position, formula in enumerate(batch):
        for point, value in samples(formula):
            assert evaluate(point)[position] == value


def test_division_rounds_down_whatever_the_signs():
    evaluate = compile_expressions([(n - 7) // signed, (n - 7) % signed])
    for dividend in (-7, -6, 0, 6, 7):
        for divisor in (-3, -1, 1, 3):
            assert tuple(evaluate({n: dividend + 7, signed: divisor})) == divmod(dividend, divisor)


def test_division_by_zero_does_not_trap():
    compile_expressions([7 // n, 7 % n, n // signed, n % signed])({n: 0, signed: 0})
