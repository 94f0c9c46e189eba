import logging

import numpy as np
import pytest
from harness import assert_close, graph_of, random, weight

from tensorkiln import ops, passes
from tensorkiln.dtypes import bool_, int32, int64
from tensorkiln.graph import verify

WINDOW = {"strides": (1,), "dilations": (1,)}


def assert_becomes(before, after, x=("n", 4, 6)):
    result = passes.simplify(graph_of(before, x=x))
    verify(result)
    expected = graph_of(after, x=x)
    assert [*map(formula, result.outputs.values())] == [*map(formula, expected.outputs.values())]


def formula(node):
    """A number is the same however it was broadcast."""
    if (number := ops.uniform_value(node)) is not None:
        return str(number)
    return f"{node.op}({', '.join(map(formula, node.inputs))}, {node.attrs})"


def unchanged(x):
    return x


def pool(x, combine, pads=(0, 0)):
    return ops.pool(x, combine, sizes=(2,), pads=(pads,), **WINDOW)


def conv(x, pads=(0, 0)):
    return ops.CONV(x, weight(1, 3, x.shape[1], 2), pads=(pads,), **WINDOW)


def pad_rows(x, value=0):
    return ops.pad(x, [(0, 0), (0, 0), (1, 2)], value)


REWRITES = {
    "constants": (lambda x: x + ops.constant(np.float32(2)) * 3, lambda x: x + 6),
    "two reshapes": (
        lambda x: ops.reshape(ops.reshape(x, (x.size,)), (x.shape[0], 24)),
        lambda x: ops.reshape(x, (x.shape[0], 24)),
    ),
    "a reshape undone": (lambda x: ops.reshape(ops.reshape(x, (x.size,)), x.shape), unchanged),
    "two transposes": (
        lambda x: ops.transpose(ops.transpose(x, (1, 0, 2)), (0, 2, 1)),
        lambda x: ops.transpose(x, (1, 2, 0)),
    ),
    "a transpose of an axis of one": (
        lambda x: ops.transpose(ops.unsqueeze(x, [0]), (1, 2, 0, 3)),
        lambda x: ops.unsqueeze(x, [2]),
    ),
    "a sum of one": (
        lambda x: ops.reduce(ops.unsqueeze(x, [0]), "add", [0], keepdims=False),
        unchanged,
    ),
    "an empty piece": (lambda x: ops.concat([ops.narrow(x, 1, 0, 0), x], 1), unchanged),
    "one index": (
        lambda x: ops.gather(x, [ops.constant([-1])], 1),
        lambda x: ops.narrow(x, 1, 3, 1),
    ),
    "work on a broadcast": (
        lambda x: ops.exp(ops.broadcast_to(x, (5, *x.shape))),
        lambda x: ops.broadcast_to(ops.exp(ops.unsqueeze(x, [0])), (5, *x.shape)),
    ),
    "times one": (lambda x: 1 * x * 1, unchanged),
    "divided by four": (lambda x: x / 4, lambda x: x * 0.25),
    "cubed": (lambda x: ops.power(x, 3), lambda x: x * x * x),
    "to the minus one": (lambda x: ops.power(x, -1), lambda x: 1 / x),
    "a known condition": (lambda x: ops.where(ops.constant(False), -x, x), unchanged),
    "zeros before a conv": (lambda x: conv(pad_rows(x), (1, 0)), lambda x: conv(x, (2, 2))),
    "-inf before a maximum": (
        lambda x: pool(pad_rows(x, -np.inf), "maximum"),
        lambda x: pool(x, "maximum", (1, 2)),
    ),
}


@pytest.mark.parametrize("name", REWRITES)
def test_rewrites(name):
    assert_becomes(*REWRITES[name])


