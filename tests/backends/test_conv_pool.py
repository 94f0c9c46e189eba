import numpy as np
import pytest
from harness import (
    SCHEDULES,
    TARGET,
    assert_matches_at,
    assert_matches_interpreter,
    build,
    random,
    weight,
)

from tensorkiln import ops
from tensorkiln.backends.cpu import window_layouts
from tensorkiln.dtypes import bool_, float64, int8, int32, uint8


def window(axes, stride=1, dilation=1, pad=1, pads=None):
    pads = pads or ((pad, pad),) * axes
    return {"strides": (stride,) * axes, "dilations": (dilation,) * axes, "pads": pads}


def conv(x, outputs, kernel, groups=1, **options):
    weights = weight(outputs, x.shape[1] // groups, *kernel, dtype=x.dtype)
    return ops.conv(x, weights, groups=groups, **window(len(kernel), **options))


def pool(x, combine, sizes, **options):
    return ops.pool(x, combine, sizes=sizes, **window(len(sizes), **options))


LAYOUTS = ["channels last", "planar"] if TARGET.kind == "cpu" else ["channels last"]


@pytest.fixture(autouse=True, params=LAYOUTS)
def layout(request, monkeypatch):
    cost = {"channels last": 1e30, "planar": -1e30}[request.param]
    monkeypatch.setattr(window_layouts, "_direct", lambda *_: np.inf)  # it has tests of its own
    monkeypatch.setattr(
        window_layouts,
        "_along_rows",
        lambda node, _: cost if window_layouts._may_be_planar(node) else np.inf,
    )


CONVOLUTIONS = {  # channels, outputs, kernel, options
    "pointwise": (17, 33, (1, 1), {"pad": 0}),
    "padded pointwise": (9, 5, (1, 1), {"stride": 2}),
    "general": (9, 17, (3, 3), {}),
    "unpadded rows": (9, 17, (3, 1), {"pads": ((1, 1), (0, 0))}),
    "stem": (3, 16, (7, 7), {"stride": 2, "pad": 3}),
    "dilated stem": (3, 5, (3, 3), {"dilation": 2, "pad": 2}),
    "one channel": (1, 1, (3, 3), {}),
    "asymmetric": (8, 8, (2, 3), {"stride": 2, "pads": ((0, 1), (4, 0))}),
    "grouped": (12, 18, (3, 3), {"groups": 3}),
    "multiplier": (5, 10, (3, 3), {"groups": 5}),
    "depthwise": (19, 19, (3, 3), {"groups": 19}),
    "strided depthwise": (8, 8, (5, 5), {"groups": 8, "stride": 2, "pad": 2}),
    "dilated depthwise": (7, 7, (3, 3), {"groups": 7, "dilation": 2, "pad": 2}),
    "wide depthwise": (9, 9, (1, 11), {"groups": 9, "pads": ((0, 0), (5, 5))}),
    "tall depthwise": (3, 3, (7, 4), {"groups": 3, "pads": ((4, 2), (0, 5))}),
    "one output": (5, 1, (5, 3), {"pad": 2}),
    "deep": (300, 20, (3, 3), {}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_at_any_image_size(name):
    channels, outputs, kernel, options = CONVOLUTIONS[name]
    model = build(lambda x: conv(x, outputs, kernel, **options), x=("n", channels, "h", "w"))
    assert_matches_at(model, n=[0, 2], h=[1, 5], w=[1, 6, 7, 8, 17])
    assert_matches_at(model, n=[1], h=[31], w=[29])


@pytest.mark.parametrize("groups", [1, 10])
@pytest.mark.parametrize("kernel", [(3,), (2, 3, 2)])
def test_one_and_three_dimensions(kernel, groups):
    shape = (2, 10, *(4, 3)[: len(kernel) - 1], "w")
    model = build(lambda x: conv(x, 10, kernel, groups, stride=2), x=shape)
    assert_matches_at(model, w=[1, 2, 15, 67])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_block_of_windows_on_every_schedule(schedule):
    def block(x):
        x = ops.maximum(conv(x, 35, (3, 3), stride=2) + weight(35, 1, 1), 0)
        x = x + conv(x, 35, (3, 3), groups=35)
        return conv(pool(x, "maximum", (2, 2)), 70, (3, 3))

    model = build(block, SCHEDULES[schedule], x=("n", 3, "h", "w"))
    assert_matches_at(model, n=[1, 2], h=[1, 23], w=[2, 19])


@pytest.mark.parametrize("dtype", [float64, int32], ids=str)
def test_other_dtypes(dtype):
    def both(x):
        return conv(x, 5, (3,)), conv(x, 9, (3,), groups=9)

    assert_matches_at(build(both, x=(dtype, 2, 9, "w")), w=[1, 9, 67])


def test_weights_may_be_inputs():
    def both(x, full, single):
        return ops.conv(x, full, **window(1)), ops.conv(x, single, groups=9, **window(1))

    model = build(both, x=(2, 9, "w"), full=("outputs", 9, 3), single=(9, 1, 3))
    assert_matches_at(model, w=[1, 9], outputs=[0, 1, 17])


def test_channels_may_be_symbolic():
    model = build(lambda x, w: ops.conv(x, w, **window(1)), x=(2, "c", 5), w=(3, "c", 3))
    assert_matches_at(model, c=[0, 1, 9])


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (9, 1), (9, 9)])
def test_padding_may_depend_on_the_size(channels, groups):
    def same(x):
        totals = [1 + size % 2 for size in x.shape[2:]]
        pads = tuple((total // 2, total - total // 2) for total in totals)
        return conv(x, 9, (3, 3), groups, stride=2, pads=pads)

    assert_matches_at(build(same, x=(1, channels, "h", "w")), h=[1, 2, 5], w=[1, 2, 16, 17])


def test_an_empty_image_is_all_padding():
    def windows(x):
        return conv(x, 5, (2, 2)), conv(x, 9, (2, 2), groups=9), pool(x, "maximum", (2, 2))

    assert_matches_at(build(windows, x=(2, 9, "h", "w")), h=[0, 2], w=[0, 2])


@pytest.mark.parametrize(
    ("combine", "sizes", "options"),
    [
        ("maximum", (3, 3), {"stride": 2}),
        ("add", (2, 2), {"stride": 2, "pad": 0}),
        ("minimum", (2, 2), {"dilation": 2, "pads": ((1, 0), (0, 2))}),
        ("mul", (1, 2), {"stride": 3, "pad": 0}),
        ("add", (1, 12), {"pads": ((0, 0), (5, 6))}),
    ],
)
def test_pools(combine, sizes, options):
    model = build(lambda x: pool(x, combine, sizes, **options), x=("n", "c", "h", "w"))
    assert_matches_at(model, n=[0, 2], c=[0, 1, 8, 17], h=[2, 5], w=[2, 7, 15, 16])


@pytest.mark.parametrize("dtype", [int8, uint8, bool_], ids=str)
def test_padding_never_wins_a_maximum(dtype):
    model = build(lambda x: pool(x, "maximum", (2,)), x=(dtype, 2, 9, "w"))
    assert_matches_at(model, w=[1, 17])


def test_a_pool_that_is_one_too_long_comes_out_empty():
    model = build(lambda x: pool(x, "add", (3, 1), pads=((0, 0), (0, 0))), x=(2, 9, "h", "w"))
    assert model.run(x=random(2, 9, 2, 0))["y"].shape == (2, 9, 0, 0)
    assert_matches_at(model, h=[2, 3], w=[0, 5])


def test_a_maximum_keeps_nan():
    x = random(1, 9, 12)
    x[0, ::2, ::5] = np.nan
    assert_matches_interpreter(build(lambda x: pool(x, "maximum", (3,)), x=x.shape), x=x)


@pytest.mark.parametrize("schedule", ["avx2, tiny caches", "avx512"])
def test_images_of_many_bands(schedule):
    def layers(x):
        return pool(conv(x, 7, (3, 5), stride=2, dilation=2), "maximum", (9, 7), pad=4)

    model = build(layers, SCHEDULES[schedule], x=(2, 3, "h", "w"))
    assert_matches_at(model, h=[150], w=[1301])
