"""The GPU's schedules, on the simulator. It also fails a test for any race or stray access."""

import numpy as np
import pytest
from harness import assert_matches_at, assert_matches_interpreter, build, random, weight

from tensorkiln import InputError, UnsupportedError, ops
from tensorkiln.compiler import find_target
from tensorkiln.dtypes import float64, int8, int64, string

SIM = find_target("sim")
WAVES = {name: find_target(name) for name in ("sim:32", "sim:64")}
each_wave = pytest.mark.parametrize("target", WAVES.values(), ids=WAVES)


@pytest.fixture(scope="module")
def any_matmul():
    return build(
        lambda a, b: ops.matmul(a, b) + 1, SIM, a=("rows", "depth"), b=("depth", "columns")
    )


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(0, 3, 5), (3, 0, 5), (1, 1, 1), (17, 131, 33), (513, 17, 259), (2051, 9, 2049)],
)
def test_matmul_in_tiles_of_every_size(any_matmul, rows, depth, columns):
    assert_matches_at(any_matmul, rows=[rows], depth=[depth], columns=[columns])


def test_a_row_has_the_same_bits_in_any_batch(any_matmul):
    a, b = random(2100, 19), random(19, 2100)
    alone, some, every = (any_matmul.run(a=a[:n], b=b)["y"][0] for n in (1, 100, 2100))
    assert np.array_equal(alone, some) and np.array_equal(alone, every)


def test_infinity_stays_out_of_a_tiles_padding(any_matmul):
    a, b = random(7, 9), random(9, 19)
    a[6, 8], b[8, 18] = np.nan, np.inf
    assert_matches_interpreter(any_matmul, a=a, b=b)


@pytest.mark.parametrize("dtype", [float64, int64, int8], ids=str)
def test_batched_matmul_in_other_dtypes(dtype):
    model = build(
        lambda a, b: ops.matmul(a, b), SIM, a=(dtype, "n", 70, 21), b=(dtype, "n", 21, 65)
    )
    assert_matches_at(model, n=[1, 9])


@pytest.mark.parametrize(("channels", "outputs", "groups"), [(3, 40, 1), (8, 6, 2), (5, 5, 5)])
def test_convolution(channels, outputs, groups):
    options = {"strides": (2, 1), "dilations": (1, 2), "pads": ((1, 0), (2, 2)), "groups": groups}
    weights = weight(outputs, channels // groups, 2, 3)
    model = build(lambda x: ops.conv(x, weights, **options), SIM, x=("n", channels, "h", "w"))
    assert_matches_at(model, n=[0, 3], h=[1, 43], w=[1, 37])


def test_pooling():
    options = {"sizes": (3, 2), "strides": (2, 2), "dilations": (1, 1), "pads": ((1, 1), (0, 1))}
    model = build(lambda x: ops.pool(x, "maximum", **options), SIM, x=(2, 5, "h", 9))
    assert_matches_at(model, h=[1, 12])


@each_wave
@pytest.mark.parametrize(
    "shape", [("m", "n"), ("m", 5), ("m", 130), ("m", 2500), (700, "n")], ids=str
)
def test_reductions_along_and_across_rows(target, shape):
    def function(x):
        return ops.softmax(x, 1), ops.softmax(x, 0), ops.reduce(x, "maximum", [0, 1])

    assert_matches_at(build(function, target, x=shape), m=[0, 1, 37], n=[0, 1, 67])


@each_wave
@pytest.mark.parametrize("clears_nan", [False, True])
def test_attention_with_rows_that_are_masked_in_part_or_whole(target, clears_nan):
    def attend(q, k, v, mask):
        weights = ops.softmax(ops.matmul(q, ops.transpose(k, (0, 2, 1))) * 0.3 + mask, -1)
        return ops.matmul(
            ops.where(ops.equal(weights, weights), weights, 0) if clears_nan else weights, v
        )

    heads = {"q": ("h", "n", 20), "k": ("h", "m", 20), "v": ("h", "m", 70)}
    model = build(attend, target, **heads, mask=("n", "m"))
    assert [step.kernel for step in model.executable._image.steps] == ["attention_0"]
    for h, n, m in [(1, 1, 0), (2, 1, 150), (3, 19, 17), (9, 67, 131)]:
        mask = np.where(np.arange(m) < 2 * np.arange(n)[:, None] + 70 * (n == 1), -np.inf, 0)
        operands = {"q": random(h, n, 20), "k": random(h, m, 20), "v": random(h, m, 70)}
        assert_matches_interpreter(model, **operands, mask=mask.astype(np.float32))


def test_scan_sort_and_scatter():
    def function(x, i):
        rounded = ops.rint(x)
        return (
            ops.scan(x, "add", 1),
            ops.argsort(rounded, 1),
            ops.argsort(rounded, 1, count=3, descending=True),
            ops.scatter(
                x, [i], ops.gather(x, [i * 0], 1) + ops.cast(ops.iota(40), x.dtype), axis=1
            ),
        )

    assert_matches_at(build(function, SIM, x=("m", "n"), i=(int64, 40)), m=[0, 3], n=[10, 300])


@pytest.mark.parametrize("width", [3, 40])
def test_updates_of_one_place_take_effect_in_order(width):
    def function(x, i, u):
        return [ops.scatter(x, [i], u, combine=combine) for combine in (None, "add")]

    model = build(function, SIM, x=("m", width), i=(int64, "n"), u=("n", width))
    for m, n in [(5, 0), (1, 256), (7, 257), (900, 700)]:
        x, u, i = random(m, width), random(n, width), np.random.default_rng(n).integers(-m, m, n)
        last, total = x.copy(), x.copy()
        for place, update in zip(i, u, strict=True):
            last[place], total[place] = update, total[place] + update
        np.testing.assert_array_equal(list(model.run(x=x, i=i, u=u).values()), [last, total])


def test_a_bad_index_is_reported_and_the_next_run_works():
    model = build(lambda x, i: ops.gather(x, [i]), SIM, x=(4, 3), i=(int64, 2))
    with pytest.raises(InputError, match="Index 4 is out of range"):
        model.run(x=random(4, 3), i=np.array([0, 4]))
    assert_matches_interpreter(model, x=random(4, 3), i=np.array([3, -4]))


def test_what_has_no_lowering_is_listed_at_once():
    with pytest.raises(UnsupportedError, match=r"(?s)'a': it works on strings.*'b'"):
        build(lambda a, b: (a, b), SIM, a=(string, 2), b=(string, 2))
