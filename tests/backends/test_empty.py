"""Sizes that are known to be 0 at compile time. The other files cover those found at run time."""

import pytest
from harness import assert_matches_at, build, weight

from tensorkiln import ops

WINDOW = {"strides": (1,), "dilations": (1,), "pads": ((1, 1),)}

FUNCTIONS = {
    "regrouped": lambda x: ops.reshape(ops.transpose(x, (2, 0, 1)), x.shape) + 1,
    "padded": lambda x: ops.pad(ops.reshape(x, (x.size,)), [(1, 2)], 5),
    "reduced": lambda x: [ops.reduce(x, "maximum", axes) for axes in ([1], [0, 2], [0, 1, 2])],
    "scanned": lambda x: ops.scan(x, "add", 1),
    "multiplied": lambda x: ops.matmul(x, ops.transpose(x, (0, 2, 1))),
    "attended": lambda x: ops.matmul(ops.softmax(ops.matmul(x, ops.transpose(x, (0, 2, 1))), 2), x),
    "convolved": lambda x: ops.conv(x, weight(4, x.shape[1], 2), **WINDOW),
    "pooled": lambda x: ops.pool(x, "add", sizes=(2,), **WINDOW),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_axis_of_fixed_size_zero(name):
    def each(**inputs):
        results = [FUNCTIONS[name](x) for x in inputs.values()]
        return [y for ys in results for y in (ys if isinstance(ys, list) else [ys])]

    assert_matches_at(build(each, a=(0, 3, "n"), b=(2, 0, "n"), c=("n", 3, 0)), n=[0, 1, 9])


def test_attention_to_no_keys_gives_zeros():
    def attend(q, k, v):
        return ops.matmul(ops.softmax(ops.matmul(q, k), -1), v)

    assert_matches_at(build(attend, q=(2, 3, 4), k=(2, 4, 0), v=(2, 0, 5)))
    assert_matches_at(build(attend, q=(2, 3, 0), k=(2, 0, 4), v=(2, 4, 5)))