KEPT = {
    "a reversal": lambda x: ops.narrow(x, 1, 3, 4, -1),
    "a real transpose": lambda x: ops.transpose(x, (0, 2, 1)),
    "an index that may be out of range": lambda x: ops.gather(x, [ops.constant([0])], 0),
    "an index that is out of range": lambda x: ops.gather(x, [ops.constant([4])], 1),
    "plus zero, which clears a sign": lambda x: x + 0,
    "times zero, which keeps NaN": lambda x: x * 0,
    "divided by three": lambda x: x / 3,
    "divided by a subnormal": lambda x: x / 2.0**-140,
    "an integer halved": lambda x: ops.cast(x, int32) / 2,
    "an integer's lowest bit": lambda x: ops.bit_and(ops.cast(x, int32), 1),
    "a high power": lambda x: ops.power(x, 5),
    "a cast there and back": lambda x: ops.cast(ops.cast(x, bool_), x.dtype),
    "zeros before a maximum": lambda x: pool(pad_rows(x), "maximum"),
    "ones before a conv": lambda x: conv(pad_rows(x, 1)),
    "padded channels": lambda x: conv(ops.pad(x, [(0, 0), (1, 0), (1, 1)])),
    "zeros of either sign": lambda x: [pad_rows(x, 0.0), pad_rows(x, -0.0)],
}


@pytest.mark.parametrize("name", KEPT)
def test_what_must_stay(name):
    assert_becomes(KEPT[name], KEPT[name])


@pytest.mark.parametrize("exponent", [-1, 0, 0.5, 1, 2])
def test_small_powers_keep_their_special_cases(exponent):
    x = np.array([-np.inf, -2, -0.0, 0, 4, np.inf, np.nan], np.float32)
    graph = graph_of(lambda x: ops.power(x, exponent), x=x.shape)
    before, after = (ops.interpret(g, {"x": x})["y"] for g in (graph, passes.simplify(graph)))
    assert list(map(repr, after)) == list(map(repr, before))


def test_requirements_outlive_the_nodes_that_had_them():
    graph = graph_of(lambda x: ops.reshape(ops.reshape(x, (2, 3)), x.shape), x=("n",))
    assert "n == 6" in map(str, passes.simplify(graph).requirements)


def test_the_same_work_is_done_once():
    graph = passes.simplify(graph_of(lambda x: ops.exp(x) + ops.exp(x), x=(3,)))
    assert [node.op.name for node in graph.nodes] == ["input", "exp", "add"]


def test_a_new_node_keeps_the_origin_of_the_old():
    graph = graph_of(lambda x: ops.power(x, 2), x=(3,))
    graph.outputs["y"].origin = "Pow 'square'"
    assert passes.simplify(graph).outputs["y"].origin == "Pow 'square'"


def test_a_rule_says_why_it_declined(caplog):
    with caplog.at_level(logging.DEBUG, "tensorkiln"):
        passes.simplify(graph_of(lambda x: x / 3, x=(3,)))
    assert "the reciprocal is not exact" in caplog.text


def test_large_weights_are_joined_at_compile_time():
    pieces = [random(1200, 1200, seed=seed) for seed in range(3)]
    graph = graph_of(lambda: ops.concat([ops.constant(piece) * 2 for piece in pieces], 1))
    (joined,) = passes.simplify(graph).nodes
    assert_close(joined.attrs["value"], 2 * np.concatenate(pieces, 1))


@pytest.mark.parametrize("other", [unchanged, ops.neg])
def test_a_constant_is_not_doubled_without_limit(other):
    x = ops.constant([1], int64)
    for _ in range(50):
        x = ops.concat([x, other(x)], 0)
    nodes = passes.simplify(graph_of(lambda: x)).nodes
    assert max(node.size for node in nodes if node.op is ops.CONSTANT) <= 1 << 22


def test_a_merged_node_keeps_the_origins_of_all_that_it_replaces():
    def twice(x):
        first, second = ops.exp(x), ops.exp(x)
        first.origin, second.origin = "Exp 'a'", "Exp 'b'"
        return first + second

    [merged] = (
        node for node in passes.simplify(graph_of(twice, x=(3,))).nodes if node.op.name == "exp"
    )
    assert set(merged.origins) == {"Exp 'a'", "Exp 'b'"}
