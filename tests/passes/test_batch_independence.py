"""Each verdict is checked against the interpreter, so a wrong proof can't pass."""

import numpy as np
import pytest
from harness import graph_of, random, weight

from tensorkiln import ops
from tensorkiln.dtypes import float32, int64
from tensorkiln.passes import find_row_mixing

WINDOW = {"strides": (1,), "dilations": (1,), "pads": ((1, 1),)}


def rows(x):
    return x.shape[0]


def swapped(x):
    return ops.transpose(x, (1, 0, 2))


def number(size):
    return ops.cast(ops.dims(size), float32)


def largest_at(x):
    return ops.squeeze(
        ops.arg_extreme(ops.reduce(x, "add", [2], keepdims=False), "maximum", 1), [1]
    )


def from_flattened(x, shift):
    places = ops.positions((rows(x), 1), 0) * 24 + (ops.iota(3) + shift)
    return ops.gather(ops.reshape(x, (rows(x) * 24,)), [places])


def flag():
    return ops.less(weight(), 9.0)


def through_flat(x, order):
    moved = ops.transpose(x, order)
    flat = ops.matmul(ops.reshape(moved, (rows(x) * 4, 6)), weight(6, 6))
    return ops.transpose(ops.reshape(flat, moved.shape), order)


INDEPENDENT = {
    "dense": lambda x: ops.softmax(ops.matmul(x, weight(6, 5)) + weight(5), -1),
    "rows folded outermost": lambda x: through_flat(x, (0, 1, 2)),
    "rows folded innermost": lambda x: through_flat(x, (1, 0, 2)),
    "attention": lambda x: ops.matmul(
        ops.softmax(ops.matmul(x, ops.transpose(x, (0, 2, 1))), 2), x
    ),
    "rows as columns": lambda x: ops.transpose(
        ops.matmul(weight(3, 24), ops.transpose(ops.reshape(x, (rows(x), 24)), (1, 0))), (1, 0)
    ),
    "windows": lambda x: ops.pool(
        ops.conv(x, weight(2, 4, 3), **WINDOW), "maximum", sizes=(3,), **WINDOW
    ),
    "a class token": lambda x: ops.concat([ops.broadcast_to(weight(1, 6), (rows(x), 1, 6)), x], 1),
    "own row's element": lambda x: ops.gather(x, [ops.iota(rows(x)), largest_at(x)]),
    "own row's update": lambda x: ops.scatter(x, [ops.iota(rows(x)), largest_at(x)], weight(6)),
    "own row's, flattened": lambda x: from_flattened(x, 21),
    "a promise": lambda x: ops.rowwise(
        ops.loop(lambda n, _: [ops.squeeze(ops.narrow(x, 0, n, 1), [0])], [], limit=rows(x))[0], x
    ),
    "a table": lambda x: ops.gather(weight(4, 3), [largest_at(x)]),
    "sorting": lambda x: ops.argsort(ops.scan(x, "add", 1), 2),
    "a branch": lambda x: ops.branch(flag(), lambda: [x * 2], lambda: [x * 0])[0],
    "a loop from zeros": lambda x: ops.loop(
        lambda _, state: [ops.tanh(state[0] + x)], [ops.full(x.shape, 0, float32)], limit=3
    )[0],
    "a loop's stack": lambda x: ops.transpose(
        ops.loop(lambda trip, _: [x * number(trip)], [], limit=2)[0], (1, 0, 2, 3)
    ),
}

