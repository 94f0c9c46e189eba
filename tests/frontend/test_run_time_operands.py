"""Shapes, axes, bounds and scales may be inputs. One executable serves all their values."""

import itertools

import numpy as np
import pytest
from frontend.comparing import as_arrays, assert_code_matches_onnxruntime, declared, fed, run_code
from frontend.models import graph, model, node, random, typed
from onnx import TensorProto

import tensorkiln as kiln
from tensorkiln.frontend.onnx.importer import MAX_VARYING_RANKS

MOST, LEAST = np.iinfo(np.int64).max, np.iinfo(np.int64).min
X, IMAGE = random(2, 3, 4), random(1, 2, 6, 7)


def floats(*values):
    return np.array(values, np.float32)


def check(op_type, names, rows, **options):
    runs = [dict(zip(filter(None, names), row, strict=True)) for row in rows]
    assert_code_matches_onnxruntime(fed(op_type, names, runs[0], **options), *runs)


def test_reshape():
    shapes = [[4, 3, 2], [0, -1, 2], [-1, 0, 0], [1, 1, -1]]
    check("Reshape", ["x", "shape"], [(X, shape) for shape in shapes])
    check("Reshape", ["x", "shape"], [(X[:, :0], s) for s in ([0, 5], [7, 0])], allowzero=1)


def test_squeeze_and_unsqueeze():
    check("Squeeze", ["x", "axes"], [(random(1, 3, 1, 1), a) for a in ([0, 2], [-1, 0], [3, 2])])
    check("Unsqueeze", ["x", "axes"], [(X, axes) for axes in ([0, 1], [-1, 2], [4, -5])])


def test_expand_and_tile():
    check("Expand", ["x", "shape"], [(X[:, :1], s) for s in ([1, 1, 1], [2, 5, 4], [1, 0, 1])])
    check("Tile", ["x", "repeats"], [(X, repeats) for repeats in ([1, 1, 1], [2, 1, 3], [1, 0, 2])])


def test_split():
    rows = [(X, lengths) for lengths in ([1, 3], [0, 4], [4, 0])]
    check("Split", ["x", "lengths"], rows, outputs=("y", "z"), axis=-1)


def test_slice_with_everything_given_late():
    bounds = itertools.product([LEAST, -5, -1, 0, 2, MOST], [LEAST, -2, 0, 3, 9], [1, 2, -1, -3])
    rows = [
        (X, [start, 1], [end, MOST], axes, [step, 1])
        for (start, end, step), axes in zip(bounds, itertools.cycle([[2, 0], [-2, 2], [0, 1]]))
    ]
    check("Slice", ["x", "starts", "ends", "axes", "steps"], rows)


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_slice_with_a_fixed_step(step):
    inputs = [typed("x", ["n"]), *(typed(name, [1], TensorProto.INT64) for name in "ab")]
    call = node("Slice", ["x", "a", "b", "axes", "steps"], ["y"])
    cases = itertools.product([0, 1, 7], [LEAST, -2, 0, 4, MOST], [LEAST, -1, 3, 99])
    runs = [{"x": random(n), "a": [a], "b": [b]} for n, a, b in cases]
    assert_code_matches_onnxruntime(model([call], inputs, axes=[0], steps=[step]), *runs)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(mode):
    rows = [(X, [1, 2, 0, 1], [1, 2]), (X, [0, 1, 3, 1], [-1, 0]), (X, [0, 0, 0, 0], [0, 1])]
    rows += [(X, [-1, 2, 1, -1], [2, 1])] if mode == "constant" else []
    check("Pad", ["x", "pads", "", "axes"], rows, mode=mode)


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("op_type", ["ReduceMean", "ReduceMax", "ReduceLogSumExp"])
def test_reductions(op_type, keepdims):
    check(op_type, ["x", "axes"], [(X, a) for a in ([0, 1], [-1, 0], [2, 1])], keepdims=keepdims)


def test_a_reduction_that_keeps_its_axes_takes_any_number_of_them():
    inputs = [typed("x", X.shape), typed("axes", ["count"], TensorProto.INT64)]
    runs = [{"x": X, "axes": np.array(axes, np.int64)} for axes in ([], [1], [2, 0, 1])]
    assert_code_matches_onnxruntime(model([node("ReduceSum", ["x", "axes"], ["y"])], inputs), *runs)


