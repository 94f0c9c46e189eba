"""The kinds of fault that other runtimes have shipped, each tested on compiled code."""

import numpy as np
import pytest
from frontend.comparing import assert_code_matches_onnxruntime, declared, fed, run_code
from frontend.models import model, node, random, single, typed
from onnx import TensorProto

import tensorkiln as kiln

MOST, LEAST = np.iinfo(np.int64).max, np.iinfo(np.int64).min
IMAGE = random(1, 2, 7, 8)
KERNEL = random(3, 2, 3, 3, seed=1)
ANY_IMAGE = (1, 2, "height", "width")
IMAGES = [{"x": random(1, 2, *sizes)} for sizes in [(5, 6), (7, 9), (8, 5)]]


def f32(values):
    return np.array(values, np.float32)


def check(nodes, x, outputs=None, *, opset=21, **weights):
    """Every node whose output starts with "y" gives an output, so one compile checks them all."""
    outputs = outputs or [name for each in nodes for name in each.output if name.startswith("y")]
    proto = model(nodes, declared({"x": x}), outputs, opset=opset, **weights)
    assert_code_matches_onnxruntime(proto, {"x": x})


# Fusions whose conditions must be checked.


@pytest.mark.parametrize(
    ("mode", "value"), [("constant", 0), ("constant", 1.5), ("constant", -np.inf), ("reflect", 0)]
)
def test_a_pad_only_merges_into_a_window_that_pads_alike(mode, value):
    window = {"kernel_shape": [3, 3], "pads": [1, 0, 0, 1]}
    nodes = [
        node("Pad", ["x", "pads", "value"], ["padded"], mode=mode),
        node("MaxPool", ["padded"], ["y0"], **window),
        node("AveragePool", ["padded"], ["y1"], **window),
        node("Conv", ["padded", "kernel"], ["y2"], **window),
    ]
    check(nodes, -abs(IMAGE), pads=[0, 0, 1, 2, 0, 0, 2, 1], value=f32(value), kernel=abs(KERNEL))


def test_transposes_cancel_only_if_they_are_inverses():
    nodes = [
        node("Transpose", ["x"], ["same"], perm=[0, 1, 2]),
        node("Transpose", ["x"], ["rolled"], perm=[1, 2, 0]),
        node("Transpose", ["rolled"], ["y0"], perm=[1, 2, 0]),
        node("Transpose", ["rolled"], ["y1"], perm=[2, 0, 1]),
        node("Transpose", ["x"], ["batches_swapped"], perm=[1, 0, 2]),
        node("MatMul", ["x", "same"], ["y2"]),
        node("MatMul", ["batches_swapped", "rolled"], ["y3"]),
    ]
    check(nodes, random(4, 4, 4))


@pytest.mark.parametrize("shape", [(3, 1, 1), (3,), (3, 1), (2, 1, 1, 1), (2, 1, 1, 1, 1)])
def test_what_follows_a_convolution_need_not_be_per_channel(shape):
    nodes = [
        node("Conv", ["x", "kernel"], ["features"]),
        node("Mul", ["features", "factor"], ["scaled"]),
        node("Add", ["scaled", "factor"], ["y"]),
    ]
    check(nodes, random(1, 2, 5, 5), kernel=KERNEL, factor=random(*shape, seed=2))


def test_an_operation_that_changes_no_value_may_still_broadcast():
    nodes = [
        node("Mul", ["x", "ones"], ["y0"]),
        node("Add", ["zeros", "x"], ["y1"]),
        node("Pow", ["x", "ones"], ["y2"]),
        node("Where", ["true", "x", "ones"], ["y3"]),
    ]
    check(nodes, random(3), ones=f32([[1], [1]]), zeros=f32([[[0]]]), true=[True])


def test_a_chain_of_casts_keeps_each_rounding():
    steps = [TensorProto.INT32, TensorProto.BOOL, TensorProto.FLOAT16]
    nodes = [node("Cast", ["x"], [f"as{to}"], to=to) for to in steps]
    nodes += [node("Cast", [f"as{to}"], [f"y{to}"], to=TensorProto.FLOAT) for to in steps]
    x = f32([0.3, -2.7, 2049, 0])
    results = run_code(model(nodes, declared({"x": x}), [f"y{to}" for to in steps]), x=x)
    for result, dtype in zip(results, [np.int32, bool, np.float16], strict=True):
        np.testing.assert_array_equal(result, x.astype(dtype).astype(np.float32), strict=True)


