"""Compiles small ONNX models, and compares what their code gives with ONNX Runtime."""

import numpy as np
from frontend.models import model, node, typed
from onnx import helper

import tensorkiln as kiln


def declared(feeds):
    """An input for each array, of its dtype and shape."""
    arrays = {name: np.asarray(value) for name, value in feeds.items()}
    return [typed(n, x.shape, helper.np_dtype_to_tensor_dtype(x.dtype)) for n, x in arrays.items()]


def fed(op_type, names, feeds, *, outputs=("y",), opset=21, **attributes):
    """One operator whose operands are all inputs."""
    call = node(op_type, names, outputs, **attributes)
    return model([call], declared(feeds), outputs, opset=opset)


def as_arrays(feeds):
    return {name: np.asarray(value) for name, value in feeds.items()}


def run_onnxruntime(proto, feeds):
    """Its own rewrites are off, since they are the very things that tests here doubt."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, as_arrays(feeds))


def assert_code_matches_onnxruntime(proto, *runs):
    """One executable must serve each of the runs."""
    executable = kiln.compile(proto, threads=1)
    for feeds in runs:
        results = executable.run(as_arrays(feeds))
        for result, expected in zip(results, run_onnxruntime(proto, feeds), strict=True):
            np.testing.assert_allclose(
                result, expected, 1e-4, 1e-5, err_msg=str(feeds), strict=True
            )


def run_code(proto, **feeds):
    return kiln.compile(proto, threads=1).run(as_arrays(feeds))
