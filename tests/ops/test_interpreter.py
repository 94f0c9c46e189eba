"""The oracle itself, on examples that were worked by hand."""

import numpy as np
import pytest
from harness import graph_of

from tensorkiln import InputError, ops
from tensorkiln.dtypes import float32, int8, int32

NAN, INF = np.nan, np.inf


def evaluate(function, values, dtype=float32):
    x = np.array(values, dtype)
    return ops.interpret(graph_of(function, x=(dtype, *x.shape)), {"x": x})["y"]


def window(stride=1, dilation=1, pads=(0, 0)):
    return {"strides": (stride,), "dilations": (dilation,), "pads": (pads,)}


def conv(x, weights, groups=1, **options):
    return ops.conv(x, ops.constant(weights, x.dtype), groups=groups, **window(**options))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: x / 2, [7, -7], [3, -3]),
        (lambda x: 7 / x, [0, -1], [0, -7]),
        (lambda x: x / -1, [-(2**31)], [-(2**31)]),
        (lambda x: ops.mod(x, -3), [7, -7], [-2, -1]),
        (lambda x: ops.rem(x, -3), [7, -7], [1, -1]),
        (lambda x: ops.power(x, -3), [2, 1, -1], [0, 1, -1]),
        (lambda x: ops.shift_right(x, 40), [5, -5], [0, -1]),
    ],
)
def test_integers(function, x, expected):
    assert evaluate(function, x, int32).tolist() == expected


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: ops.cast(x, int8), [-1.9, 300, -INF, NAN], [-1, 127, -128, 0]),
        (lambda x: ops.maximum(x, 0), [NAN, -1], [NAN, 0]),
        (lambda x: ops.rint(x), [0.5, 1.5], [0, 2]),
        (lambda x: ops.narrow(x, 0, 4, 3, -2), [0, 1, 2, 3, 4], [4, 2, 0]),
        (lambda x: ops.pad(x, [(1, 2)], 9), [1], [9, 1, 9, 9]),
        (lambda x: ops.gather(x, [ops.constant([-1, 0])], 1), [[1, 2, 3]], [[3, 1]]),
        (lambda x: ops.reduce(x, "maximum", [0]), [], [-INF]),
        (lambda x: ops.reduce(x, "add", [0]), [2**30, 1, -(2**30)], [1]),
        (lambda x: ops.scan(x, "mul", 0), [2, 3, 4], [2, 6, 24]),
        (lambda x: ops.softmax(x, 0), [1000, -INF, 1000], [0.5, 0, 0.5]),
        (lambda x: ops.arg_extreme(x, "maximum", 0, last=True), [3, 1, 3], [2]),
        (lambda x: ops.standardize(x, [0], 0)[0], [10, 14], [-1, 1]),
        (lambda x: conv(x, [[[1, 10]]], pads=(1, 0)), [[[1, 2, 3]]], [[[10, 21, 32]]]),
        (lambda x: conv(x, [[[1, 10]]], stride=2, dilation=2), [[[1, 2, 3, 4, 5]]], [[[31, 53]]]),
        (
            lambda x: conv(x, [[[1]], [[2]], [[3]], [[4]]], 2),
            [[[1], [5]]],
            [[[1], [2], [15], [20]]],
        ),
        (
            lambda x: ops.pool(x, "maximum", sizes=(2,), **window(2, pads=(1, 0))),
            [[[-1, -3, -2]]],
            [[[-1, -2]]],
        ),
    ],
)
def test_floats(function, x, expected):
    np.testing.assert_array_equal(evaluate(function, x), expected)


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(InputError, match="gather: index -3 is out of range"):
        evaluate(lambda x: ops.gather(x, [ops.cast(x, int32)]), [0, -3])