def test_a_reduction_that_drops_its_axis_is_no_softmax():
    """On a square, the shapes still broadcast, but along the other axis."""
    nodes = [
        node("ReduceMax", ["x", "last"], ["peak"], keepdims=0),
        node("Sub", ["x", "peak"], ["shifted"]),
        node("Exp", ["shifted"], ["powers"]),
        node("ReduceSum", ["powers", "last"], ["total"], keepdims=0),
        node("Div", ["powers", "total"], ["y"]),
    ]
    check(nodes, random(5, 5), last=[-1])


def test_reshapes_merge_with_the_meaning_that_each_gives_to_zero():
    nodes = [
        node("Reshape", ["x", "first"], ["between"], allowzero=1),
        node("Reshape", ["between", "second"], ["y0"]),
        node("Reshape", ["between", "second"], ["y1"], allowzero=1),
    ]
    check(nodes, random(2, 0, 3), first=[5, 0], second=[0, 0])


def test_every_step_of_a_fused_pattern_can_be_an_output():
    nodes = [
        node("MatMul", ["x", "weights"], ["y0"]),
        node("Relu", ["y0"], ["y1"]),
        node("MatMul", ["y1", "x"], ["y2"]),
        node("Softmax", ["y2"], ["y3"]),
        node("MatMul", ["y3", "x"], ["y4"]),
        node("Identity", ["y4"], ["y5"]),
    ]
    check(nodes, random(2, 8, 8), weights=random(8, 8, seed=1))


# The edges of windows.


@pytest.mark.parametrize(("kernel", "stride", "pad"), [(3, 2, 1), (2, 3, 1)])
def test_the_last_window_in_ceil_mode(kernel, stride, pad):
    window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
    nodes = [
        node("MaxPool", ["x"], ["y0"], ceil_mode=1, **window),
        node("AveragePool", ["x"], ["y1"], ceil_mode=1, **window),
        node("AveragePool", ["x"], ["y2"], ceil_mode=1, count_include_pad=1, **window),
    ]
    proto = model(nodes, [typed("x", ANY_IMAGE)], ["y0", "y1", "y2"])
    assert_code_matches_onnxruntime(proto, *IMAGES)


@pytest.mark.parametrize(("auto_pad", "pads"), [("SAME_UPPER", [1, 2]), ("SAME_LOWER", [2, 1])])
def test_same_padding_counts_the_dilation(auto_pad, pads):
    """Four outputs, two apart, of a window that reaches over five, need 11 of the 8 elements."""
    x, kernel, window = random(1, 2, 8), KERNEL[..., 0], {"strides": [2], "dilations": [2]}
    [automatic] = run_code(single("Conv", x.shape, kernel, auto_pad=auto_pad, **window), x=x)
    padded = np.pad(x, [(0, 0), (0, 0), pads])
    taps = np.stack([padded[..., 2 * k :: 2][..., :4] for k in range(3)], -1)
    np.testing.assert_allclose(automatic, np.einsum("ncik,ock->noi", taps, kernel), 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("round_prefer_floor", [0, 0, 1, 1, 2, 2]),
        ("round_prefer_ceil", [0, 1, 1, 2, 2, 2]),
        ("floor", [0, 0, 1, 1, 2, 2]),
        ("ceil", [0, 1, 1, 2, 2, 2]),
    ],
)
def test_resize_breaks_ties_and_clamps(rounding, expected):
    options = {"nearest_mode": rounding, "coordinate_transformation_mode": "asymmetric"}
    proto = single("Resize", ["n"], None, f32([2]), **options)
    assert run_code(proto, x=f32([0, 1, 2]))["y"].tolist() == expected


@pytest.mark.parametrize("rank", [1, 3])
def test_resampling_in_one_and_three_dimensions(rank):
    nodes = [
        node("ConvTranspose", ["x", "full"], ["y0"], strides=[2] * rank, pads=[1] * 2 * rank),
        node("ConvTranspose", ["x", "depthwise"], ["y1"], strides=[2] * rank, group=2),
        node("Resize", ["x", "", "scales"], ["y2"], mode="linear"),
    ]
    kernels = {"full": random(2, 3, *[3] * rank), "depthwise": random(2, 1, *[3] * rank)}
    check(nodes, random(2, 2, *[4] * rank), scales=f32([1, 1] + [1.5] * rank), **kernels)


