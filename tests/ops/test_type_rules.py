import numpy as np
import pytest
from harness import graph_of, node_of, weight
from random_graphs import random_graph, random_runs

from tensorkiln import InputError, ModelError, UnsupportedError, ops
from tensorkiln.binding import bind_sizes
from tensorkiln.dtypes import bool_, int64
from tensorkiln.symbolic import evaluate

WINDOW = {"strides": (1,), "dilations": (1,), "pads": ((0, 0),)}
x = node_of("x", (2, 3, 4))


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda: x + ops.cast(x, int64), "float32 and int64"),
        (lambda: x + weight(5), "must broadcast"),
        (lambda: ops.exp(ops.cast(x, int64)), "exp is not defined for int64"),
        (lambda: ops.where(x, x, x), "must be bool"),
        (lambda: ops.reshape(x, (5, 5)), "must keep the size"),
        (lambda: ops.reshape(x, (-4, -6)), "negative"),
        (lambda: ops.transpose(x, (0, 0, 1)), "no order"),
        (lambda: ops.unsqueeze(x, [0, 0]), "repeat"),
        (lambda: ops.narrow(x, 2, 2, 3), "must lie inside"),
        (lambda: ops.narrow(x, 2, 1, 3, -1), "must lie inside"),
        (lambda: ops.pad(x, [(0, 0), (0, 0), (-1, 0)]), "negative"),
        (lambda: ops.concat([x, weight(2, 4, 4)], 0), "same sizes off axis 0"),
        (lambda: ops.reduce(x, "add", [3]), "axis 3 is out of range"),
        (lambda: ops.scan(ops.cast(x, bool_), "add", 0), "not defined for bool"),
        (lambda: ops.gather(x, [x]), "must be integers"),
        (lambda: ops.matmul(x, x), "inner sizes"),
        (lambda: ops.conv(x, weight(2, 2, 1), **WINDOW), "channels must match"),
        (lambda: ops.pool(x, "add", sizes=(6,), **WINDOW), "window must fit"),
        (lambda: ops.pool(x, "add", sizes=(0,), **WINDOW), "must be positive"),
    ],
)
def test_what_can_never_run_is_refused_at_once(make, fault):
    with pytest.raises(ModelError, match=fault):
        make()


def test_what_is_valid_but_unsupported():
    with pytest.raises(UnsupportedError, match="complex64"):
        ops.cast(x, np.dtype("complex64"))
    with pytest.raises(UnsupportedError, match="kernel size must be fixed"):
        ops.conv(x, node_of("w", (2, 3, "taps")), **WINDOW)


@pytest.mark.parametrize(
    ("function", "requirements"),
    [
        (lambda x: ops.reshape(x, (x.size, 1)), []),
        (lambda x: ops.matmul(x, weight(4, 5)), ["n == 4"]),
        (lambda x: x + weight(4), ["n broadcasts to 4"]),
        (lambda x: ops.narrow(x, 2, 1, 2), ["3 <= n"]),
        (lambda x: ops.pool(x, "add", sizes=(5,), **WINDOW), ["4 <= n"]),
    ],
)
def test_what_cannot_be_proved_is_required(function, requirements):
    assert list(map(str, graph_of(function, x=(2, 3, "n")).requirements)) == requirements


def test_every_node_evaluates_to_the_type_that_was_inferred():
    for seed in range(100):
        graph = random_graph(seed)
        for inputs in random_runs(graph, seed, count=2):
            try:
                shapes = [array.shape for array in inputs.values()]
                sizes = bind_sizes(graph.inputs, shapes, graph.requirements)
            except InputError:
                continue
            for node, value in ops.trace(graph, inputs):
                shape = tuple(evaluate(size, sizes) for size in node.shape)
                assert (value.dtype, value.shape) == (node.dtype, shape), (seed, node)
