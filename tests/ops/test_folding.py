import numpy as np
import pytest
from harness import graph_of, node_of, random, weight

from tensorkiln import ModelError, ops
from tensorkiln.dtypes import bool_, float32, int8, int32
from tensorkiln.symbolic import Symbol

n = Symbol("n")


def test_constants_fold():
    assert ops.known(ops.fold(ops.constant([1, 2]) + ops.constant([3, 4]))).tolist() == [4, 6]


def test_a_view_of_a_weight_is_not_copied():
    matrix = weight(300, 400)
    assert np.shares_memory(ops.known(ops.fold(ops.transpose(matrix, (1, 0)))), ops.known(matrix))


@pytest.mark.parametrize(
    "node",
    [
        -node_of("x", (3,)),
        -ops.full((2**20, 2**20), 1, float32),
        ops.pad(weight(1), [(0, 2**40)]),
        ops.pad(weight(1), [(0, n)]),
        ops.cast(ops.dims([n]), int8),
        ops.cast(ops.dims([n]), float32),
    ],
    ids=["data", "huge operand", "huge result", "symbolic size", "may wrap", "may round"],
)
def test_what_is_left_for_run_time(node):
    assert ops.fold(node) is node


def test_a_constant_index_out_of_range_is_the_models_fault():
    with pytest.raises(ModelError, match="index 3 is out of range"):
        ops.fold(ops.gather(weight(3), [ops.constant(3)]))


A, B = ops.dims([n, n - 3, 7, 2 * n]), ops.dims([2, n, n, n + 1])
A_BIT, B_BIT = (ops.fold(ops.less(x, y)) for x, y in [(A, B), (B, ops.dims([4] * 4))])

ON_SIZES = [
    *(f(A, B) for f in (ops.add, ops.sub, ops.mul, ops.maximum, ops.minimum)),
    *(f(A, ops.dims([2, 2, n + 1, n + 1])) for f in (ops.div, ops.mod)),
    *(f(B, ops.dims([n + 1, 2, 0, n + 1])) for f in (ops.div, ops.mod, ops.rem)),
    *(f(A, B) for f in (ops.equal, ops.less, ops.less_equal)),
    *(f(A_BIT, B_BIT) for f in (ops.bit_and, ops.bit_or)),
    ops.bit_not(A_BIT),
    ops.neg(A),
    ops.absolute(A),
    ops.where(A_BIT, A, B),
    ops.cast(A, bool_),
    ops.cast(A, int32),
    ops.concat([A, B], 0),
    ops.narrow(A, 0, 3, 2, -2),
    ops.gather(A, [ops.constant([-1, 0])]),
    ops.reduce(A, "mul", [0]),
]


@pytest.mark.parametrize("node", ON_SIZES, ids=lambda node: node.op.name)
def test_folded_sizes_are_right_whatever_the_symbols_are(node):
    folded = ops.fold(node)
    assert not folded.inputs
    graph = graph_of(lambda x: {"folded": folded, "computed": node}, x=("n",))
    for size in range(9):
        results = ops.interpret(graph, {"x": random(size)})
        np.testing.assert_array_equal(results["folded"], results["computed"], f"at {size}")
