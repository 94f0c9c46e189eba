"""Models with narrow dtypes: how their tensors are stored, and where they round."""

import numpy as np
import pytest
from frontend.contrib import assert_is_one_attention, floats, one_node
from frontend.models import model, node, run, typed
from onnx import TensorProto, helper, numpy_helper

import tensorkiln as kiln
from tensorkiln import dtypes, ops
from tensorkiln.compiler.pipeline import fused_graph
from tensorkiln.dtypes import float16, float32
from tensorkiln.frontend.onnx import import_model
from tensorkiln.frontend.onnx.element_types import code_of
from tensorkiln.runtime.host_target import host_target

HALF = TensorProto.FLOAT16


def holding(tensor):
    return model([node("Constant", [], ["y"], value=tensor)], opset=25)


@pytest.mark.parametrize("dtype", sorted(dtypes.NARROW, key=str), ids=str)
@pytest.mark.parametrize("count", [0, 1, 5, 8])
def test_stored_tensors_are_unpacked(dtype, count):
    array = (np.arange(count) * 11 % (1 << min(dtypes.bit_width(dtype), 6))).astype(
        dtypes.carrier(dtype)
    )
    array = array.view(dtype)
    listed = helper.make_tensor("t", code_of(dtype), [count], array)
    for tensor in (numpy_helper.from_array(array), listed):
        y = run(holding(tensor))["y"]
        assert (y.dtype, y.tobytes()) == (dtype, array.tobytes())


def test_bad_stored_tensors_are_refused():
    short = TensorProto(data_type=TensorProto.INT4, dims=[5], raw_data=b"12")
    with pytest.raises(kiln.ModelError, match="needs 3 bytes, but has 2"):
        run(holding(short))
    garbled = TensorProto(data_type=TensorProto.STRING, dims=[1], string_data=[b"\xff"])
    with pytest.raises(kiln.ModelError, match="not UTF-8"):
        run(holding(garbled))


def test_stored_strings_are_text():
    words = np.array([["é", ""]], object)
    assert run(holding(numpy_helper.from_array(words)))["y"].tolist() == words.tolist()


def result_of(op_type, *operands, **attributes):
    proto, [feeds] = one_node(op_type, [operands], domain="", version=26, **attributes)
    return list(kiln.compile(proto).run(feeds))


@pytest.mark.parametrize(
    ("round_mode", "saturate", "expected"),
    [
        ("up", 1, [2.0**-127, 1, 2, 2, 2.0**127, 2.0**127, np.nan]),
        ("down", 1, [2.0**-127, 1, 1, 1, 2.0**127, 2.0**127, np.nan]),
        ("nearest", 0, [np.nan, 1, 1, 2, np.nan, np.nan, np.nan]),
    ],
)
def test_casts_to_powers_of_two(round_mode, saturate, expected):
    x = np.float32([0, 1, 1.25, 1.5, 3e38, np.inf, np.nan])
    [y] = result_of("Cast", x, to=TensorProto.FLOAT8E8M0, round_mode=round_mode, saturate=saturate)
    np.testing.assert_array_equal(y.astype(float32), np.float32(expected))


def test_bit_cast_needs_equal_widths():
    x = np.array([-1, 3], dtypes.named("int4"))
    assert result_of("BitCast", x, to=TensorProto.UINT4)[0].tolist() == [15, 3]
    with pytest.raises(kiln.ModelError, match="int4 can't be read as uint8"):
        result_of("BitCast", x, to=TensorProto.UINT8)


def test_results_that_have_their_own_dtype_keep_it():
    half, single = floats(2, 3, dtype=float16), np.abs(floats(3))
    statistics = result_of("LayerNormalization", half, half[0], outputs=3)
    assert [y.dtype for y in statistics] == [float16, float32, float32]
    assert result_of("Pow", single, half)[0].dtype == float32
    assert result_of("RMSNormalization", half, single)[0].dtype == float32
    assert result_of("EyeLike", half, dtype=TensorProto.FLOAT)[0].dtype == float32
    assert result_of("EyeLike", half)[0].dtype == float16


def after_adding_one(*nodes):
    """2048 + 1 is not a float16."""
    proto = model(
        [node("Add", ["x", "one"], ["sum"]), *nodes], [typed("x", [1], HALF)], one=np.float16(1)
    )
    return kiln.compile(proto).run({"x": np.float16([2048])})["y"].item()


def test_only_the_model_rounds():
    moved = node("Transpose", ["sum"], ["z"]), node("Sub", ["z", "x"], ["y"])
    assert after_adding_one(*moved) == 1
    assert after_adding_one(node("Cast", ["sum"], ["y"], to=TensorProto.FLOAT)) == 2048
    assert after_adding_one(node("Equal", ["sum", "x"], ["y"])) is True

    nodes = [node("Cast", ["x"], ["half"], to=HALF), node("Sub", ["half", "low"], ["y"])]
    proto = model(nodes, [typed("x", [1])], low=np.float16(2048))
    assert kiln.compile(proto).run({"x": np.float32([2049])})["y"].item() == 0


def encoder(dtype):
    nodes = [
        node("Gather", ["table", "ids"], ["x"]),
        node("MatMul", ["x", "w"], ["projected"]),
        node("Reshape", ["projected", "split"], ["heads"]),
        node("Transpose", ["heads"], ["q"], perm=[1, 0, 2]),
        node("Transpose", ["heads"], ["k"], perm=[1, 2, 0]),
        node("MatMul", ["q", "k"], ["scores"]),
        node("Where", ["mask", "scores", "low"], ["masked"]),
        node("Softmax", ["masked"], ["weights"]),
        node("MatMul", ["weights", "q"], ["mixed"]),
        node("Relu", ["mixed"], ["y"]),
    ]
    generator = np.random.default_rng(0)
    table, w = (
        generator.normal(size=(rows, 16)).astype(dtypes.named("bfloat16")) / 4 for rows in (50, 16)
    )
    inputs = [typed("ids", ["n"], TensorProto.INT64), typed("mask", ["n"], TensorProto.BOOL)]
    weights = {"table": table, "w": w, "low": np.array(-1024)}
    return model(nodes, inputs, split=[0, 2, 8], **{k: v.astype(dtype) for k, v in weights.items()})


@pytest.mark.parametrize("dtype", sorted(dtypes.HALVES, key=str), ids=str)
def test_a_half_precision_model_runs_like_a_float32_one(dtype):
    half, single = import_model(encoder(dtype)), import_model(encoder(float32))
    assert_is_one_attention(half)
    [gather] = (x for x in half.nodes if x.op is ops.GATHER)
    assert gather.inputs[0].dtype == dtype
    weights = next(x.inputs[1] for x in half.nodes if x.op is ops.MATMUL)
    assert (weights.op, weights.dtype) == (ops.CONSTANT, float32)
    kernels = [
        sum(g.is_kernel for g in fused_graph(x, host_target()).groups) for x in (half, single)
    ]
    assert kernels[0] == kernels[1]

    feeds = {"ids": np.arange(7) * 5, "mask": np.arange(7) < 5}
    y, expected = (kiln.compile(encoder(each)).run(feeds)["y"] for each in (dtype, float32))
    np.testing.assert_array_equal(y, expected.astype(dtype), strict=True)