def test_running_totals():
    check("CumSum", ["x", "axis"], [(X, axis) for axis in (0, 1, -1)], exclusive=1, reverse=1)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_range(dtype):
    rows = [(0, 5, 1), (3, 10, 3), (10, 3, -3), (3, 3, 1), (5, 0, 2), (0, 5, -1), (1, 9, 2.5)]
    check("Range", ["start", "limit", "delta"], [np.array(row).astype(dtype) for row in rows])


def test_a_range_may_span_more_than_int64_holds():
    feeds = {"start": LEAST, "limit": MOST, "delta": 1 << 62}
    [y] = run_code(fed("Range", list(feeds), feeds), **feeds)
    assert y.tolist() == list(range(LEAST, MOST, 1 << 62))


def test_one_hot_and_constant_of_shape():
    rows = [([0, 2, -1], np.float32(depth), floats(-1, 5)) for depth in (3, 6)]
    check("OneHot", ["indices", "depth", "values"], rows)
    check("ConstantOfShape", ["shape"], [([2, 3],), ([0, 1],)])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode):
    rows = [(IMAGE, floats(1, 1, *pair)) for pair in [(2, 3), (0.5, 1.5), (1, 0.75)]]
    check("Resize", ["x", "", "scales"], rows, mode=mode)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_resize_with_antialiasing(policy):
    rows = [(IMAGE, sizes) for sizes in ([3, 7], [12, 14], [6, 21])]
    options = {"keep_aspect_ratio_policy": policy, "axes": [2, 3], "antialias": 1}
    rows = rows if policy == "stretch" else [(IMAGE[..., :6], s) for s in ([3, 4], [12, 9])]
    check("Resize", ["x", "", "", "sizes"], rows, mode="linear", **options)


def test_an_axis_with_a_scale_of_one_keeps_an_infinity_to_itself():
    feeds = {"x": np.array([[np.inf, np.inf], [1, 1]], np.float32), "scales": floats(1, 2)}
    [y] = run_code(fed("Resize", ["x", "", "scales"], feeds, mode="linear"), **feeds)
    assert y.tolist() == [[np.inf] * 4, [1] * 4]


@pytest.mark.parametrize(
    ("op_type", "operands", "fault"),
    [
        ("Reshape", [X, [-1, -1, 2]], "at most one -1"),
        ("Reshape", [X, [-2, -3, 4]], "a shape holds sizes"),
        ("Reshape", [X, [1, 1, 24, 0]], "a shape holds sizes"),
        ("Reshape", [X, [5, -1]], "must keep the size"),
        ("Squeeze", [X, [1]], "only an axis of size 1"),
        ("Squeeze", [X[0, 0, :1], [1]], "must lie from -1 to 0"),
        ("Unsqueeze", [X, [0, -5]], "must not repeat"),
        ("Expand", [X, [2, 2, 4]], "must broadcast"),
        ("Tile", [X, [1, -1, 1]], "out of range"),
        ("Slice", [X, [0], [1], [3]], "must lie from -3 to 2"),
        ("Slice", [X, [0], [1], [0], [0]], "a step can't be 0"),
        ("Pad", [X, [0, -2, 0, 0, -2, 0]], "negative"),
        ("ReduceSum", [X, [1, -2]], "must not repeat"),
        ("CumSum", [X, 3], "must lie from -3 to 2"),
        ("Range", [0, 5, 0], "delta can't be 0"),
        ("Range", floats(0, np.nan, 1), "finite"),
        ("Resize", [X, floats(), floats(1, 1, -2)], "a scale must be positive"),
        ("Split", [X, [1]], "must add up"),
    ],
)
def test_a_bad_value_fails_the_run(op_type, operands, fault):
    feeds = {f"operand{k}": value for k, value in enumerate(operands)}
    executable = kiln.compile(fed(op_type, list(feeds), feeds), threads=1)
    with pytest.raises(kiln.InputError, match=rf"node 'y' \({op_type}\).*{fault}"):
        executable.run(as_arrays(feeds))


def test_squeezing_whatever_is_one_gives_each_run_its_own_rank():
    nodes = [node("Squeeze", ["x"], ["squeezed"]), node("Softmax", ["squeezed"], ["y"], axis=0)]
    proto = model(nodes, [typed("x", ["n", 1, 3, "m"])], ["y", "squeezed"])
    sizes = [(2, 4), (1, 4), (2, 1), (1, 1), (0, 1)]
    assert_code_matches_onnxruntime(proto, *({"x": random(n, 1, 3, m)} for n, m in sizes))