MIXING = {
    "a shared scale": lambda x: x / ops.reduce(x, "maximum", [0, 1, 2]),
    "softmax down the batch": lambda x: ops.softmax(x, 0),
    "a running total": lambda x: ops.scan(x, "add", 0),
    "sorted rows": lambda x: ops.argsort(x, 0),
    "reversed rows": lambda x: ops.narrow(x, 0, rows(x) - 1, rows(x), -1),
    "shifted rows": lambda x: ops.narrow(ops.pad(x, [(1, 0), (0, 0), (0, 0)]), 0, 0, rows(x)),
    "the first row": lambda x: x - ops.narrow(x, 0, 0, 1),
    "a reshape for a transpose": lambda x: ops.reshape(swapped(x), x.shape),
    "a transpose for a reshape": lambda x: x + swapped(ops.reshape(x, (4, rows(x), 6))),
    "attention across rows": lambda x: swapped(
        ops.matmul(ops.matmul(swapped(x), ops.transpose(x, (1, 2, 0))), swapped(x))
    ),
    "the row's number": lambda x: x + ops.cast(ops.positions(x.shape, 0), float32),
    "another's row": lambda x: ops.gather(x, [ops.iota(rows(x)) - 1]),
    "a row that data picks": lambda x: ops.gather(x, [ops.minimum(largest_at(x), 0)]),
    "the last row's, flattened": lambda x: from_flattened(x, -1),
    "a promise about mixed rows": lambda x: ops.rowwise(
        x * 2 + ops.softmax(x, 0), ops.softmax(x, 0)
    ),
    "a table by row": lambda x: ops.gather(weight(9, 3), [ops.iota(rows(x))]),
    "a shared tally": lambda x: ops.gather(
        ops.scatter(weight(4), [largest_at(x) * 0], weight(), combine="add"), [largest_at(x) * 0]
    ),
    "inside a branch": lambda x: ops.branch(flag(), lambda: [ops.softmax(x, 0)], lambda: [x])[0],
    "from the second trip": lambda x: ops.loop(
        lambda _, state: [state[1], state[0] + ops.reduce(x, "add", [0])], [x, x], limit=2
    )[0],
    "a size from data": lambda x: (
        x * number(ops.measure(ops.cast(ops.reduce(x * x, "add", [0, 1, 2]), int64))[0])
    ),
}

COUNTING = {
    "a division": lambda x: x / number(rows(x)),
    "a sum of ones": lambda x: x * ops.reduce(ops.full(x.shape, 1, float32), "add", [0]),
    "a trip for each": lambda x: ops.loop(lambda _, state: [state[0] * 2], [x], limit=rows(x))[0],
    "a slice's start": lambda x: x + ops.narrow(weight(99), 0, rows(x), 6),
}


def rows_are_independent(function):
    graph, x = graph_of(function, x=("batch", 4, 6)), random(4, 4, 6)
    alone = [ops.interpret(graph, {"x": row[None]})["y"] for row in x]
    return np.allclose(ops.interpret(graph, {"x": x})["y"], np.concatenate(alone), atol=1e-5)


@pytest.mark.parametrize("batch", ["batch", 4, 6])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_accepted(name, batch):
    assert rows_are_independent(INDEPENDENT[name])
    assert find_row_mixing(graph_of(INDEPENDENT[name], x=(batch, 4, 6))) is None


@pytest.mark.parametrize("batch", ["batch", 4, 6])
@pytest.mark.parametrize("name", MIXING)
def test_rows_that_affect_each_other_are_refused(name, batch):
    assert not rows_are_independent(MIXING[name])
    assert find_row_mixing(graph_of(MIXING[name], x=(batch, 4, 6)))


@pytest.mark.parametrize("name", COUNTING)
def test_using_the_number_of_rows_is_refused(name):
    assert not rows_are_independent(COUNTING[name])
    assert "number of rows" in find_row_mixing(graph_of(COUNTING[name], x=("batch", 4, 6)))


def test_a_fixed_batch_may_not_have_a_weight_for_each_row():
    assert "its place" in find_row_mixing(graph_of(lambda x: x + weight(4, 3), x=(4, 3)))
    assert (
        find_row_mixing(graph_of(lambda x: x + ops.constant(np.ones((4, 3), "f")), x=(4, 3)))
        is None
    )


def test_the_batch_may_have_another_name_in_each_input():
    def masked(x, mask):
        pieces = [ops.reshape(ops.iota(rows(x)), (rows(x), 1)), ops.full((rows(x), 1), 2, int64)]
        pairs = ops.concat(pieces, 1)
        return x * ops.gather(mask, [ops.narrow(pairs, 1, n, 1) for n in (0, 1)])

    assert find_row_mixing(graph_of(masked, x=("a", 3), mask=("b", "length"))) is None


def test_the_rows_must_be_along_axis_0_and_no_other():
    assert "axis 0" in find_row_mixing(graph_of(swapped, x=("batch", 4, 6)))
    assert find_row_mixing(graph_of(lambda x: x * 2, x=("n", "n")))
    assert find_row_mixing(graph_of(lambda x: x + 1, x=()))


def test_an_input_without_rows_is_shared_by_them():
    def pick(x, table):
        return x * ops.gather(table, [ops.unsqueeze(ops.iota(x.shape[0]), [1])])

    assert not find_row_mixing(graph_of(lambda x, scale: x * scale, x=("batch", 3), scale=()))
    assert find_row_mixing(graph_of(pick, x=("batch", 3), table=(9,)))
