"""Each rule is checked against central differences in float64, along random directions."""

import numpy as np
import pytest
from harness import (
    HOST,
    assert_matches_interpreter,
    compiled,
    graph_of,
    random,
    random_inputs,
)

import tensorkiln as kiln
from tensorkiln import dtypes, ops, passes
from tensorkiln.compiler.pipeline import fused_graph
from tensorkiln.dtypes import float64
from tensorkiln.formats.vocabulary import OPERATORS
from tensorkiln.graph import Graph
from tensorkiln.ops.gradients import detach, gradients
from tensorkiln.ops.gradients.reverse import RULES

STEP = 1e-6


def with_gradients(graph, seed=None):
    """The graph's one output, and its gradient for each input that has one."""
    (y,) = graph.outputs.values()
    inputs = [node for node in graph.nodes if node.op is ops.INPUT]
    seed = ops.constant(1, y.dtype) if seed is None else seed
    found = zip(inputs, gradients([y], [seed], inputs), strict=True)
    return Graph.of(graph.inputs, {"y": y} | {f"d{x.attrs['name']}": g for x, g in found if g})


def weighted_sum(y):
    """Each element counts differently, so that a gradient in the wrong place shows."""
    weights = ops.sin(ops.cast(ops.reshape(ops.iota(y.size), y.shape), y.dtype) + 1)
    return ops.reduce(y * weights, "add", range(y.rank), keepdims=False)


def check(function, sizes=({},), *, compile=False, prepare=lambda x: x, **shapes):
    described = {name: (float64, *shape) for name, shape in shapes.items()}
    forward = graph_of(lambda **inputs: weighted_sum(function(**inputs)), **described)
    backward = with_gradients(forward)
    model = compiled(backward) if compile else None
    for each in sizes:
        inputs = {name: prepare(x) for name, x in random_inputs(forward, **each).items()}
        results = ops.interpret(backward, inputs)
        for name, x in inputs.items():
            assert results[f"d{name}"].shape == x.shape
            for seed in (11, 12):
                way = random(*x.shape, dtype=float64, seed=seed)
                high, low = (
                    ops.interpret(forward, inputs | {name: x + step * way})["y"]
                    for step in (STEP, -STEP)
                )
                slope = (results[f"d{name}"] * way).sum()
                assert slope == pytest.approx((high - low) / (2 * STEP), rel=1e-6, abs=1e-7), name
        if model:
            assert_matches_interpreter(model, **inputs)


def gradient_at(function, x):
    x = np.array(x, np.float32)
    return ops.interpret(with_gradients(graph_of(function, x=x.shape)), {"x": x})["dx"].tolist()


UNARY = [
    "neg",
    "absolute",
    "floor",
    "ceil",
    "rint",
    "exp",
    "expm1",
    "sin",
    "cos",
    "atan",
    "tanh",
    "erf",
    "sigmoid",
    "gelu",
]


@pytest.mark.parametrize("name", UNARY)
def test_unary_functions(name):
    check(lambda x: getattr(ops, name)(x), x=(3, 5))


@pytest.mark.parametrize("name", ["sqrt", "log", "log1p"])
def test_functions_of_positive_numbers(name):
    check(lambda x: getattr(ops, name)(x * x + 0.5), x=(3, 5))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "mod", "rem", "maximum", "minimum"])
def test_binary_functions_broadcast(name):
    check(lambda a, b: getattr(ops, name)(a, b), a=(4, 1, 5), b=(3, 1))


def test_powers():
    check(lambda a, b: ops.power(a * a + 0.5, b), a=(7,), b=(7,))
    check(lambda x: ops.power(x, 3) + ops.power(x, 0) + ops.power(x, 1), x=(7,))
    assert gradient_at(lambda x: ops.power(x, 0) + ops.power(0, x), [0]) == [0]


def test_where_and_a_node_that_is_used_twice():
    check(lambda a, b: ops.where(ops.less(a, b), a * a, b) + a, a=(9,), b=(9,))


def test_a_sigmoid_that_overflows_has_a_gradient():
    assert gradient_at(ops.sigmoid, [-200, 0, 200]) == [0, 0.25, 0]


def test_a_symbolic_size_that_may_stretch():
    sizes = [{"n": n, "m": m} for n, m in [(1, 4), (4, 1), (3, 3), (0, 1), (0, 0)]]
    check(lambda a, b: a * b, sizes, compile=True, a=("n", 2), b=("m", 2))


@pytest.mark.parametrize(
    ("start", "count", "step"), [(1, 3, 1), (1, 3, 3), (7, 8, -1), (6, 3, -2), (5, 1, 9), (2, 0, 2)]
)
def test_slices(start, count, step):
    check(lambda x: ops.narrow(x, 1, start, count, step), x=(2, 8, 3))


