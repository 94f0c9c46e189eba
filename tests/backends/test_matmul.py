import numpy as np
import pytest
from harness import (
    EDGE_SIZES,
    SCHEDULES,
    assert_matches_at,
    assert_matches_interpreter,
    build,
    random,
    weight,
)

from tensorkiln import ops
from tensorkiln.dtypes import float64, int8, int32, int64, uint8


def multiply(a, b):
    return ops.matmul(a, b)


@pytest.fixture(scope="module", params=SCHEDULES)
def any_matmul(request):
    return build(multiply, SCHEDULES[request.param], a=("rows", "depth"), b=("depth", "columns"))


def test_every_remainder_of_a_tile(any_matmul):
    assert_matches_at(any_matmul, rows=range(15), depth=[5], columns=[1, 33, 131])
    assert_matches_at(any_matmul, rows=[1, 7], depth=EDGE_SIZES, columns=[9])
    assert_matches_at(any_matmul, rows=[1, 7], depth=[3], columns=[*EDGE_SIZES, 31, 32, 64, 65])


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 4099, 70), (13, 2053, 35), (1009, 9, 17), (2, 11, 1031), (263, 521, 257)],
)
def test_sizes_that_take_several_blocks(any_matmul, rows, depth, columns):
    assert_matches_at(any_matmul, rows=[rows], depth=[depth], columns=[columns])


@pytest.mark.parametrize("depth", [1932, 1933, 8192, 11008, 14336])
def test_sums_as_long_as_a_language_models(any_matmul, depth):
    ones = {"a": np.ones((16, depth), np.float32), "b": np.ones((depth, 64), np.float32)}
    np.testing.assert_array_equal(any_matmul.run(**ones)["y"], np.full((16, 64), depth))


def test_nan_and_infinity_stay_in_their_own_rows_and_columns(any_matmul):
    a, b = random(7, 9), random(9, 19)
    a[6, 8], b[0, 18] = np.nan, np.inf
    assert_matches_interpreter(any_matmul, a=a, b=b)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), (40, 17), (1100, 150)])
def test_packed_weights(shape):
    model = build(lambda x: ops.matmul(x, weight(*shape)), x=("batch", "rows", shape[0]))
    assert_matches_at(model, batch=[0, 1, 3], rows=[0, 1, 7, 67])


@pytest.mark.parametrize("dtype", [float64, int64, int32, int8, uint8], ids=str)
def test_other_dtypes(dtype):
    model = build(multiply, a=(dtype, "rows", "depth"), b=(dtype, "depth", "columns"))
    assert_matches_at(model, rows=[1, 7], depth=[0, 9, 1201], columns=[1, 3, 8, 37])


def test_batches_broadcast_at_run_time():
    model = build(multiply, a=("i", 1, "rows", 5), b=("j", 3, 5, "columns"))
    for i, j in [(2, 2), (1, 4), (4, 1), (0, 1), (1, 0)]:
        assert_matches_at(model, i=[i], j=[j], rows=[1, 7], columns=[0, 1, 17])


@pytest.mark.parametrize(("a", "b"), [(("k",), ("k",)), (("k",), (3, "k", 9)), ((3, "k"), ("k",))])
def test_vectors(a, b):
    assert_matches_at(build(multiply, a=a, b=b), k=[0, 1, 17])


def test_transposed_operands():
    def product(a, b):
        return ops.matmul(ops.transpose(a, (1, 0)), ops.transpose(b, (1, 0)))

    model = build(product, a=("depth", "rows"), b=("columns", "depth"))
    assert_matches_at(model, rows=[1, 9], depth=[1, 9], columns=[1, 9, 33])


def split_heads(y):
    return ops.transpose(ops.reshape(y, (*y.shape[:2], 4, 6)), (0, 2, 1, 3)) * 0.3


EPILOGUES = {
    "bias and gelu": lambda y: ops.gelu(y + weight(24)),
    "split heads": split_heads,
    "transposed": lambda y: ops.transpose(y, (2, 0, 1)) + weight(24, 1, 1),
    "flattened": lambda y: ops.reshape(y, (y.size,)) + 1,
    "regrouped across rows": lambda y: ops.reshape(y, (3, y.size // 3)) + weight(3, 1),
    "compared": lambda y: ops.less(y, 1e-3),
    "widened": lambda y: ops.cast(ops.less(y, 1e-3), float64),
    "used twice": lambda y: (ops.tanh(y), y + 1),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(name):
    model = build(lambda x: EPILOGUES[name](ops.matmul(x, weight(5, 24))), x=("batch", "rows", 5))
    assert_matches_at(model, batch=[0, 1, 3], rows=[1, 7, 67])


@pytest.mark.parametrize("columns", [1, 4])
def test_many_rows_and_few_columns(columns):
    model = build(lambda x: ops.matmul(x, weight(70, columns)) + 1, x=("n", "rows", 70))
    assert_matches_at(model, n=[0, 3], rows=[1, 700])
