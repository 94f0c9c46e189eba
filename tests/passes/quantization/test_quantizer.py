"""The graphs that quantizing gives, which later passes recognise."""

import numpy as np
import pytest
from harness import assert_matches_at, compiled, graph_of, random, random_inputs, weight

from tensorkiln import ops
from tensorkiln.dtypes import bool_, float16, float32, int16, int64
from tensorkiln.graph import verify
from tensorkiln.passes import quantization

# About twice what rounding standard normal weights to each format should give.
ERRORS = {
    "float16": 4e-4,
    "bfloat16": 4e-3,
    "w8a8": 0.012,
    "w4a8": 0.1,
    "int8-weights": 0.015,
    "int4-weights": 0.16,
    "int8": 0.015,
}
WINDOW = {"strides": (1, 2), "dilations": (1, 1), "pads": ((1, 1), (1, 1))}


def quantized(graph, mode, peak=5.0):
    graph = quantization.fold_weights(graph)
    activations = quantization.quantizable_activations(graph) if mode == "int8" else []
    result = quantization.quantize(graph, mode, dict.fromkeys(activations, peak))
    verify(result)
    return result


def spelled(node):
    if node.op is ops.BROADCAST or ops.uniform_value(node) is not None:
        return spelled(node.inputs[0]) if node.inputs else "k"
    if node.op is ops.CONSTANT:
        return str(node.type)
    name = str(node.dtype) if node.op is ops.CAST else node.op.name
    return f"{name}({', '.join(map(spelled, node.inputs))})" if node.inputs else node.attrs["name"]


def stored_dtypes(graph):
    constants = (node for node in graph.all_nodes() if node.op is ops.CONSTANT)
    return {str(node.dtype) for node in constants if node.size >= 512}


def relative_error(graph, original, **inputs):
    actual, expected = (ops.interpret(x, inputs)["y"] for x in (graph, original))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def dense(weights, mode, **options):
    graph = graph_of(lambda x: ops.matmul(x, ops.constant(weights)), x=("n", len(weights)))
    return quantized(graph, mode, **options)


@pytest.mark.parametrize(
    ("mode", "spelling"),
    [
        ("float16", "matmul(x, decode(float16[64, 20]))"),
        ("bfloat16", "matmul(x, decode(bfloat16[64, 20]))"),
        ("int8-weights", "mul(matmul(x, decode(int8[64, 20])), float32[1, 20])"),
        ("int4-weights", "matmul(x, decode(uint8[32, 20], float32[2, 20]))"),
        ("w8a8", "matmul(round_blocks(x), decode(uint8[64, 20], bfloat16[2, 20]))"),
        ("w4a8", "matmul(round_blocks(x), decode(uint8[32, 20], bfloat16[2, 20]))"),
        (
            "int8",
            "mul(float32(matmul(int32(int16(minimum(maximum(rint(mul(x, k)), k), k))), "
            "decode(int8[64, 20]))), float32[1, 20])",
        ),
    ],
)
def test_a_products_spelling(mode, spelling):
    graph = dense(random(64, 20), mode)
    assert spelled(graph.outputs["y"]) == spelling
    assert_matches_at(compiled(graph), n=[0, 1, 7])


def transposed(x):
    return ops.matmul(x, ops.transpose(weight(24, 64), [1, 0]))


CASES = {
    "transposed": (transposed, (2, "n", 64)),
    "batched": (lambda x: ops.matmul(x, weight(2, 32, 24)), (2, "n", 32)),
    "conv": (lambda x: ops.conv(x, weight(16, 8, 3, 3), **WINDOW), ("n", 8, 5, 6)),
    "grouped": (lambda x: ops.conv(x, weight(16, 8, 3, 3), groups=2, **WINDOW), ("n", 16, 5, 6)),
    "table": (lambda x: ops.gather(weight(512, 32), [x]), (int64, "n", 3)),
}


@pytest.mark.parametrize("mode", ERRORS)
@pytest.mark.parametrize("case", CASES)
def test_results_stay_close(case, mode):
    function, shape = CASES[case]
    original = graph_of(function, x=shape)
    graph = quantized(original, mode)
    assert 0 < relative_error(graph, original, **random_inputs(original, n=9)) < ERRORS[mode]
    assert quantization.weight_bytes(graph) <= quantization.weight_bytes(original) / 2


