import pytest
from serving import GATE, GATE_CONFIG, negation, onnx_model, serving, write_model

import tensorkiln as kiln
from tensorkiln.serve.datatypes import DTYPES
from tensorkiln.serve.model_config import config_datatype

ECHO = """
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            return [pb.InferenceResponse(request.inputs()) for request in requests]
"""
# It counts up to n, and fails at 3.
COUNTER = """
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                sender = request.get_response_sender()
                for i in range(request.inputs()[0].as_numpy()[0]):
                    tensor = pb.Tensor("i", np.full((1, 3), i, np.float32))
                    error = pb.TritonError("three is too many") if i == 3 else None
                    sender.send(pb.InferenceResponse([] if error else [tensor], error))
                sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
COUNTER_CONFIG = """
    model_transaction_policy { decoupled: true }
    input { name: "n" data_type: TYPE_INT32 dims: 1 }
    output { name: "i" data_type: TYPE_FP32 dims: [1, 3] }
"""
COUNTDOWN = """
    platform: "ensemble"
    input { name: "n" data_type: TYPE_INT32 dims: 1 }
    input { name: "base" data_type: TYPE_FP32 dims: [1, 3] }
    output { name: "left" data_type: TYPE_FP32 dims: [1, 3] }
    ensemble_scheduling { step [
      { model_name: "counter" input_map { key: "n" value: "n" }
        output_map { key: "i" value: "i" } },
      { model_name: "subtract" output_map { key: "c" value: "left" }
        input_map [{ key: "a" value: "base" }, { key: "b" value: "i" }] }
    ] }
"""


def echo_config():
    ports = [f'name: "{x}" data_type: {config_datatype(x)} dims: [-1, -1]' for x in DTYPES]
    return "".join(f"input {{ {x} optional: true }} output {{ {x} }}\n" for x in ports)


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    """One server for the tests that don't change what it has loaded."""
    models = tmp_path_factory.mktemp("models")
    write_model(models, "negate", negation())
    labelled = 'max_batch_size: 4 output [{ name: "y" label_filename: "labels.txt" }, {name: "z"}]'
    write_model(models, "batched", negation(), labelled)
    (models / "batched" / "labels.txt").write_bytes(b"\xef\xbb\xbfcat\r\ndog\r\n")
    pair = dict.fromkeys("ab", ("float32", ("batch", 3)))
    write_model(models, "subtract", onnx_model(lambda op, a, b: {"c": op.Sub(a, b)}, **pair))
    twice = onnx_model(lambda op, s: {"t": op.StringConcat(s, s)}, s=("object", ("n",)))
    kiln.save(kiln.compile(twice), write_model(models, "twice") / "model.kiln")
    write_model(models, "echo", ECHO, echo_config())
    write_model(models, "gate", GATE, GATE_CONFIG)
    write_model(models, "counter", COUNTER, COUNTER_CONFIG)
    write_model(models, "countdown", None, COUNTDOWN)
    write_model(models, "broken", b"not a model")
    with serving(models, allow_client_shm=True, max_body=8 << 20, max_nesting=4) as served:
        yield served


@pytest.fixture(params=["http", "grpc"])
def client(request, served):
    return served.client(request.param)
