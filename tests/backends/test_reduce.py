import itertools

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
from tensorkiln.dtypes import bool_, float64, int8, int64, uint16

AXIS_SETS = [axes for n in (1, 2, 3) for axes in itertools.combinations(range(3), n)]
COMBINERS = ("add", "mul", "maximum", "minimum")


def normalized(x, axes):
    return ops.standardize(x, axes, 0.1)[0]


@pytest.mark.parametrize("axes", AXIS_SETS, ids=str)
def test_sums_and_norms_over_every_set_of_axes(axes):
    def both(x):
        return ops.reduce(ops.absolute(x), "add", axes, keepdims=False), normalized(x, axes)

    model = build(both, x=("a", "b", "c"))
    assert_matches_at(model, a=[0, 1, 3], b=[0, 1, 9], c=[0, 1, 7, 8, 33, 67])
    assert_matches_at(model, a=[41], b=[37], c=[43])


@pytest.mark.parametrize("axes", [(1,), (2,), (1, 2), (0, 2)], ids=str)
def test_rows_of_a_channels_last_tensor(axes):
    def between_pools(x):
        window = {"sizes": (2,), "strides": (1,), "dilations": (1,), "pads": ((1, 0),)}
        x = ops.pool(x, "maximum", **window)
        return ops.pool(normalized(x, axes), "add", **window), ops.reduce(x, "minimum", axes)

    assert_matches_at(build(between_pools, x=(2, "c", "w")), c=[1, 8, 17], w=[1, 9])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_softmax_on_each_axis_and_schedule(schedule):
    def both(x):
        return ops.softmax(x, 0), ops.softmax(x, 1)

    model = build(both, SCHEDULES[schedule], x=("rows", "columns"))
    assert_matches_at(model, rows=[0, 1, 5], columns=[*EDGE_SIZES, 31, 32, 33, 64, 9001])


@pytest.mark.parametrize("columns", [1, 8, 24, 33])
def test_layer_norm_of_a_fixed_width(columns):
    def layer_norm(x, skip):
        result, center, scale = ops.standardize(x + skip, [-1], 1e-5)
        return result * weight(columns) + weight(columns, seed=1), center, scale

    model = build(layer_norm, x=("rows", columns), skip=("rows", columns))
    assert_matches_at(model, rows=[0, 1, 1009])


@pytest.mark.parametrize("dtype", [float64, int64, int8, uint16, bool_], ids=str)
def test_each_combiner_of_other_dtypes(dtype):
    def every(x):
        combiners = COMBINERS[2:] if dtype == bool_ else COMBINERS
        return [ops.reduce(x, combine, [1]) for combine in combiners]

    assert_matches_at(build(every, x=(dtype, 3, "columns")), columns=EDGE_SIZES)


@pytest.mark.parametrize("axis", [0, 1])
def test_nan_and_infinity(axis):
    def every(x):
        extremes = [ops.reduce(x, combine, [axis]) for combine in ("maximum", "minimum")]
        places = [ops.arg_extreme(x, "maximum", axis, last=last) for last in (False, True)]
        return *extremes, *places, ops.softmax(x, axis)

    x = random(6, 43)
    x[0, 0] = x[1, 42] = np.nan
    x[2], x[3, 7], x[4, 5:] = -np.inf, np.inf, -np.inf
    assert_matches_interpreter(build(every, x=x.shape), x=x)


def test_a_long_sum_stays_accurate():
    model = build(lambda x: ops.mean(x, [0, 1]), x=("rows", "columns"))
    assert_matches_interpreter(model, x=random(500, 1000) + 100)


def test_a_row_that_only_repeats_one_value():
    def repeated(x, y):
        spread = ops.broadcast_to(x, y.shape)
        return ops.reduce(spread, "add", [0]), ops.reduce(spread, "add", [1])

    assert_matches_at(build(repeated, x=(5, 1), y=(5, "columns")), columns=EDGE_SIZES)


def test_a_total_broadcast_along_other_axes_than_its_own():
    def crossed(x):
        return x - ops.reduce(x, "add", [1], keepdims=False) + ops.reduce(x, "maximum", [0])

    assert_matches_at(build(crossed, x=("n", "n")), n=[0, 1, 9])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_scans(axis):
    def scans(x):
        return ops.scan(x * 2, "add", axis) + x, ops.scan(x, "maximum", axis)

    assert_matches_at(build(scans, x=("a", 3, "c")), a=[0, 1, 5], c=[0, 1, 7, 8, 9, 67])


@pytest.mark.parametrize("combine", ["add", "minimum"])
@pytest.mark.parametrize("shape", [(100_003,), (3, 40_000), ("n", 7, 384), ("n",)], ids=str)
def test_a_whole_tensor_is_reduced_in_two_stages(combine, shape):
    model = build(lambda x: ops.reduce(x * x, combine, range(x.rank)), x=shape)
    assert len(model.executable._image.steps) == (1 if shape == ("n",) else 2)
    assert_matches_at(model, n=[0, 1, 50])


def test_a_global_pool_reads_along_the_channels_of_a_convolution():
    def pooled(x):
        y = ops.conv(x, weight(64, 32, 1, 1), strides=(1, 1), dilations=(1, 1), pads=((0, 0),) * 2)
        return ops.reduce(y, "add", [2, 3])

    model = build(pooled, SCHEDULES["avx512"], x=("batch", 32, 7, 7))
    assert "gather" not in model.executable.llvm_ir()
    assert_matches_at(model, batch=[1, 3])


def weighted_pool(x):
    y = ops.conv(x, weight(64, 32, 1, 1), strides=(1, 1), dilations=(1, 1), pads=((0, 0),) * 2)
    return ops.reduce(weight(1, 64, 7, 7) * y, "add", [2, 3]), ops.reduce(y, "maximum", [1])


@pytest.mark.cpu_schedule
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (weighted_pool, (32, 7, 7)),
        (lambda x: ops.reduce(x, "add", [1]), (3,)),
        (lambda x: x / ops.reduce(x, "add", [1, 2]), (2, 2)),
    ],
)
def test_a_model_for_one_sample_has_the_bits_of_one_for_any_batch(function, shape):
    x = random(20, *shape)
    single, batched = (build(function, SCHEDULES["avx512"], x=(n, *shape)) for n in (1, "n"))
    alone = [single.run(x=sample[None])[0] for sample in x]
    np.testing.assert_array_equal(np.concatenate(alone), batched.run(x=x)[0])
    assert "gather" not in single.executable.llvm_ir()
