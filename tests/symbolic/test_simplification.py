import math

import pytest

from tensorkiln.symbolic import (
    Symbol,
    bounds,
    broadcast,
    cancel_remainders,
    ceil_div,
    coefficient,
    evaluate,
    maximum,
    minimum,
    prove_at_most,
    prove_below,
    round_up,
    substitute,
)

n, m = Symbol("n"), Symbol("m")
i, lane = Symbol("i", limit=n), Symbol("lane", limit=16)


def test_equal_polynomials_compare_and_hash_alike():
    assert (n + m) * (n - m) == n * n - m * m
    assert hash(2 * (n + 1)) == hash(n + 2 + n)


def test_a_constant_is_a_plain_int():
    assert type((n + 3) - n) is int


def test_an_expression_has_no_truth_value():
    with pytest.raises(TypeError, match="not known until the model runs"):
        bool(n - 1)


def test_expressions_print_as_they_are_written():
    assert str(3 * n * m - n // 2 + 1) == "3*m*n + 1 - (n // 2)"
    assert str(minimum(n + 1, 512) % m) == "min(n + 1, 512) % m"


def test_whole_multiples_leave_a_division():
    assert (12 * n * m) // (4 * m) == 3 * n
    assert (8 * n + 3) // 4 == 2 * n
    assert (8 * n + 3) % 4 == 3


def test_an_index_below_its_limit_is_a_remainder():
    assert (m * n + i) // n == m
    assert (m * n + i) % n == i


def test_a_lane_cannot_carry():
    assert (16 * n + lane) // 64 == n // 4
    assert (16 * n + lane) % 64 == 16 * (n % 4) + lane


def test_a_lane_can_carry_under_a_negative_divisor():
    assert evaluate((16 * n + lane) // (16 * m - 16), {n: 0, lane: 1, m: 0}) == 1 // -16
    assert evaluate((16 * n + lane) % -64, {n: 0, lane: 1}) == 1 % -64


def test_nested_divisions_merge():
    assert n // 2 // 3 == n // 6
    assert ceil_div(ceil_div(n, 2), 2) == ceil_div(n, 4)


def test_rounding_up_leaves_a_multiple_alone():
    assert round_up(16 * n, 8) == 16 * n


def test_a_split_index_joins_again():
    assert cancel_remainders(8 * (n // 8) + n % 8) == n
    assert cancel_remainders(12 * (n // 12) + 4 * (n // 4 % 3) + n % 4) == n


def test_a_remainder_with_nothing_to_cancel_stays():
    assert cancel_remainders(m + n % 8) == m + n % 8


def test_extremes_vanish_where_the_order_is_known():
    assert minimum(i, n) == i
    assert maximum(n, 0) == n
    assert minimum(minimum(n, m), n) == minimum(m, n)


def test_broadcasting_keeps_the_size_that_cannot_be_one():
    assert broadcast(n, 1) == n
    assert broadcast(n, 8) == 8
    assert broadcast(broadcast(n, m), n) == broadcast(m, n)


def test_proofs_use_limits():
    assert prove_below(i * 16 + lane, n * 16)
    assert prove_at_most(minimum(n, m), n)
    assert not prove_at_most(n, m)
    assert not prove_at_most(m, n)


def test_bounds_follow_the_symbols():
    assert bounds(2 * lane - 3) == (-3, 27)
    assert bounds(n % 8) == (0, 7)
    assert bounds(1 - n) == (-math.inf, 1)


def test_substitution_is_simultaneous_and_simplifies():
    assert substitute(n - 2 * m, {n: m, m: n}) == m - 2 * n
    assert substitute(n // 4, {n: 8 * m}) == 2 * m


def test_only_a_linear_symbol_has_a_coefficient():
    assert coefficient(3 * m * i + i + n, i) == 3 * m + 1
    assert coefficient(n, i) == 0
    assert coefficient(i * i, i) is None
    assert coefficient(i // 2, i) is None


def test_dividing_by_an_empty_size_does_not_raise():
    assert isinstance(evaluate(n // m + n % m, {n: 3, m: 0}), int)