def test_rounded_activations_are_padded_to_whole_blocks():
    matrix = random(48, 30)
    graph, x = dense(matrix, "w8a8"), random(5, 48)
    assert_matches_at(compiled(graph), n=[5])
    assert np.abs(ops.interpret(graph, {"x": x})["y"] - x @ matrix).max() < 0.2


def test_int4_needs_whole_blocks():
    assert stored_dtypes(dense(random(48, 30), "int4-weights")) == {"int8"}


@pytest.mark.parametrize("mode", ERRORS)
def test_small_depthwise_and_infinite_weights_stay(mode):
    masked = np.where(random(40, 40) > 2, -np.inf, random(40, 40))
    graph = graph_of(
        lambda x, image: [
            ops.matmul(x, weight(40, 20)),
            ops.matmul(x, ops.constant(masked)) + weight(100, 40),
            ops.conv(image, weight(128, 1, 3, 3), groups=128, **WINDOW),
        ],
        x=(100, 40),
        image=(1, 128, 4, 4),
    )
    assert {node.dtype for node in quantized(graph, mode).nodes} == {float32}


def test_a_weight_that_would_overflow_stays():
    assert stored_dtypes(dense(random(64, 20) * 1e5, "float16")) == {"float32"}


def test_a_weight_that_is_stored_as_halves_is_quantized_too():
    halves = ops.cast(weight(64, 20, dtype=float16), float32)
    graph = graph_of(lambda x: ops.matmul(x, halves), x=("n", 64))
    weights = quantized(graph, "int4-weights").outputs["y"].inputs[1]
    assert weights.attrs["encoding"] == ops.Encoding("int4", block=32)


@pytest.mark.parametrize(
    ("mode", "row_bytes"),
    [("float16", 64), ("int8-weights", 32 + 4), ("int4-weights", 32 + 4), ("w4a8", 32 + 2)],
)
def test_a_table_that_is_also_a_products_weight_is_stored_once(mode, row_bytes):
    table = weight(512, 32)
    graph = graph_of(
        lambda x: ops.matmul(ops.gather(table, [x]), ops.transpose(table, [1, 0])), x=(int64, "n")
    )
    assert quantization.weight_bytes(quantized(graph, mode)) == 512 * row_bytes


@pytest.mark.parametrize("mode", ["float16", "int8"])
def test_weights_in_nested_bodies_are_quantized(mode):
    def model(x, flag):
        def trip(_, state):
            return ops.branch(flag, lambda: [ops.matmul(state[0], weight(32, 32))], lambda: state)

        return ops.loop(trip, [x], limit=2)[0]

    original = graph_of(model, x=("n", 32), flag=(bool_,))
    graph = quantized(original, mode)
    assert stored_dtypes(graph) == {mode}
    assert relative_error(graph, original, x=random(5, 32), flag=np.array(True)) < ERRORS[mode]
    assert_matches_at(compiled(graph), n=[3])


def test_an_activation_is_rounded_once_for_all_of_its_products():
    heavy = ops.constant(np.ones((1024, 2), float32))
    graph = graph_of(lambda x: [ops.matmul(x, w) for w in (heavy, weight(1024, 3))], x=(1, 1024))
    assert [node.dtype for node in quantized(graph, "int8").nodes].count(int16) == 1


@pytest.mark.parametrize("depth", [1024, 100_000])
def test_the_worst_input_saturates_and_does_not_overflow(depth):
    signs = np.sign(random(depth, 1))
    graph = dense(signs, "int8", peak=1.0)
    (y,) = ops.interpret(graph, {"x": np.concatenate([signs.T, -signs.T]) * 1e9}).values()
    assert 0.99 * depth <= y[0, 0] == -y[1, 0] <= 4.01 * depth


@pytest.mark.parametrize(("depth", "peak"), [(200_000, 1.0), (1024, 0.0)])
def test_an_activation_with_no_usable_range_stays_float(depth, peak):
    graph = dense(np.ones((depth, 1), float32), "int8", peak=peak)
    assert spelled(graph.outputs["y"]) == f"mul(matmul(x, decode(int8[{depth}, 1])), k)"
