"""Applies a function of loop-IR values to every element of some NumPy arrays."""

import native
import numpy as np

from tensorkiln import loops


def build(function, dtypes, lanes):
    """A loop over `function`, and its result's dtype. An operand with 1 lane stays a scalar."""
    b = loops.Builder("lanewise")
    sources = [b.parameter(f"x{k}", loops.pointer_to(dtype)) for k, dtype in enumerate(dtypes)]
    out, size = b.parameter("out"), b.size_parameter("size")
    with b.range(size, step=max(lanes)) as i:
        operands = [b.load(x, b.lanes(i, count)) for x, count in zip(sources, lanes, strict=True)]
        result = function(*operands)
        b.store(b.pointer(out, result.dtype), b.lanes(i, max(lanes)), result)
    return b.function, result.dtype


def run(function, *arrays, lanes=8, target=None):
    """`lanes` is one count for all operands, or a tuple with one for each."""
    lanes = lanes if isinstance(lanes, tuple) else (lanes,) * len(arrays)
    loop, dtype = build(function, [x.dtype for x in arrays], lanes)
    size = len(arrays[0])
    padded = [np.pad(x, (0, -size % max(lanes)), "edge") for x in arrays]
    out = np.empty(len(padded[0]), dtype)
    native.build(loop, target)(*padded, out, len(out))
    return out[:size]


def combinations(*arrays):
    """Arrays that pair each element of one with each element of the others."""
    return [grid.ravel() for grid in np.meshgrid(*arrays, indexing="ij")]


def assert_identical(actual, expected):
    """Zeros must agree in sign too. NaNs need not."""
    np.testing.assert_array_equal(actual, expected, strict=True)
    if expected.dtype.kind == "f":
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))
