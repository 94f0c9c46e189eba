import itertools

import pytest
from harness import HOST, graph_of, weight

from tensorkiln import ops, targets
from tensorkiln.backends import backend_for
from tensorkiln.backends.kernels.kernel_cache import KernelCache
from tensorkiln.compiler import fused_graph
from tensorkiln.dtypes import int64
from tensorkiln.graph import Layout

WINDOW = {"strides": (1,), "dilations": (1,), "pads": ((1, 1),)}
X = ("n", 16, 16)


def fuse(function, **inputs):
    return fused_graph(graph_of(function, **inputs), HOST, verify=True)


def kernels(function, **inputs):
    """What each kernel computes, apart from views and sources."""
    names = (
        " ".join(x.op.name for x in group.nodes if x.op.kind not in ("view", "source"))
        for group in fuse(function, **inputs).groups
    )
    return [name.replace("direct_conv", "conv") for name in names]  # it depends on the processor


def linear(x, seed=0):
    return ops.matmul(x, weight(16, 16, seed=seed))


def conv(x, seed=0):
    return ops.conv(x, weight(16, 16, 3, seed=seed), **WINDOW)


def swap(x):
    return ops.transpose(x, (0, 2, 1))


GROUPS = {
    "a chain": (lambda x: ops.exp(swap(-x)) + x, ["neg exp add"]),
    "a diamond": (lambda x: (y := ops.exp(x)) * (y + 1), ["exp add mul"]),
    "bias and activation": (lambda x: ops.tanh(linear(x) + weight(16)), ["matmul add tanh"]),
    "through a transpose": (lambda x: ops.tanh(swap(linear(x))), ["matmul tanh"]),
    "a gate": (lambda x: linear(x, 1) * ops.tanh(linear(x)), ["matmul", "matmul tanh mul"]),
    "softmax": (lambda x: ops.softmax(x * 3, 1), ["mul reduce sub exp reduce div mul"]),
    "layer norm": (
        lambda x: ops.standardize(x, [2], 0.1)[0],
        ["reduce mul sub mul reduce mul add sqrt div mul"],
    ),
    "pad and concat": (
        lambda x: ops.concat([-x, ops.pad(ops.exp(x), [(0, 0), (1, 0), (0, 0)])], 1),
        ["neg exp pad concat"],
    ),
    "attention": (
        lambda x: ops.tanh(ops.matmul(ops.softmax(ops.matmul(x, swap(x)), 2), -x)),
        ["neg attention tanh"],
    ),
    "not an element that is read at two places": (
        lambda x: (y := ops.exp(x)) + swap(y),
        ["exp", "add"],
    ),
    "not an element that is read many times": (
        lambda x: x + ops.exp(ops.narrow(x, 1, 0, 1)),
        ["exp", "add"],
    ),
    "not an output": (lambda x: (y := linear(x), -y), ["matmul", "neg"]),
    "not a product beside its transpose": (lambda x: (y := linear(x)) + swap(y), ["matmul", "add"]),
    "not a reduction after a product": (
        lambda x: ops.reduce(linear(x), "add", [2]),
        ["matmul", "reduce"],
    ),
    "not reductions of different rows": (
        lambda x: ops.reduce(ops.reduce(x, "add", [2]), "maximum", [1]),
        ["reduce", "reduce"],
    ),
}


@pytest.mark.parametrize("name", GROUPS)
def test_what_shares_a_kernel(name):
    function, expected = GROUPS[name]
    assert kernels(function, x=X) == expected


def test_a_table_is_computed_once_but_its_indices_on_the_spot():
    def lookup(x, ids):
        return -ops.gather(ops.exp(x), [ids + 1])

    assert kernels(lookup, x=(9,), ids=(int64, "n")) == ["exp", "add gather neg"]


def test_activations_stay_channels_last_between_convolutions():
    def residual(x):
        x = conv(x)
        return ops.reduce(conv(ops.tanh(conv(x, 1)), 2) + x, "add", [2])

    assert kernels(residual, x=X) == ["copy", "conv", "conv tanh", "conv add", "reduce"]
    fused = fuse(residual, x=X)
    assert {fused.layouts[group.root] for group in fused.groups[:-1]} == {Layout.channels_last(3)}


def test_a_demand_for_a_layout_goes_back_through_views():
    assert kernels(lambda x: linear(swap(conv(swap(x)))), x=X) == ["conv", "matmul"]


def test_conflicting_demands_cost_one_copy():
    def both(x):
        y = -x
        return conv(y), conv(y, 1), linear(y)

    assert kernels(both, x=X) == ["neg", "conv", "conv", "copy", "matmul"]


def distinct_kernels(function, **inputs):
    fused, lowering = fuse(function, **inputs), KernelCache(backend_for(HOST).write_kernel)
    return len({id(lowering.launch(group, fused.layouts).kernel) for group in fused.groups})


def test_layers_share_a_kernel_whatever_their_weights():
    def layers(x):
        for seed in range(10):
            x = ops.tanh(linear(x, seed) + weight(16, seed=seed))
        return x

    assert distinct_kernels(layers, x=X) == 1


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x, y: (x + 1, y + 1), 1),
        (lambda x, y: (x + 1, y + 2), 2),
        (lambda x, y: (x * 0.0, y * -0.0), 2),
        (lambda x, y: (x - ops.exp(x), ops.exp(y) - y), 2),
        (lambda x, y: (ops.pad(x, [(0, x.size)]), ops.pad(y, [(0, x.size)])), 2),
    ],
)
def test_kernels_may_differ_only_in_the_names_of_sizes(function, count):
    assert distinct_kernels(function, x=("n",), y=("m",)) == count


def test_resampling_an_axis_keeps_the_channels_together():
    def resampled(x):
        positions = ops.constant([0, 0, 3, 7], int64)
        return ops.gather(ops.gather(conv(x), [positions], 2), [ops.constant([1, 1, 2], int64)], 2)

    fused = fuse(resampled, x=X)
    [between] = [group.root for group in fused.groups if group.root.shape[2] == 4]
    assert fused.layouts[between] == Layout.channels_last(3)


@pytest.mark.parametrize(
    ("channels", "size", "expected"),
    [((4, 8, 8, 3), 128, "ppp"), ((3, 64, 128, 128), 56, "ccc"), ((3, 64, 64, 1), 128, "ccp")],
)
def test_windows_with_few_channels_run_along_rows(channels, size, expected):
    def network(x):
        for inputs, outputs in itertools.pairwise(channels):
            window = {"strides": (1, 1), "dilations": (1, 1), "pads": ((1, 1), (1, 1))}
            x = ops.maximum(ops.conv(x, weight(outputs, inputs, 3, 3), **window), 0)
        return ops.mean(x, [2, 3])

    fused = fused_graph(graph_of(network, x=("n", channels[0], size, size)), targets.AVX512)
    anchors = [group.anchor.op.name for group in fused.groups if group.anchor]
    assert "".join("p" if name == "planar_conv" else "c" for name in anchors) == expected
