"""Graphs that would overflow Python's stack, or take exponential time, if a limit were missing."""

import numpy as np
import pytest
from harness import assert_matches_at, build, weight

from tensorkiln import ops


def repeat(step, count, x):
    for _ in range(count):
        x = step(x)
    return x


def shuffle(x):
    return ops.reshape(ops.transpose(x, (1, 0)), x.shape)


def neighbours(x):
    count = x.shape[1] - 1
    return ops.maximum(ops.narrow(x, 1, 0, count), ops.narrow(x, 1, 1, count))


CHAINS = {
    "elementwise": (lambda x: ops.absolute(x - 1), 600),
    "views": (lambda x: ops.narrow(x, 1, 34, 35, -1), 1001),
    "diamonds": (lambda x: ops.maximum(-x, x + 1), 100),
    "diamonds of views": (neighbours, 34),
    "doubled and halved": (lambda x: ops.narrow(ops.concat([x, x], 1), 1, 0, 35, 2), 40),
    "pads": (lambda x: ops.pad(x, [(0, 0), (1, 0)], 2), 130),
    "norms": (lambda x: x - ops.reduce(x, "maximum", [1]), 100),
    "gathers": (lambda x: ops.gather(x, [ops.constant(np.arange(35) * 2 % 35)], 1), 100),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain(name):
    assert_matches_at(build(lambda x: repeat(*CHAINS[name], x), x=("n", 35)), n=[1, 3])


def test_one_value_with_many_readers():
    def total(x):
        rows = ops.absolute(x)
        return sum(ops.narrow(rows, 0, n, 1) for n in range(300))

    assert_matches_at(build(total, x=(300, "n")), n=[1, 9])


@pytest.mark.parametrize("rows", [6, "n"])
def test_a_chain_of_reshapes_that_do_not_cancel(rows):
    assert_matches_at(build(lambda x: repeat(shuffle, 40, x), x=(rows, 35)), n=[0, 1, 4])


def test_the_indices_of_a_few_reshapes_do_not_overflow():
    model = build(lambda x: repeat(shuffle, 5, x), x=("rows", "columns"))
    assert_matches_at(model, rows=[3], columns=[100_003])


def test_an_epilogue_of_reshapes_that_do_not_cancel():
    def shuffled(x):
        return repeat(lambda y: shuffle(y) + 1, 20, ops.matmul(x, weight(5, 35)))

    assert_matches_at(build(shuffled, x=(6, 5)))
