"""Compares a model with ONNX Runtime on given inputs, of any dtype and in any domain."""

import numpy as np
from frontend.models import graph, node, run, typed
from onnx import helper

import tensorkiln as kiln

DOMAINS = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1}


def array(values):
    values = np.asarray(values)
    return values.astype(object) if values.dtype.kind == "U" else values


def call(name, *inputs, outputs=1, version=None, **attributes):
    """A model of one node, whose sizes are all symbolic, and its inputs."""
    domain, _, op_type = name.rpartition(".")
    feeds = {f"x{n}": array(x) for n, x in enumerate(inputs)}
    results = [f"y{n}" for n in range(outputs)]
    ports = [
        typed(name, [None] * x.ndim, helper.np_dtype_to_tensor_dtype(x.dtype))
        for name, x in feeds.items()
    ]
    body = graph([node(op_type, feeds, results, domain=domain, **attributes)], ports, results)
    versions = DOMAINS | {domain: version or DOMAINS[domain]}
    opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
    return helper.make_model(body, opset_imports=opsets, ir_version=10), feeds


def results_of(model, feeds, native=False):
    return list(kiln.compile(model).run(feeds) if native else run(model, **feeds).values())


def assert_agrees(model, feeds, native=False):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    for ours, theirs in zip(results_of(model, feeds, native), expected, strict=True):
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)
