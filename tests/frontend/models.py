"""Builds small ONNX models, and compares their graphs with ONNX Runtime."""

import os

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tensorkiln import ops
from tensorkiln.frontend.onnx import import_model
from tensorkiln.graph import verify

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

node = helper.make_node


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def normal(*shape, seed=0):
    """Unlike with `random`, arrays of different shapes don't start with the same values."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def typed(name, shape, element=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element, shape)


def graph(nodes, inputs=(), outputs=("y",), **weights):
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    return helper.make_graph(nodes, "test", inputs, results, tensors)


def model(nodes, inputs=(), outputs=("y",), *, opset=21, functions=(), **weights):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    body = graph(nodes, inputs, outputs, **weights)
    return helper.make_model(body, opset_imports=opsets, ir_version=10, functions=functions)


def single(op_type, shape, /, *operands, opset=21, outputs=("y",), **attributes):
    """One operator on an input "x", with constants (or None) as its other operands."""
    names = ["" if value is None else f"operand{k}" for k, value in enumerate(operands)]
    weights = {name: value for name, value in zip(names, operands, strict=True) if name}
    call = node(op_type, ["x", *names], outputs, **attributes)
    return model([call], [typed("x", shape)], outputs, opset=opset, **weights)


def run(source, **feeds):
    imported = import_model(source)
    verify(imported)
    return ops.interpret(imported, feeds)


def session_of(proto):
    """ONNX Runtime's own rewrites are off, since they are the very things that tests here doubt."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def assert_same(actual, expected):
    if isinstance(expected, list | tuple):
        assert isinstance(actual, list)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, dict):
        assert actual == pytest.approx(expected)
    elif expected is None:
        assert actual is None
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def assert_matches_onnxruntime(proto, *shapes):
    """One import must serve an input "x" of each of the shapes."""
    session, imported = session_of(proto), import_model(proto)
    verify(imported)
    for shape in shapes:
        feeds = {"x": random(*shape)}
        assert_same(list(ops.interpret(imported, feeds).values()), session.run(None, feeds))