def test_movement_with_symbolic_sizes():
    def function(a, b):
        joined = ops.concat([a, ops.pad(b, [(1, 2), (0, 0)], 7), a], 0)
        odd = ops.narrow(joined, 0, 1, joined.shape[0] // 2, 2)
        return ops.transpose(ops.reshape(ops.flip(odd, 0), (odd.shape[0], 2, 3)), (2, 0, 1))

    check(function, [{"n": 0, "m": 2}, {"n": 3, "m": 1}], compile=True, a=("n", 6), b=("m", 6))


COMBINERS = ["add", "mul", "maximum", "minimum"]
ROWS, COLUMNS = ops.constant([[0, 2, 0], [-1, 0, 1]]), ops.constant([[1, 0, 1], [0, 1, 3]])


def with_zeros(x):
    return np.where(np.abs(x) < 0.4, 0, x)


@pytest.mark.parametrize("combine", COMBINERS)
def test_whatever_combines(combine):
    options = {"prepare": with_zeros} if combine == "mul" else {}
    window = {"sizes": (2,), "strides": (1,), "dilations": (2,), "pads": ((1, 0),)}
    check(lambda x: ops.reduce(x, combine, [0, 2]), x=(2, 9, 2), **options)
    check(lambda x: ops.scan(x, combine, 1), x=(4, 5, 2), **options)
    check(lambda x: ops.pool(x, combine, **window), x=(2, 2, 7), **options)
    check(
        lambda x, u: ops.scatter(x, [ROWS, COLUMNS], u, 1, combine),
        x=(2, 3, 4, 2),
        u=(2, 2, 3, 2),
        **options,
    )


def test_ties_share_a_gradient_except_in_a_pool():
    assert gradient_at(lambda x: ops.reduce(x, "maximum", [0]), [3, 1, 3]) == [0.5, 0, 0.5]
    assert gradient_at(lambda x: ops.maximum(x, 1), [0, 1, 2]) == [0, 0.5, 1]
    window = {"sizes": (2,), "strides": (2,), "dilations": (1,), "pads": ((1, 1),)}
    x = [[[-np.inf, 5, 5, 0]]]
    assert gradient_at(lambda x: ops.pool(x, "maximum", **window), x) == [[[1, 1, 0, 1]]]


def test_gather_and_scatter_with_repeated_indices():
    check(lambda x: ops.gather(x, [ROWS, COLUMNS], 1), compile=True, x=(2, 3, 4, 2))
    check(lambda x, u: ops.scatter(x, [ROWS, COLUMNS], u, 1), x=(2, 3, 4, 2), u=(2, 2, 3, 2))
    check(lambda x, u: ops.scatter(x, [ROWS], u), compile=True, x=(3, 4), u=(2, 3, 1))


@pytest.mark.parametrize(
    ("a", "b"),
    [((3, 4), (4, 5)), ((2, 3, 4), (4, 5)), ((2, 1, 3, 4), (5, 4, 2)), ((4,), (2, 4, 3))],
)
def test_matmul(a, b):
    check(ops.matmul, a=a, b=b)
    check(lambda a, b: ops.matmul(a, ops.swap_last(b)), a=a, b=(*b[:-2], b[-1], b[-2]))


def test_softmax_and_a_norm():
    check(lambda x: ops.softmax(x, 0) + ops.standardize(x, [1], 1e-5)[0], x=(3, 6))


def test_attention():
    def function(q, k, bias):
        weights = ops.softmax(ops.tanh(ops.matmul(q, ops.swap_last(k)) * 0.5) + bias, -1)
        graph = passes.recognize_attention(Graph.of([], {"y": ops.matmul(weights, k)}))
        assert graph.outputs["y"].op is ops.ATTENTION
        return graph.outputs["y"]

    check(function, q=(2, 3, 4), k=(2, 5, 4), bias=(3, 5))


def random_window(seed):
    generator = np.random.default_rng(seed)
    rank = 1 + seed % 3
    sizes, strides, dilations = (tuple(generator.integers(1, n, rank).tolist()) for n in (4, 4, 3))
    pads = tuple(map(tuple, generator.integers(0, 3, (rank, 2)).tolist()))
    image = tuple(generator.integers(5, 9, rank).tolist())
    return image, sizes, {"strides": strides, "dilations": dilations, "pads": pads}


@pytest.mark.parametrize("seed", range(24))
def test_convolutions(seed):
    image, kernel, attrs = random_window(seed)
    groups, outputs, inputs = [(1, 3, 2), (2, 2, 3), (3, 1, 1), (2, 2, 1)][seed % 4]
    check(
        lambda x, w: ops.conv(x, w, groups=groups, **attrs),
        compile=seed < 4,
        x=(2, groups * inputs, *image),
        w=(groups * outputs, inputs, *kernel),
    )


@pytest.mark.parametrize("seed", range(24))
def test_pools(seed):
    image, sizes, attrs = random_window(seed)
    attrs |= {"strides": sizes, "dilations": (1,) * len(sizes)} if seed % 4 == 0 else {}

    def function(x):
        peaks = ops.maximum(ops.pool(x, "maximum", sizes=sizes, **attrs), -9)
        return peaks + ops.pool(x, "add", sizes=sizes, **attrs)

    check(function, compile=seed < 2, x=(2, 2, *image))


def test_a_large_window_finds_the_same_first_extreme():
    window = {"sizes": (5, 4), "strides": (2, 3), "dilations": (1, 2), "pads": ((2, 1), (0, 3))}
    check(lambda x: ops.pool(x, "minimum", **window), x=(2, 2, 9, 11))
    x, window = np.zeros((1, 1, 6, 6)), {**window, "dilations": (1, 1), "pads": ((0, 0),) * 2}
    x[0, 0, [1, 1, 2], [2, 3, 0]] = 1
    gradient = gradient_at(lambda x: ops.pool(x, "maximum", **window), x)
    assert np.argwhere(gradient).tolist() == [[0, 0, 1, 2]]


@pytest.mark.parametrize("shape", [("n", 4, 7, 6), ("n", 4, "h", 6)])
def test_windows_with_symbolic_sizes(shape):
    attrs = {"strides": (2, 1), "dilations": (1, 2), "pads": ((1, 1), (2, 1))}

    def function(x, w):
        return ops.pool(ops.conv(x, w, groups=2, **attrs), "maximum", sizes=(3, 3), **attrs)

    sizes = [{"n": 0, "h": 5}, {"n": 1, "h": 6}, {"n": 3, "h": 9}]
    check(function, sizes, compile=True, x=shape, w=(6, 2, 3, 2))


def test_a_convolutions_gradients_are_convolutions():
    attrs = {"strides": (1, 1), "dilations": (1, 1), "pads": ((1, 1), (1, 1))}
    graph = graph_of(lambda x, w: ops.conv(x, w, **attrs), x=(8, 16, 9, 9), w=(32, 16, 3, 3))
    groups = fused_graph(with_gradients(graph), HOST).groups
    anchors = [group.anchor.op.name for group in groups if group.anchor]
    assert [name.removeprefix("planar_") for name in anchors] == ["conv"] * 3


def test_narrow_floats_add_their_gradients_in_float32():
    def function(x):
        half = ops.cast(x, dtypes.float16)
        return ops.cast(ops.concat([half, half], 0), dtypes.float32)

    assert gradient_at(function, [1, 2]) == [2, 2]


def test_any_node_may_be_asked_for():
    x, unused = (ops.graph_input(name, float64, ()) for name in "xu")
    square = x * x
    whole = ops.cast(x, dtypes.int32)
    y = square * x + ops.cast(whole, float64)
    dx, dsquare, *others = gradients([y], [ops.constant(1.0)], [x, square, whole, unused])
    graph = graph_of(lambda x: x, x=(float64,))
    results = ops.interpret(Graph.of(graph.inputs, {"a": dx, "b": dsquare}), {"x": np.array(3.0)})
    assert (results["a"], results["b"], others) == (27, 3, [None, None])


def test_a_long_chain_needs_no_recursion():
    def function(x):
        return sum([x] * 3000, start=x)

    assert gradient_at(function, [1]) == [3001]


def test_detach_stops_or_redirects_a_gradient():
    assert gradient_at(lambda x: detach(x) * x, [3]) == [3]
    assert gradient_at(lambda x: detach(ops.rint(x), 2 * x), [0.3]) == [2]


def test_detach_costs_no_kernel_and_can_be_saved():
    graph = graph_of(lambda x: ops.exp(detach(x + 1, ops.reduce(x, "add", [0]) * x)), x=(5,))
    assert len(fused_graph(graph, HOST).groups) == 1
    x = random(5)
    loaded = kiln.load_buffer(kiln.save_buffer(compiled(graph).executable), recompile=True)
    np.testing.assert_allclose(loaded.run({"x": x})[0], np.exp(x + 1), rtol=1e-6)


def test_a_loop_says_that_it_has_no_gradient():
    graph = graph_of(lambda x: ops.loop(lambda _, state: [state[0] * 2], [x], limit=3)[0], x=(2,))
    with pytest.raises(kiln.UnsupportedError, match="'loop' has no gradient"):
        with_gradients(graph)


def test_every_portable_operator_on_floats_has_a_rule():
    without = {name for name, op in OPERATORS.items() if op not in RULES and op.kind != "source"}
    on_integers = {name for name in without if name.startswith(("bit", "shift", "less", "equal"))}
    opaque = {"if", "loop", "result", "host_call", "launch", "paged_attention"}
    assert without - on_integers == {"argsort", "decode", "find_leaves", "measure", *opaque}
