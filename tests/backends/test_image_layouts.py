"""What lies between convolutions keeps their channels last, and so needs no gather or scatter."""

import pytest
from harness import SCHEDULES, assert_matches_at, build, compiled, graph_of, weight

from tensorkiln import dtypes, ops
from tensorkiln.compiler import fused_graph
from tensorkiln.compiler.pipeline import loop_functions
from tensorkiln.ops.nn.norms import affine_by_channel, standardize_groups
from tensorkiln.ops.nn.resize import Sampling, Stretch, resize_axes

pytestmark = pytest.mark.cpu_schedule

TARGET = SCHEDULES["avx512"]


def window(size, stride=1):
    return {"strides": (stride,) * 2, "dilations": (1, 1), "pads": ((size // 2,) * 2,) * 2}


def conv(x, outputs, size=1, groups=1, seed=0):
    weights = weight(outputs, x.shape[1] // groups, size, size, seed=seed) / (size * 8)
    return ops.conv(x, weights, groups=groups, **window(size))


def group_norm(x, groups):
    normal = standardize_groups(x, groups, 1e-5) * weight(groups, 1)
    return affine_by_channel(ops.reshape(normal, x.shape), weight(x.shape[1]), None)


def doubled(x):
    return ops.repeat(ops.repeat(x, 3, 2), 2, 2)


def shuffled(x, groups=2):
    n, channels, *image = x.shape
    apart = ops.reshape(x, (n, groups, channels // groups, *image))
    return ops.reshape(ops.transpose(apart, (0, 2, 1, 3, 4)), x.shape)


def joined(x, channels, count):
    return ops.concat([conv(x, channels, seed=seed) for seed in range(count)], 1)


def shuffle_unit(x):
    kept, changed = (ops.narrow(shuffled(joined(x, 58, 2)), 1, start, 58) for start in (0, 58))
    return shuffled(ops.concat([kept, conv(changed, 58)], 1))


def transposed_conv(x):
    shape = ops.Window((2, 2), (2, 2), (1, 1), ((0, 0), (0, 0)))
    return ops.concat([ops.conv_transpose(x, weight(64, 32, 2, 2), shape), doubled(x)], 1)


BETWEEN = {
    "group norm": lambda x: group_norm(x, 4),
    "one group": lambda x: group_norm(x, 1),
    "enlarged group norm": lambda x: group_norm(doubled(x), 2),
    "shuffle": shuffle_unit,
    "shuffle of three": lambda x: shuffled(joined(x, 32, 3), 3),
    "transposed convolution": transposed_conv,
}


def gathering_kernels(graph):
    functions = loop_functions(fused_graph(graph, TARGET), TARGET)
    return [
        f.name for f in functions if any(x.op in ("gather", "scatter") for x in f.instructions())
    ]


@pytest.mark.parametrize("name", BETWEEN)
def test_between_convolutions(name):
    def network(x):
        y = BETWEEN[name](conv(ops.transpose(x, (0, 3, 1, 2)), 64, seed=1))
        return ops.transpose(conv(y, 64, seed=2), (0, 2, 3, 1))

    graph = graph_of(network, x=("n", "h", "w", 64))
    # The few totals of groups may be gathered.
    assert [x for x in gathering_kernels(graph) if not x.startswith("reduce")] == []
    for target in (TARGET, SCHEDULES["sse"]):
        assert_matches_at(compiled(graph, target), n=[0, 2], h=[1, 5], w=[3, 20])


def test_a_group_norm_that_is_wanted_in_its_groups():
    model = build(lambda x: standardize_groups(conv(x, 24), 3, 1e-5), TARGET, x=(2, 8, "h", 7))
    assert_matches_at(model, h=[1, 9])


def test_a_resized_output_is_turned_while_it_is_small():
    def segmented(x):
        y, (h, w) = conv(conv(x, 64), 21), x.shape[2:]
        stretches = [Stretch(axis, n, 4 * n, 4 * n, n) for axis, n in ((2, h), (3, w))]
        return resize_axes(y, stretches, Sampling("linear", "half_pixel", None))

    graph = graph_of(segmented, x=("n", 32, 12, "w"))
    fused = fused_graph(graph, TARGET)
    last = fused.groups[-1]
    assert [fused.layouts[x].order for x in last.inputs if x.shape[1:2] == (21,)] == [(0, 1, 2, 3)]
    assert_matches_at(compiled(graph, TARGET), n=[2], w=[1, 9])


def test_a_transposed_convolution_into_an_output_runs_along_rows():
    def enlarged(x):
        shape = ops.Window((2, 2), (2, 2), (1, 1), ((0, 0), (0, 0)))
        return ops.conv_transpose(x, weight(32, 16, 2, 2), shape)

    groups = fused_graph(graph_of(enlarged, x=("n", 32, 128, 128)), TARGET).groups
    assert [group.anchor.op.name for group in groups] == ["planar_conv"]


def test_pixels_that_are_gathered_whole_are_turned_apart():
    def sampled(x, at):
        pixels = ops.gather(ops.transpose(x, (0, 2, 3, 1)), [at * 0, at, at], 0)
        return ops.transpose(pixels * 2, (0, 3, 1, 2))

    graph = graph_of(sampled, x=(1, 32, 64, 64), at=(dtypes.int64, 1, 64, 64))
    assert gathering_kernels(graph) == []


def test_a_depthwise_convolution_of_tokens_keeps_their_layout():
    def mixed(x):
        image = ops.reshape(ops.swap_last(ops.matmul(x, weight(32, 128))), (1, 128, 64, 64))
        return ops.swap_last(ops.reshape(conv(image, 128, 3, 128), (1, 128, 4096)))

    assert gathering_kernels(graph_of(mixed, x=(1, 4096, 32))) == []


def test_a_gated_activation_joins_a_convolution_to_its_depthwise_one():
    def expanded(x):
        y = conv(x, 96) + weight(1, 96, 1, 1)
        return conv(conv(y * ops.sigmoid(y), 96, 3, 96), 64)

    graph = graph_of(expanded, x=("n", 64, 40, 40))
    anchors = [x.anchor.op.name for x in fused_graph(graph, TARGET).groups if x.anchor]
    assert anchors == ["conv_depthwise", "conv"]
    assert_matches_at(compiled(graph, TARGET), n=[2])


def test_a_relative_shift_reads_whole_vectors():
    def shifted(x):
        rows, columns = x.shape
        cut = ops.reshape(ops.pad(x, [(0, 0), (1, 0)]), (columns + 1, rows))
        return ops.reshape(ops.narrow(cut, 0, 1, columns), x.shape) * 2

    graph = graph_of(shifted, x=("rows", "columns"))
    assert gathering_kernels(graph) == []
    assert_matches_at(compiled(graph, TARGET), rows=[1, 9], columns=[17, 40])
