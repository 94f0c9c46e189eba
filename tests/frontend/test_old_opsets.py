"""Opsets before 7, most of which ONNX Runtime lacks, and the experimental operators."""

import numpy as np
import pytest
from frontend.flows import assert_agrees, parse
from frontend.models import assert_matches_onnxruntime, assert_same, normal, run, single
from onnx import defs

import tensorkiln as kiln
from tensorkiln.frontend.onnx.operators import find_converter

X = normal(2, 3, 4, 3)
SLOPES = np.float32([0.5, 2, 3])
BY_CHANNEL = SLOPES[:, None, None]


def old(op_type, *operands, opset=1, **attributes):
    proto = single(op_type, ["n", 3, "h", 3], *operands, opset=opset, **attributes)
    return list(run(proto, x=X).values())


def test_every_attribute_of_every_old_schema_is_taken():
    for schema in defs.get_all_schemas_with_history():
        if not schema.domain and schema.since_version < 7:
            converter = find_converter(schema.name, schema.since_version)
            assert {*schema.attributes} <= {*converter._keywords, *converter.ignored}, schema.name


@pytest.mark.parametrize(
    ("op_type", "function"),
    [("Add", np.add), ("Sub", np.subtract), ("Div", np.divide), ("Less", np.less)],
)
@pytest.mark.parametrize("opset", [1, 6])
def test_the_second_operand_lines_up_with_an_axis(op_type, function, opset):
    by_axis = old(op_type, SLOPES, opset=opset, broadcast=1, axis=1)
    assert_same(by_axis, [function(X, BY_CHANNEL)])
    assert_same(old(op_type, SLOPES, opset=opset, broadcast=1), [function(X, SLOPES)])


def test_an_operand_that_overhangs_is_refused():
    with pytest.raises(kiln.ModelError, match="don't fit in 4 from axis 3"):
        old("Mul", normal(3, 3), broadcast=1, axis=3)


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "expected"),
    [
        ("Relu", [], {"consumed_inputs": [1]}, np.maximum(X, 0)),
        ("Dropout", [], {"is_test": 1}, X),
        ("PRelu", [SLOPES], {}, np.where(X < 0, X * BY_CHANNEL, X)),
        ("Cast", [], {"to": "INT32"}, X.astype(np.int32)),
        ("Concat", [X], {}, np.concatenate([X, X], 1)),
        ("Reshape", [], {"shape": [0, -1]}, X.reshape(2, -1)),
        ("Pad", [], {"paddings": [0, 0, 1, 0] * 2}, np.pad(X, [(n, n) for n in (0, 0, 1, 0)])),
        ("Tile", [np.float32(2), np.float32(2)], {}, np.tile(X, (1, 1, 2, 1))),
        ("Upsample", [], {"height_scale": 2.0, "width_scale": 3.0}, X.repeat(2, 2).repeat(3, 3)),
        ("GlobalLpPool", [], {"p": 1.5}, (abs(X) ** 1.5).sum((2, 3), keepdims=True) ** (2 / 3)),
        (
            "BatchNormalization",
            [SLOPES] * 4,
            {"is_test": 1, "epsilon": 0.0, "consumed_inputs": [0, 0, 0, 1, 1]},
            (X - BY_CHANNEL) * BY_CHANNEL**0.5 + BY_CHANNEL,
        ),
    ],
)
def test_the_first_version(op_type, operands, attributes, expected):
    assert_same(old(op_type, *operands, **attributes), [expected])


def test_split_once_took_lengths_as_floats():
    pieces = old("Split", np.float32([1, 2]), axis=1, outputs=("a", "b"))
    assert_same(pieces, [X[:, :1], X[:, 1:]])


def test_later_opsets_refuse_the_old_attributes():
    with pytest.raises(kiln.UnsupportedError, match="the attribute 'broadcast'"):
        old("Add", SLOPES, opset=7, broadcast=1)


def test_a_file_from_before_opsets_has_the_first():
    proto = single("Reshape", X.shape, shape=[-1])
    proto.ir_version = 2
    del proto.opset_import[:]
    assert_same(run(proto, x=X)["y"], X.ravel())


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("Affine", [], {"alpha": 2.0, "beta": -1.0}),
        ("Crop", [], {"border": [1, 2, 0, 1]}),
        ("Crop", [], {"border": [1, 2, 0, 1], "scale": [2, 1]}),
        ("DynamicSlice", [[1], [-1], [2]], {}),
        ("ImageScaler", [], {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("MeanVarianceNormalization", [], {}),
        ("MeanVarianceNormalization", [], {"across_channels": 1}),
        ("MeanVarianceNormalization", [], {"normalize_variance": 0}),
        ("MemcpyToHost", [], {}),
        ("ParametricSoftplus", [], {"alpha": 2.0, "beta": -3.0}),
        ("Scale", [], {"scale": 3.0}),
        ("ScaledTanh", [], {"alpha": 2.0, "beta": 0.5}),
        ("ThresholdedRelu", [], {"alpha": 0.25}),
    ],
)
def test_an_experimental_operator(op_type, operands, attributes):
    proto = single(op_type, ["n", "c", "h", "w"], *operands, opset=8, **attributes)
    assert_matches_onnxruntime(proto, (2, 3, 4, 5), (1, 3, 6, 2))


def test_batch_norm_trained_if_it_had_outputs_for_that():
    text = "(float[n, 3, h, w] x) => ({}) {{ {} = BatchNormalization(x, s, s, s, s) }}"
    ports = ", ".join(f"float[] {name}" for name in "abcde")
    assert_agrees(parse(text.format(ports, "a, b, c, d, e"), opset=9, s=SLOPES), {"x": X})
    blanks = old("BatchNormalization", *[SLOPES] * 4, opset=9)
    proto = single("BatchNormalization", X.shape, *[SLOPES] * 4, opset=9)
    proto.graph.node[0].output.extend([""] * 4)
    assert_same(list(run(proto, x=X).values()), blanks)
