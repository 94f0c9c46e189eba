import contextlib
import time

import numpy as np
import psutil
import pytest
from ray import serve
from tritonclient import http
from tritonclient.utils import InferenceServerException

import tensorkiln as kiln
from tensorkiln.ray import deployment

PORT = 8000  # the network namespace is the tests' own

CALLER = """
import os
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        call = pb.InferenceRequest("", 0, requests[0].inputs(), ["y"], "double")
        replica = pb.Tensor("replica", np.array([os.getppid()]))
        return [pb.InferenceResponse([*call.exec().output_tensors(), replica])]
"""
CONFIG = """
input { name: "x" data_type: TYPE_FP32 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 }
output { name: "replica" data_type: TYPE_INT64 dims: 1 }
"""


@pytest.fixture(scope="module")
def client(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("double", "caller"):
        (folder / name / "1").mkdir(parents=True)
    b = kiln.Builder()
    x = b.input("x", "float32", ("n",))
    (folder / "double/1/model.onnx").write_bytes(
        b.to_onnx({"y": b.op.Add(x, x)}).SerializeToString()
    )
    (folder / "caller/1/model.py").write_text(CALLER)
    (folder / "caller/config.pbtxt").write_text(CONFIG)
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": PORT})
    options = {"num_replicas": 2, "max_replicas_per_node": 1, "health_check_period_s": 1}
    serve.run(deployment(folder, max_body=1 << 20, **options), route_prefix="/kiln")
    with http.InferenceServerClient(f"127.0.0.1:{PORT}/kiln") as client:
        yield client
    serve.shutdown()


def ask(client, model, x):
    result = client.infer(model, [http.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)])
    assert result.as_numpy("y").tolist() == (2 * x).tolist()
    return result


def answering_replica(client):
    """Its process id. Requests may fail meanwhile, but any answer must be right."""
    deadline = time.monotonic() + 180
    while True:
        assert time.monotonic() < deadline, "no replica answered"
        with contextlib.suppress(InferenceServerException):
            return ask(client, "caller", np.arange(4, dtype=np.float32)).as_numpy("replica").item()
        time.sleep(0.1)


def test_tritons_client_reaches_the_same_application(client):
    assert client.is_server_ready()
    assert [model["name"] for model in client.get_model_repository_index()] == ["caller", "double"]
    ask(client, "double", np.arange(200_000, dtype=np.float32))
    with pytest.raises(InferenceServerException, match="larger than 1048576 bytes"):
        ask(client, "double", np.zeros(300_000, np.float32))
    with pytest.raises(InferenceServerException, match="Request for unknown model"):
        client.get_model_metadata("absent")


def test_killed_replicas_take_their_workers_along_and_are_replaced(client):
    killed, workers = set(), []
    for _ in range(2):  # as many as there are
        replica = psutil.Process(answering_replica(client))
        workers += replica.children()
        replica.kill()
        killed.add(replica.pid)
    assert answering_replica(client) not in killed
    assert len(workers) == len(killed) == 2
    assert not any(x.is_running() and x.status() != psutil.STATUS_ZOMBIE for x in workers)


def test_what_would_reach_only_one_replica_is_refused():
    with pytest.raises(kiln.InputError, match="allow_model_control"):
        deployment("models", allow_model_control=True)
