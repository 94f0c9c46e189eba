"""What Triton's client sees, over both protocols."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

from tensorkiln.serve.datatypes import DTYPES

X = np.float32([[1, -2, 3], [-4, 5, -6]])
STATUSES = {"400": "INVALID_ARGUMENT", "403": "PERMISSION_DENIED", "404": "NOT_FOUND"}


def refused(client, status, cause, call):
    with pytest.raises(InferenceServerException, match=cause) as caught:
        call()
    expected = status if client.protocol == "http" else f"StatusCode.{STATUSES[status]}"
    assert caught.value.status() == expected


def test_a_model_that_failed_leaves_the_others_serving(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("negate") and client.is_model_ready("negate", "1")
    assert not any(client.is_model_ready(*x) for x in [["broken"], ["absent"], ["negate", "2"]])
    rows = {row["name"]: row for row in client.index()}
    assert rows["negate"] == {"name": "negate", "version": "1", "state": "READY"}
    assert rows["broken"]["state"] == "UNAVAILABLE" and "ONNX" in rows["broken"]["reason"]


def test_metadata_includes_the_batch(client):
    metadata = client.get_model_metadata("batched")
    assert (metadata["versions"], metadata["platform"]) == (["1"], "onnxruntime_onnx")
    [x] = metadata["inputs"]
    assert (x["name"], x["datatype"], list(map(int, x["shape"]))) == ("x", "FP32", [-1, 3])
    extensions = client.get_server_metadata()["extensions"]
    assert "system_shared_memory" in extensions and "cuda_shared_memory" not in extensions


def test_a_config_is_completed_from_the_model(served):
    config = served.client("http").get_model_config("negate")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [-1, 3])
    assert config["input"][0]["data_type"] == "TYPE_FP32"
    assert served.client("grpc").triton.get_model_config("batched").config.input[0].dims == [3]


def test_only_the_outputs_that_are_asked_for_come_back(client):
    everything = client.run("negate", {"x": X})
    assert_array_equal(everything.as_numpy("y"), -X)
    assert_array_equal(everything.as_numpy("z"), abs(X))
    one = client.run("negate", {"x": X}, ["z"], request_id="mine", model_version="1")
    assert one.as_numpy("y") is None
    response = one.get_response() if client.protocol == "http" else one.get_response(as_json=True)
    assert (response["id"], response["model_version"]) == ("mine", "1")


@pytest.mark.parametrize("shape", [(2, 3), (0, 3)])
@pytest.mark.parametrize("datatype", DTYPES)
def test_every_datatype_makes_the_round_trip(client, datatype, shape):
    if datatype == "BYTES":
        values = np.array([b"", b"a\0b\0", b"\xff\xfe", "é".encode(), b"\0", b"z" * 300], object)
    else:
        values = np.array([0, 1, 2, 3, 100, 127], DTYPES[datatype])
    array = values[: shape[0] * 3].reshape(shape)
    tensor = client.module.InferInput(datatype, shape, datatype)
    try:
        tensor.set_data_from_numpy(array)
    except InferenceServerException:  # older clients hold BF16 as float32
        tensor.set_data_from_numpy(array.astype(np.float32))
    result = client.infer("echo", [tensor]).as_numpy(datatype)
    assert result.shape == shape and result.tolist() == array.tolist()


def test_a_saved_model_takes_and_gives_text(client):
    result = client.run("twice", {"s": np.array(["é".encode(), b""], object)})
    assert result.as_numpy("t").tolist() == ["éé".encode(), b""]


def test_an_empty_batch_gives_empty_outputs(client):
    assert client.run("batched", {"x": X[:0]}).as_numpy("y").shape == (0, 3)


def test_a_message_may_exceed_four_megabytes(client):
    x = np.arange(1_500_000, dtype=np.float32).reshape(-1, 3)
    assert_array_equal(client.run("negate", {"x": x}, ["y"]).as_numpy("y"), -x)


def test_a_message_may_not_exceed_the_limit(served):
    with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
        served.client("grpc").run("negate", {"x": np.zeros((800_000, 3), np.float32)})


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
@pytest.mark.parametrize("rows", [1, 30_000])
def test_bodies_may_be_compressed(client, algorithm, rows):
    names = ["request_", "response_"] if client.protocol == "http" else [""]
    options = {f"{name}compression_algorithm": algorithm for name in names}
    x = np.tile(X, (rows, 1))
    assert_array_equal(client.run("negate", {"x": x}, **options).as_numpy("y"), -x)
    refused(client, "400", "no input 'w'", lambda: client.run("negate", {"w": X}, **options))


def test_classification_ranks_each_row_and_adds_labels(client):
    def classes(model, count):
        output = client.module.InferRequestedOutput("y", class_count=count)
        return client.run(model, {"x": X}, [output]).as_numpy("y").tolist()

    assert classes("batched", 2) == [
        [b"2.000000:1:dog", b"-1.000000:0:cat"],
        [b"6.000000:2", b"4.000000:0:cat"],
    ]
    assert classes("negate", 1) == [b"6.000000:5"]
    assert len(classes("negate", 99)) == 6


@pytest.mark.parametrize(
    ("model", "inputs", "outputs", "status", "cause"),
    [
        ("absent", {"x": X}, [], "404", "Request for unknown model: 'absent'"),
        ("broken", {"x": X}, [], "404", "'broken' isn't available.*ONNX"),
        ("negate", {"xx": X}, [], "400", "no input 'xx'.*did you mean 'x'"),
        ("subtract", {"a": X}, [], "400", "'b' is missing"),
        ("subtract", {"a": X, "b": np.tile(X, (2, 1))}, [], "400", "'b' has shape"),
        ("negate", {"x": X}, ["w"], "400", "no output 'w'"),
        ("negate", {"x": X}, ["y", "y"], "400", "'y' is asked for twice"),
        ("negate", {"x": X.astype("int32")}, [], "400", "'x' is INT32, but the model takes FP32"),
        ("negate", {"x": X.T.copy()}, [], "400", r"shape \[3, 2\], but the model takes \[-1, 3\]"),
        ("batched", {"x": np.tile(X, (3, 1))}, [], "400", "is 6, but max_batch_size is 4"),
        ("twice", {"s": np.array([b"\xff"], object)}, [], "400", "not valid UTF-8"),
        ("counter", {"n": np.int32([1])}, [], "400", "decoupled"),
    ],
)
def test_a_bad_request_is_told_why(client, model, inputs, outputs, status, cause):
    refused(client, status, cause, lambda: client.run(model, inputs, outputs))


def test_model_control_is_off_by_default(client):
    refused(client, "403", "--allow-model-control", lambda: client.load_model("negate"))
    refused(client, "403", "--allow-model-control", lambda: client.unload_model("negate"))


@pytest.mark.parametrize("name", ["../negate", "..", "a/../../b", "a\\b"])
def test_a_name_cannot_climb_out_of_the_repository(client, name):
    refused(client, "400", "can't be a model's name", lambda: client.load_model(name))
    refused(client, "400", "can't be a model's name", lambda: client.run(name, {"x": X}))


def test_there_is_no_cuda_memory_to_unregister(client):
    client.unregister_cuda_shared_memory()
    assert not client.get_cuda_shared_memory_status()
    refused(client, "400", "CUDA", lambda: client.register_cuda_shared_memory("r", b"AAAA", 0, 4))


def test_statistics_count_requests_rows_and_failures(client):
    def counts():
        [model] = client.get_inference_statistics("batched")["model_stats"]
        times = model["inference_stats"]
        assert {"cache_hit", "cache_miss", "queue", "compute_input"} <= times.keys()
        totals = [model.get(name, 0) for name in ("inference_count", "execution_count")]
        return np.int64([*totals, *(times[x].get("count", 0) for x in ("success", "fail"))])

    before = counts()
    client.run("batched", {"x": X})
    refused(client, "400", "no input", lambda: client.run("batched", {"w": X}))
    assert (counts() - before).tolist() == [2, 1, 1, 1]
    assert len(client.get_inference_statistics()["model_stats"]) == 8


def test_metrics_have_the_names_that_triton_gives_them(served):
    served.client("http").run("negate", {"x": X})
    status, text = served.fetch("/metrics", port=served.endpoints.metrics_port)
    lines = text.decode().splitlines()
    values = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    successes = served.server.model("negate").statistics.successes
    assert status == 200 and "# TYPE nv_inference_count counter" in lines
    assert float(values['nv_inference_request_success{model="negate",version="1"}']) == successes
    assert float(values['nv_inference_pending_request_count{model="negate",version="1"}']) == 0
