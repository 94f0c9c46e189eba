"""Triton's generate routes."""

import json

import pytest

NAMES = {"model_name": "counter", "model_version": "1"}


def events(served, n):
    status, body = served.fetch("/v2/models/counter/generate_stream", {"n": n})
    assert status == 200 and body.endswith(b"\n\n" * bool(n))
    return [json.loads(line.removeprefix(b"data: ")) for line in body.split(b"\n\n")[:-1]]


def test_members_are_inputs_by_their_names(served):
    body = {"id": "7", "s": "é\n", "parameters": {"temperature": 0.5, "stop": None}}
    status, reply = served.fetch("/v2/models/twice/generate", body)
    assert status == 200
    assert json.loads(reply) == {
        "id": "7",
        "model_name": "twice",
        "model_version": "1",
        "t": "é\né\n",
    }


@pytest.mark.parametrize("body", [{"x": [1, 2, 3]}, {"parameters": {"x": [[1, 2, 3]]}}])
@pytest.mark.parametrize("model", ["negate", "batched/versions/1"])
def test_an_array_takes_the_models_shape(served, model, body):
    assert json.loads(served.fetch(f"/v2/models/{model}/generate", body)[1])["y"] == [-1, -2, -3]


def test_a_stream_has_an_event_for_each_response_and_for_a_late_error(served):
    counted = [NAMES | {"i": [n] * 3} for n in range(3)]
    assert events(served, 0) == [] and events(served, 3) == counted
    assert events(served, 5) == [*counted, {"error": "three is too many"}]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("counter/generate", {"n": 2}, "several responses"),
        ("counter/generate", {"n": 0}, "no response"),
        ("counter/generate_stream", {}, "'n' is missing"),
        ("counter/generate_stream", {"n": "two"}, "is INT32"),
        ("negate/generate", {"x": [1, 2]}, "has 2 elements"),
        ("negate/generate", {"xs": [1, 2, 3]}, "'xs' isn't an input"),
        ("negate/generate", b"[]", "JSON is wrong"),
    ],
)
def test_an_error_before_the_first_response_sets_the_status(served, path, body, message):
    status, reply = served.fetch(f"/v2/models/{path}", body)
    assert status == 400 and message in json.loads(reply)["error"]
