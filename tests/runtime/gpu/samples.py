import numpy as np
import pytest
from harness import graph_of, weight

from tensorkiln import ops
from tensorkiln.dtypes import int64

on_hardware = pytest.mark.parametrize("kind", ["cuda", "amdgpu"])

LAYER = graph_of(lambda x: ops.tanh(ops.matmul(x, weight(8, 8))), x=("n", 8))
SHAPER = graph_of(
    lambda x, shape: ops.reshape(x, ops.measure(shape)) * 2, x=("n",), shape=(int64, 2)
)


def _lookup(ids, shape):
    """The shape waits for the rows, so it is checked after their kernel has been launched."""
    rows = ops.gather(ops.constant(np.arange(0, 40, 10)), [ids])
    return ops.reshape(rows, ops.measure(shape + ops.minimum(ops.reduce(rows, "minimum", [0]), 0)))


LOOKUP = graph_of(_lookup, ids=(int64, "n"), shape=(int64, 2))


def layer(x):
    return ops.interpret(LAYER, {"x": x})["y"]