def test_the_kernel_of_a_transposed_convolution_is_arranged_at_compile_time():
    proto = single("ConvTranspose", (1, 128, 4, 4), random(128, 64, 3, 3), strides=[2, 2])
    [conv] = [each for each in kiln.parse_onnx(proto)._graph.nodes if each.op.name == "conv"]
    assert conv.inputs[1].op.name == "constant"


# Indices, bounds and empty tensors.


def test_negative_indices_and_extreme_bounds():
    nodes = [
        node("Gather", ["x", "indices"], ["y0"], axis=-1),
        node("GatherElements", ["x", "rows"], ["y1"], axis=-2),
        node("Slice", ["x", "last", "least", "last", "last"], ["y2"]),
        node("Slice", ["x", "least", "most", "last", "most"], ["y3"]),
        node("Slice", ["x", "most", "least", "last", "back"], ["y4"]),
        node("Slice", ["x", "most", "most", "last"], ["y5"]),
    ]
    bounds = {"last": [-1], "least": [LEAST], "most": [MOST], "back": [-2]}
    proto = model(
        nodes,
        [typed("x", [3, "n"])],
        [f"y{k}" for k in range(6)],
        indices=[-1, 0, -2],
        rows=[[-1, -3]],
        **bounds,
    )
    assert_code_matches_onnxruntime(proto, {"x": random(3, 2)}, {"x": random(3, 19)})


@pytest.mark.parametrize("rows", [0, "n"])
def test_empty_tensors(rows):
    nodes = [
        node("ReduceSum", ["x", "first"], ["sum"], keepdims=0),
        node("ReduceProd", ["x", "first"], ["product"], keepdims=0),
        node("ReduceMax", ["x", "first"], ["peak"], keepdims=0),
        node("Gemm", ["x", "x"], ["inner"], transA=1),
        node("Softmax", ["x"], ["softmax"]),
        node("Concat", ["x", "inner", "x"], ["joined"], axis=0),
        node("Pad", ["x", "pads"], ["padded"]),
    ]
    expected = {
        "sum": [0, 0],
        "product": [1, 1],
        "peak": [-np.inf, -np.inf],
        "inner": [[0, 0], [0, 0]],
        "softmax": [],
        "joined": [[0, 0], [0, 0]],
        "padded": [[0, 0]],
    }
    proto = model(nodes, [typed("x", [rows, 2])], expected, first=[0], pads=[1, 0, 0, 0])
    assert {name: y.tolist() for name, y in run_code(proto, x=random(0, 2)).items()} == expected


# Numbers.


def test_nan_passes_through_extremes_in_every_lane():
    nodes = [
        node("Min", ["x", "zero"], ["y0"]),
        node("Min", ["zero", "x"], ["y1"]),
        node("Max", ["x", "zero"], ["y2"]),
        node("Max", ["zero", "x"], ["y3"]),
        node("Relu", ["x"], ["y4"]),
        node("Clip", ["x", "zero", "zero"], ["y5"]),
        node("ReduceMax", ["x", "last"], ["y6"]),
        node("ReduceMin", ["x", "last"], ["y7"]),
    ]
    x = np.where(np.eye(37, dtype=bool), np.nan, random(37, 37))
    proto = model(nodes, declared({"x": x}), [f"y{k}" for k in range(8)], zero=f32(0), last=[-1])
    *elementwise, peaks, troughs = run_code(proto, x=x)
    assert all((np.isnan(y) == np.isnan(x)).all() for y in elementwise)
    assert np.isnan(peaks).all() and np.isnan(troughs).all()


def test_the_variance_of_large_values():
    nodes = [
        node("LayerNormalization", ["x", "one"], ["y0"]),
        node("InstanceNormalization", ["x", "one", "zero"], ["y1"]),
        node("GroupNormalization", ["x", "one", "zero"], ["y2"], num_groups=1),
        node("MeanVarianceNormalization", ["x"], ["y3"], axes=[2]),
    ]
    signs = f32([[[-1, 1] * 32]])
    outputs = [f"y{k}" for k in range(4)]
    proto = model(nodes, declared({"x": signs}), outputs, one=f32([1]), zero=f32([0]))
    for y in run_code(proto, x=100_000 + signs):  # whose squares are 1024 apart in float32
        np.testing.assert_allclose(y, signs, rtol=1e-4)