def test_squeezes_past_the_limit_refuse_a_run_that_would_change_the_rank():
    names = [f"squeezed{k}" for k in range(MAX_VARYING_RANKS)] + ["y"]
    nodes = [node("Squeeze", ["x"], [name]) for name in names]
    executable = kiln.compile(model(nodes, [typed("x", ["n", 1])], names))
    assert [executable.run({"x": random(n, 1)})["y"].shape for n in (0, 3)] == [(0,), (3,)]
    with pytest.raises(kiln.InputError, match="would change the rank"):
        executable.run({"x": random(1, 1)})


def test_the_number_of_sliced_axes_may_vary():
    bounds = [typed(name, ["count"], TensorProto.INT64) for name in ("starts", "ends")]
    proto = model([node("Slice", ["x", "starts", "ends"], ["y"])], [typed("x", [4, 5]), *bounds])
    cases = [([1], [3]), ([1, -2], [9, 5])]
    runs = [{"x": random(4, 5), "starts": starts, "ends": ends} for starts, ends in cases]
    assert_code_matches_onnxruntime(proto, *runs)


def test_the_fixed_part_of_a_shape_stays_fixed():
    nodes = [
        node("Concat", ["rows", "rest"], ["shape"], axis=0),
        node("Reshape", ["x", "shape"], ["y"]),
    ]
    inputs = [typed("x", ["n", 12]), typed("rows", [1], TensorProto.INT64)]
    proto = model(nodes, inputs, rest=[-1, 4])
    assert kiln.parse_onnx(proto).outputs[0].shape[2] == 4
    assert_code_matches_onnxruntime(proto, *({"x": random(4, 12), "rows": [n]} for n in (0, 2)))


def test_an_axis_may_depend_on_a_size():
    nodes = [node("Shape", ["x"], ["axes"], end=1), node("ReduceSum", ["x", "axes"], ["y"])]
    proto = model(nodes, [typed("x", ["n", 3, 4])])
    assert_code_matches_onnxruntime(proto, {"x": random(1, 3, 4)}, {"x": random(2, 3, 4)})


def test_a_size_may_come_from_constants_too_large_to_fold():
    nodes = [
        node("Range", ["zero", "million", "one"], ["numbers"]),
        node("ReduceMax", ["numbers"], ["largest"]),
        node("Sub", ["million", "largest"], ["repeats"]),
        node("Tile", ["x", "repeats"], ["y"]),
    ]
    proto = model(nodes, [typed("x", [3])], zero=0, one=1, million=10**6)
    assert_code_matches_onnxruntime(proto, {"x": random(3)})


def through_floats(op_type, number, rounding):
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Cast", ["shape"], ["real"], to=TensorProto.FLOAT),
        node(op_type, ["real", "number"], ["scaled"]),
        node(rounding, ["scaled"], ["rounded"]),
        node("Cast", ["rounded"], ["size"], to=TensorProto.INT64),
        node("ConstantOfShape", ["size"], ["y"]),
    ]
    return model(nodes, [typed("x", ["n"])], number=np.float32(number))


@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
@pytest.mark.parametrize(("op_type", "number"), [("Mul", 1.5), ("Div", 3), ("Mul", 0.7)])
def test_sizes_pass_through_floats(op_type, number, rounding):
    runs = ({"x": random(n)} for n in (0, 1, 9, 10, 11, 30))
    assert_code_matches_onnxruntime(through_floats(op_type, number, rounding), *runs)


def test_a_size_stays_symbolic_while_its_float_is_exact():
    program = kiln.parse_onnx(through_floats("Mul", 2, "Floor"))
    assert program.outputs[0].shape == ("2*n",)
    with pytest.raises(kiln.InputError, match="stay exact"):
        kiln.compile(program).run({"x": np.zeros(2**24 + 1, np.float32)})


def test_a_bad_value_only_counts_in_a_branch_that_is_taken():
    reshaping = [node("Reshape", ["x", "shape"], ["a"]), node("ReduceMax", ["a"], ["b"])]
    branches = {
        "then_branch": graph(reshaping, outputs=["b"]),
        "else_branch": graph([node("ReduceMin", ["x"], ["c"])], outputs=["c"]),
    }
    feeds = as_arrays({"flag": False, "x": X, "shape": [-1, -1, 1]})
    executable = kiln.compile(model([node("If", ["flag"], ["y"], **branches)], declared(feeds)))
    assert executable.run(feeds)["y"].item() == X.min()
    with pytest.raises(kiln.InputError, match="at most one -1"):
        executable.run(feeds | {"flag": np.array(True)})
