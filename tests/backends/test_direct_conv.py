"""Convolutions whose groups have few outputs, made a vector at a time."""

import numpy as np
import pytest
from harness import SCHEDULES, assert_matches_at, build, graph_of, random, weight

from tensorkiln import ops, targets
from tensorkiln.backends.cpu import window_layouts
from tensorkiln.compiler import fused_graph
from tensorkiln.dtypes import float32, float64

pytestmark = pytest.mark.cpu_schedule


def conv(x, outputs, kernel, groups=1, stride=1, dilation=1, weights=None):
    weights = weights or weight(outputs, x.shape[1] // groups, *kernel, dtype=x.dtype)
    window = {"strides": (stride,) * len(kernel), "dilations": (dilation,) * len(kernel)}
    pads = tuple((n // 2, n // 3) for n in kernel)
    return ops.conv(x, weights, groups=groups, pads=pads, **window)


def anchors(graph, target):
    return [x.anchor.op.name for x in fused_graph(graph, target).groups if x.anchor]


@pytest.fixture
def wherever_possible(monkeypatch):
    cost = window_layouts._direct
    monkeypatch.setattr(window_layouts, "_along_rows", lambda *_: np.inf)
    monkeypatch.setattr(window_layouts, "_direct", lambda *x: 0 if cost(*x) < np.inf else np.inf)


CONVOLUTIONS = {  # channels, outputs, kernel, options
    "pointwise": (33, 16, (1, 1), {}),
    "stem": (3, 16, (3, 3), {"stride": 2}),
    "part of a vector": (9, 5, (2, 3), {"dilation": 2}),
    "several vectors": (7, 41, (3, 1), {}),
    "wide window": (2, 8, (1, 11), {}),
    "groups of 2": (32, 32, (3, 3), {"groups": 16}),
    "groups of 4": (48, 48, (3, 3), {"groups": 12, "stride": 2}),
    "groups of 8": (32, 32, (3, 3), {"groups": 4}),
    "groups of 16": (48, 48, (3, 3), {"groups": 3}),
    "widening groups": (15, 96, (3, 3), {"groups": 3}),
}


@pytest.mark.usefixtures("wherever_possible")
@pytest.mark.parametrize("schedule", ["sse", "avx2", "avx512"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_at_any_image_size(name, schedule):
    channels, outputs, kernel, options = CONVOLUTIONS[name]
    target, shape = SCHEDULES[schedule], ("n", channels, "h", "w")
    model = build(lambda x: ops.tanh(conv(x, outputs, kernel, **options) / 9), target, x=shape)
    assert anchors(model.graph, target) == ["direct_conv"]
    assert_matches_at(model, n=[0, 2], h=[2, 5], w=[3, 7, 8, 17])


@pytest.mark.usefixtures("wherever_possible")
@pytest.mark.parametrize("dtype", [float32, float64])
@pytest.mark.parametrize("kernel", [(5,), (2, 3, 2)])
def test_other_ranks_with_weights_from_an_input(kernel, dtype):
    x, w = (dtype, 2, 16, *(4, 3)[: len(kernel) - 1], "w"), (dtype, 16, 4, *kernel)
    model = build(lambda x, w: conv(x, 16, kernel, 4, weights=w), SCHEDULES["avx512"], x=x, w=w)
    assert anchors(model.graph, SCHEDULES["avx512"]) == ["direct_conv"]
    assert_matches_at(model, w=[2, 15, 67])


@pytest.mark.usefixtures("wherever_possible")
def test_a_nan_stays_in_its_group():
    x = random(1, 32, 4, 9)
    x[:, 5] = np.nan
    (y,) = build(lambda x: conv(x, 32, (3, 3), 8), SCHEDULES["avx512"], x=x.shape).run(x=x)
    assert np.flatnonzero(np.isnan(y).any((0, 2, 3))).tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("outputs", "groups", "expected"),
    [(128, 32, "direct_conv"), (128, 8, "direct_conv"), (128, 2, "conv"), (16, 1, "direct_conv")],
)
def test_it_is_chosen_for_narrow_groups(outputs, groups, expected):
    def block(x):
        y = conv(conv(x, 128, (1, 1)), outputs, (3, 3), groups)
        return ops.mean(conv(y, 256, (1, 1)), [2, 3])

    graph = graph_of(block, x=("n", 64, 56, 56))
    assert anchors(graph, targets.AVX512) == ["conv", expected, "conv"]