def test_a_mask_of_minus_infinity_may_hide_whole_blocks_of_keys():
    nodes = [
        node("MatMul", ["x", "keys"], ["scores"]),
        node("Add", ["scores", "mask"], ["masked"]),
        node("Softmax", ["masked"], ["weights"]),
        node("MatMul", ["weights", "values"], ["y"]),
    ]
    mask = f32(np.where(np.arange(300) >= np.array([[0], [150], [299]]), 0, -np.inf))
    tables = {"keys": random(2, 8, 300, seed=1), "values": random(2, 300, 8, seed=2)}
    check(nodes, random(2, 3, 8), mask=mask, **tables)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_division_never_traps(dtype):
    least = np.iinfo(dtype).min
    feeds = {"a": np.array([7, -7, 7, least], dtype), "b": np.array([0, 2, -2, -1], dtype)}
    nodes = [
        node("Div", ["a", "b"], ["quotient"]),
        node("Mod", ["a", "b"], ["modulus"]),
        node("Mod", ["a", "b"], ["remainder"], fmod=1),
    ]
    results = run_code(model(nodes, declared(feeds), ["quotient", "modulus", "remainder"]), **feeds)
    assert [y.tolist() for y in results] == [[0, -3, -3, least], [0, 1, -1, 0], [0, -1, 1, 0]]


# Old opsets, and files as exporters write them.


def test_operators_keep_the_meanings_that_they_had():
    nodes = [
        node("Softmax", ["x"], ["y0"]),
        node("LogSoftmax", ["x"], ["y1"], axis=2),
        node("Hardmax", ["x"], ["y2"]),
        node("Clip", ["x"], ["y3"], min=-0.5),
        node("Pad", ["x"], ["y4"], pads=[0, 0, 1, 0, 0, 0, 0, 2], value=3.0),
        node("Slice", ["x"], ["y5"], starts=[1], ends=[-1], axes=[3]),
        node("Upsample", ["x", "scales"], ["y6"], mode="linear"),
        node("ReduceSum", ["x"], ["y7"], axes=[1, 3], keepdims=0),
    ]
    check(nodes, IMAGE, opset=9, scales=f32([1, 1, 2, 1.5]))


def test_batch_normalization_could_treat_each_position_apart():
    statistics = [abs(random(*IMAGE.shape[1:], seed=seed)) for seed in range(4)]
    proto = single("BatchNormalization", IMAGE.shape, *statistics, spatial=0, opset=7)
    assert_code_matches_onnxruntime(proto, {"x": IMAGE})


def test_a_constant_may_be_text():
    nodes = [
        node("Constant", [], ["one"], value_string="é"),
        node("Constant", [], ["two"], value_strings=["a", "é"]),
        node("Equal", ["one", "two"], ["y"]),
    ]
    assert [y.tolist() for y in run_code(model(nodes, [], ["one", "y"]))] == ["é", [False, True]]


def test_stale_shapes_are_ignored():
    proto = model(
        [node("Relu", ["x"], ["inner"]), node("Neg", ["inner"], ["y"])], [typed("x", ["n"])]
    )
    proto.graph.value_info.append(typed("inner", [1]))
    proto.graph.output[0].CopyFrom(typed("y", [1, 1]))
    assert run_code(proto, x=f32([1, -2, 3]))["y"].tolist() == [-1, 0, -3]


@pytest.mark.parametrize("unknown", [-1, "?"])
def test_unnamed_sizes_need_not_be_equal(unknown):
    proto = model([node("Transpose", ["x"], ["y"])], [typed("x", [unknown, unknown])])
    np.testing.assert_array_equal(run_code(proto, x=IMAGE[0, 0])["y"], IMAGE[0, 0].T)


def test_dropout_drops_only_in_training():
    feeds = {"x": np.ones(4000, np.float32), "ratio": f32(0.75), "training": np.array(True)}
    executable = kiln.compile(fed("Dropout", list(feeds), feeds, outputs=("y", "mask")))
    y, mask = executable.run(feeds)
    np.testing.assert_array_equal(y, 4 * mask)
    assert 0.2 < mask.mean() < 0.3
    y, mask = executable.run(feeds | {"training": np.array(False)})
    assert (y == 1).all() and mask.all()
    with pytest.raises(kiln.InputError, match="below 1"):
        executable.run(feeds | {"ratio": f32(1)})
