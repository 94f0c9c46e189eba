import numpy as np
import pytest
from harness import build, graph_of

from tensorkiln import dtypes, ops, passes
from tensorkiln.frontend.onnx.operators.quantization import dequantize, quantize


def grid(scale, zero, dtype):
    return ops.constant(scale, dtypes.float32), ops.constant(zero, np.dtype(dtype))


def pooled(x, combine="maximum"):
    """Its first windows are all padding."""
    return ops.pool(x, combine, sizes=(2,), strides=(2,), dilations=(1,), pads=((2, 1),))


MOVES = {
    "nothing": lambda x, _: x,
    "max pool": lambda x, _: pooled(x),
    "concat": lambda x, y: ops.concat([x, ops.flip(y, 2)], 1),
    "upsampling": lambda x, _: ops.repeat(x, 2, 2),
}


def moved(move, dtype, before, after):
    def network(x):
        pieces = dequantize(x, *grid(*before, dtype)), dequantize(x, *grid(0.37, 1, dtype))
        return quantize(move(*pieces), *grid(*after, dtype))

    return network


def all_codes(dtype):
    return np.random.default_rng(0).permutation(256).astype(dtype).reshape(1, 2, 128)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("before", "after"),
    [((0.1, 3), (0.1, 3)), ((0.25, 0), (0.25, 0)), ((0.1, 3), (0.1, 4)), ((0.3, 9), (0.07, 0))],
)
@pytest.mark.parametrize("name", MOVES)
def test_bytes_are_moved_and_every_code_is_as_before(name, before, after, dtype):
    model = build(moved(MOVES[name], dtype, before, after), x=(np.dtype(dtype), 1, 2, 128))
    x = all_codes(dtype)
    np.testing.assert_array_equal(model.run(x=x)[0], ops.interpret(model.graph, {"x": x})["y"])
    graph = passes.quantize_early(passes.simplify(model.graph))
    assert all(x.dtype == dtype for x in graph.nodes if x.op in (ops.POOL, ops.CONCAT))
    if before == after and name != "concat":
        assert {x.dtype for x in graph.nodes} == {np.dtype(dtype)}


@pytest.mark.parametrize(
    ("move", "before", "after"),
    [
        (lambda x, _: pooled(x, "add"), (0.1, 0), (0.1, 0)),
        (MOVES["max pool"], (0.1, 0), (-0.1, 0)),
        (MOVES["max pool"], (np.inf, 0), (0.1, 0)),
    ],
    ids=["a sum", "a negative scale", "an infinite scale"],
)
def test_a_pool_that_would_change_stays_in_floats(move, before, after):
    graph = graph_of(moved(move, "int8", before, after), x=(dtypes.int8, 1, 2, 128))
    nodes = passes.quantize_early(passes.simplify(graph)).nodes
    assert [x.dtype for x in nodes if x.op is ops.POOL] == [dtypes.float32]
