"""Casts of the narrow dtypes, once they are spelled in bits, against ml_dtypes and NumPy."""

import numpy as np
import pytest
from harness import build, graph_of

from tensorkiln import dtypes, ops, passes
from tensorkiln.dtypes import float16, float32, float64, int64

bfloat16 = dtypes.named("bfloat16")

FLOATS = sorted(dtypes.NARROW_FLOATS, key=str)
INTEGERS = sorted(dtypes.NARROW_INTEGERS, key=str)

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")


def every_value(dtype):
    return np.arange(1 << dtypes.bit_width(dtype)).astype(dtypes.carrier(dtype)).view(dtype)


def boundaries(dtype):
    """Each value and each tie, also those past the largest value, with both signs."""
    values = every_value(dtype).astype(float64)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    values = np.append(values, [2 * values[-1] - values[-2], 2 * values[-1], 0])
    values.sort()
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    return np.concatenate([points, -points])


def around_boundaries(dtype, source):
    if dtypes.is_float(source):
        info = np.finfo(source)
        extremes = [np.inf, -np.inf, np.nan, info.max, info.min, info.smallest_subnormal]
        points = np.append(boundaries(dtype), extremes).astype(source)
        return np.concatenate([points, *(np.nextafter(points, end) for end in (np.inf, -np.inf))])
    low, high = dtypes.lowest(source), dtypes.highest(source)
    whole = {int(point) + step for point in boundaries(dtype) for step in (-1, 0, 1)}
    return np.array([low, high, *(n for n in whole if low <= n <= high)], source)


def carried_cast(x, dtype):
    graph = passes.legalize_narrow_dtypes(graph_of(lambda x: ops.cast(x, dtype), x=(x.dtype, "n")))
    assert {node.dtype for node in graph.nodes} <= dtypes.NATIVE
    return ops.interpret(graph, {"x": x.view(dtypes.carrier(x.dtype))})["y"].view(dtype)


def assert_same(actual, expected, given):
    """Bit for bit, except that a NaN may become any NaN, or a zero where there is none."""
    assert actual.dtype == expected.dtype
    bits = f"uint{8 * actual.itemsize}"
    exact = ~np.isnan(given.astype(float64))
    np.testing.assert_array_equal(actual.astype(float64), expected.astype(float64))
    exact &= ~np.isnan(expected.astype(float64))
    np.testing.assert_array_equal(actual.view(bits)[exact], expected.view(bits)[exact])


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
@pytest.mark.parametrize("wide", [float32, float64], ids=str)
def test_every_pattern_is_decoded(dtype, wide):
    x = every_value(dtype)
    assert_same(carried_cast(x, wide), x.astype(wide), x)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("source", ["f4", "f8", "i1", "u2", "i4", "u4", "i8", "u8"])
def test_numbers_are_rounded_once(dtype, source):
    x = around_boundaries(dtype, np.dtype(source))
    assert_same(carried_cast(x, dtype), x.astype(dtype), x)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_floats_are_truncated(dtype):
    x = np.arange(-300, 300)
    assert_same(carried_cast(x, dtype), x.astype(dtype), x)
    assert_same(carried_cast(x * 0.75, dtype), (x * 0.75).astype(dtype), x)


@pytest.mark.parametrize("source", FLOATS + INTEGERS, ids=str)
def test_the_interpreter_agrees_on_every_pair(source):
    x = every_value(source)
    for dtype in sorted(dtypes.SUPPORTED - {dtypes.string, source}, key=str):
        graph = graph_of(lambda x, dtype=dtype: ops.cast(x, dtype), x=(source, "n"))
        assert_same(carried_cast(x, dtype), ops.interpret(graph, {"x": x})["y"], x)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_generated_code_gives_the_same_bits(dtype):
    given = {
        "single": around_boundaries(dtype, float32),
        "double": around_boundaries(dtype, float64),
        "narrow": every_value(dtype),
    }
    model = build(
        lambda single, double, narrow: [
            ops.cast(single, dtype),
            ops.cast(double, dtype),
            ops.cast(narrow, float32),
        ],
        **{name: (x.dtype, name) for name, x in given.items()},
    )
    for x, y in zip(given.values(), model.run(**given), strict=True):
        assert_same(y, x.astype(y.dtype), x)


@pytest.mark.parametrize(
    "dtype", [bfloat16, dtypes.named("int4"), dtypes.named("float8_e5m2")], ids=str
)
def test_narrow_tensors_are_moved_with_their_constants(dtype):
    def moved(x, index):
        table = ops.concat([ops.pad(x, [(1, 0)], -2), ops.constant([3, -1], dtype)], 0)
        return ops.gather(table, [index])

    model = build(moved, x=(dtype, "n"), index=(int64, "m"))
    [y] = model.run(x=np.array([1, -4], dtype), index=np.array([4, 0, 2, 3]))
    assert (y.dtype, y.tolist()) == (dtype, [-1, -2, -4, 3])


def test_a_cast_between_the_scores_and_their_softmax_stays_in_attention():
    def attention(q, k, v):
        scores = ops.cast(ops.cast(ops.matmul(q, k), float16), float32)
        return ops.matmul(ops.softmax(scores, -1), v)

    model = build(attention, q=(2, 3, 4), k=(2, 4, 5), v=(2, 5, 4))
    generator = np.random.default_rng(0)
    # Eighths multiply exactly, so both sides round the same scores.
    given = {
        p.name: generator.integers(-99, 99, p.shape).astype(float32) / 8 for p in model.graph.inputs
    }
    expected = ops.interpret(model.graph, given)["y"]
    np.testing.assert_allclose(model.run(**given)["y"], expected, atol=1e-4)
    assert ops.ATTENTION in {node.op for node in passes.recognize_attention(model.graph).nodes}
