import numpy as np
import pytest
from harness import HOST, assert_close, graph_of, random, random_inputs

from tensorkiln import Executable, InputError, ops
from tensorkiln.compiler import compile_graph, fused_graph
from tensorkiln.dtypes import int64

INPUTS = {"a": (6, 6), "b": (6, 6), "i": (int64, 3)}
OVERWRITES = {"y0": "a", "y1": "b"}


def executable_of(graph, overwrites=OVERWRITES):
    return Executable(compile_graph(graph, HOST, verify=True, overwrites=overwrites), 2)


def full_sized_kernels(function, overwrites):
    groups = fused_graph(graph_of(function, **INPUTS), HOST, overwrites=overwrites).groups
    return [group.root.op.name for group in groups if group.root.size == 36]


def rows(x, i):
    return ops.gather(x, [i])


def test_a_chain_of_scatters_copies_nothing():
    def write(a, b, i):
        a = ops.scatter(a, [i], rows(a, i) + 1)
        flat = ops.scatter(ops.reshape(a, (36,)), [i], ops.constant(np.float32(2)))
        return [ops.reshape(flat, (6, 6))]

    assert full_sized_kernels(write, {"y0": "a"}) == ["scatter", "scatter"]


def test_a_scatter_updates_an_intermediate_in_place():
    def write(a, b, i):
        return [ops.scatter(ops.scatter(a, [i], rows(b, i)), [i], rows(b, i), combine="add")]

    assert full_sized_kernels(write, {}) == ["copy", "scatter", "scatter"]


def test_readers_of_the_old_value_go_first():
    assert full_sized_kernels(lambda a, b, i: (a + 1, a * b), {"y0": "a"}) == ["mul", "add"]


def test_a_bad_index_leaves_the_inputs_whole():
    graph = graph_of(lambda a, b, i: (a + 1, ops.scatter(b, [i], rows(a, i * 0))), **INPUTS)
    a, b = random(6, 6), random(6, 6, seed=1)
    with pytest.raises(InputError, match="Index 6 is out of range"):
        executable_of(graph).run({"a": a, "b": b, "i": np.array([1, 6, 2])})
    assert np.array_equal([a, b], [random(6, 6), random(6, 6, seed=1)])


STEPS = (
    lambda x, y, i: x,
    lambda x, y, i: x * 0.5 + y,
    lambda x, y, i: ops.transpose(x, (1, 0)),
    lambda x, y, i: ops.matmul(x, y) * 0.1 + x,
    lambda x, y, i: x - ops.reduce(y, "maximum", [1]),
    lambda x, y, i: ops.scatter(x, [i], rows(y, i)),
    lambda x, y, i: ops.scatter(x, [i], rows(x, 2 - i) + 1),
    lambda x, y, i: ops.scatter(x, [i], ops.gather(y, [i], 1), axis=1, combine="add"),
)


@pytest.mark.parametrize("seed", range(40))
def test_random_updates_give_what_copies_would(seed):
    choose = np.random.default_rng(seed).choice

    def update(a, b, i):
        values = [a, b]
        for _ in range(choose(6)):
            values.append(choose(STEPS)(choose(values), choose(values), i))
        return choose(values), values[-1], choose(values)

    graph = graph_of(update, **INPUTS)
    inputs = random_inputs(graph) | {"i": np.array([2, 0, 2])}
    expected = {name: y.copy() for name, y in ops.interpret(graph, inputs).items()}
    outputs = executable_of(graph).run(inputs)
    assert outputs["y0"] is inputs["a"] and outputs["y1"] is inputs["b"]
    for name, array in expected.items():
        assert_close(outputs[name], array, name)


@pytest.mark.parametrize("seed", range(16))
def test_random_updates_of_a_loops_state_and_of_buffers_that_a_run_shares(seed):
    def update(a, b, i):
        choose, values = np.random.default_rng(seed).choice, [a, b]
        for _ in range(choose(5)):
            values.append(choose(STEPS)(choose(values), choose(values), i))
        return [choose(values), values[-1]]

    def repeated(a, b, i):
        state = ops.loop(lambda _, state: update(*state, i), [a, b], limit=2)
        return dict(zip("abcd", (*update(a, b, i), *state), strict=True))

    graph = graph_of(
        repeated if seed % 2 else lambda **x: dict(zip("ab", update(**x), strict=True)), **INPUTS
    )
    inputs = random_inputs(graph) | {"i": np.array([2, 0, 2])}
    expected = {name: y.copy() for name, y in ops.interpret(graph, inputs).items()}
    outputs = executable_of(graph, {}).run(inputs, out={name: inputs[name] for name in "ab"})
    for name, array in expected.items():
        assert_close(outputs[name], array, name)


def test_a_loop_copies_no_state_that_it_passes_on_or_scatters_into():
    def looping(a, b, i):
        def body(_, state):
            return [state[0], ops.scatter(state[1], [i], rows(state[0], i), combine="add")]

        return ops.loop(body, [a, b], limit=3)

    [body] = fused_graph(graph_of(looping, **INPUTS), HOST, verify=True).bodies.values()
    assert [group.root.op.name for group in body.groups] == ["scatter"]


def test_a_sum_is_written_over_its_residual():
    def residual(a, b, i):
        x = ops.matmul(a, b)
        return ops.matmul(ops.matmul(ops.matmul(x, b), b) + x, b)

    fused = fused_graph(graph_of(residual, **INPUTS), HOST, verify=True)
    assert [(x.op.name, y.op.name) for x, y in fused.aliases.items()] == [("add", "packing_matmul")]
