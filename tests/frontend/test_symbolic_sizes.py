"""One import serves every size, and says what the sizes are."""

import itertools

import numpy as np
import pytest
from frontend.models import assert_matches_onnxruntime, model, node, random, run, single, typed

from tensorkiln import ops
from tensorkiln.errors import InputError
from tensorkiln.frontend.onnx import import_model
from tensorkiln.symbolic import Symbol

IMAGE = ("batch", 2, "height", "width")
IMAGES = [(1, 2, 5, 6), (2, 2, 7, 5), (1, 2, 8, 13)]
INT64_MAX = np.iinfo(np.int64).max


def scales(*factors):
    return np.array(factors, np.float32)


def test_a_shape_chain_leaves_only_the_reshape():
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "first"], ["batch"]),
        node("Concat", ["batch", "rest"], ["target"], axis=0),
        node("Reshape", ["x", "target"], ["y"]),
    ]
    graph = import_model(model(nodes, [typed("x", ("n", "m", 12))], first=[0], rest=[-1, 4]))
    assert [each.op for each in graph.nodes] == [ops.INPUT, ops.RESHAPE]
    assert graph.outputs["y"].shape == (Symbol("n"), 3 * Symbol("m"), 4)
    assert not graph.requirements


@pytest.mark.parametrize("end", [2**31 - 1, INT64_MAX])
def test_a_slice_to_the_end_keeps_the_size(end):
    assert import_model(single("Slice", ["n"], [0], [end])).outputs["y"].shape == (Symbol("n"),)


@pytest.mark.parametrize(
    ("start", "end", "step", "size"),
    [
        (1, -1, 1, "max(n - 2, 0)"),
        (-3, INT64_MAX, 1, "min(n, 3)"),
        (0, 5, 1, "min(n, 5)"),
        (-1, -INT64_MAX, -1, "n"),
    ],
)
def test_common_slices_have_plain_sizes(start, end, step, size):
    graph = import_model(single("Slice", ["n"], [start], [end], [0], [step]))
    assert graph.output_ports[0].spec.shape == (size,)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_clamp_their_bounds(step):
    for start, end in itertools.product([-INT64_MAX, -4, -1, 0, 2, 9], repeat=2):
        proto = single("Slice", ["n"], [start], [end], [0], [step])
        assert_matches_onnxruntime(proto, (0,), (1,), (3,), (12,))


def test_a_range_can_count_to_a_size_that_was_cast_to_float():
    nodes = [
        node("Size", ["x"], ["size"]),
        node("Cast", ["size"], ["limit"], to=1),
        node("Range", ["start", "limit", "delta"], ["y"]),
    ]
    proto = model(nodes, [typed("x", ["n"])], start=np.float32(1), delta=np.float32(0.75))
    assert_matches_onnxruntime(proto, (0,), (1,), (4,), (9,))


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize(("kernel", "stride"), [(1, 2), (2, 1), (3, 2), (4, 3)])
def test_automatic_padding(auto_pad, kernel, stride):
    weights = random(3, 2, kernel, kernel)
    proto = single("Conv", IMAGE, weights, auto_pad=auto_pad, strides=[stride] * 2)
    assert_matches_onnxruntime(proto, *IMAGES)


@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(("kernel", "stride", "pad"), [(2, 2, 0), (3, 2, 1), (2, 3, 1), (1, 2, 0)])
@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("MaxPool", {}),
        ("MaxPool", {"outputs": ("y", "indices"), "dilations": [2, 1]}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
    ],
)
def test_pools_at_the_edges(op_type, options, kernel, stride, pad, ceil_mode):
    window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
    for shape in (IMAGE, IMAGES[0]):
        proto = single(op_type, shape, ceil_mode=ceil_mode, **window, **options)
        assert_matches_onnxruntime(proto, *(IMAGES if shape is IMAGE else [shape]))


@pytest.mark.parametrize(
    "options",
    [
        {"strides": [2, 2]},
        {"strides": [3, 2], "pads": [1, 0, 2, 1], "output_padding": [1, 1]},
        {"strides": [2, 3], "dilations": [2, 2], "group": 2},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
    ],
)
def test_transposed_convolution(options):
    assert_matches_onnxruntime(
        single("ConvTranspose", IMAGE, random(2, 3, 3, 4), **options), *IMAGES
    )


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "transform", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
@pytest.mark.parametrize("factors", [(2, 3), (0.5, 1.5), (0.25, 1)])
def test_resize_by_scales(mode, transform, factors):
    options = {"mode": mode, "coordinate_transformation_mode": transform}
    proto = single("Resize", IMAGE, None, scales(1, 1, *factors), **options)
    assert_matches_onnxruntime(proto, *IMAGES)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("op_type", "opset", "factor"), [("Upsample", 9, 2.5), ("Resize", 10, 2), ("Resize", 10, 0.75)]
)
def test_resize_in_old_opsets(mode, op_type, opset, factor):
    proto = single(op_type, IMAGE, scales(1, 1, factor, factor), mode=mode, opset=opset)
    assert_matches_onnxruntime(proto, *IMAGES)


def test_doubling_an_image_needs_no_gather():
    graph = import_model(single("Resize", IMAGE, None, scales(1, 1, 2, 2)))
    assert graph.outputs["y"].shape[2:] == (2 * Symbol("height"), 2 * Symbol("width"))
    assert all(each.op.kind in ("source", "view") for each in graph.nodes)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode):
    assert_matches_onnxruntime(single("Pad", IMAGE, [0, 0, 2, 0, 0, 0, 1, 3], mode=mode), *IMAGES)


def test_negative_pads_crop():
    assert_matches_onnxruntime(single("Pad", IMAGE, [0, 0, -2, 1, 0, 0, 1, -3]), *IMAGES)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
def test_softmax_flattens_before_opset_13(op_type):
    assert_matches_onnxruntime(single(op_type, IMAGE, opset=11), *IMAGES)


def test_a_node_that_no_output_reads_still_has_its_requirements():
    nodes = [node("Reshape", ["x", "pair"], ["unused"]), node("Relu", ["x"], ["y"])]
    with pytest.raises(InputError, match=r"node 'unused' \(Reshape\)"):
        run(model(nodes, [typed("x", ["n"])], pair=[2, 1]), x=random(3))
