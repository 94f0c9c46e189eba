"""Batching, queue limits and optional inputs, for ONNX models."""

import asyncio

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from serving import negation, on_loop, onnx_model, serving, write_model

from tensorkiln.serve.protocol import Request, Status

BATCHING = "max_batch_size: 4 dynamic_batching {{ max_queue_delay_microseconds: 50000000 {} }}"
DEFAULTED = """
    <ir_version: 10, opset_import: ["" : 21]>
    g (float[n] x, float[1] bias) => (float[n] y) <float[1] bias = {10}> { y = Add(x, bias) }
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    write_model(models, "joined", negation(), BATCHING.format(""))
    policy = "default_queue_policy { max_queue_size: 2 allow_timeout_override: true }"
    write_model(models, "short", negation(), BATCHING.format(policy))
    mixing = onnx_model(lambda op, x: {"y": op.Softmax(x, axis=0)}, x=("float32", ("batch", 3)))
    write_model(models, "mixing", mixing, BATCHING.format(""))
    lookup = onnx_model(
        lambda op, i: {"y": op.Gather(np.float32([5, 6]), i)}, i=("int64", ("n", 1))
    )
    write_model(models, "lookup", lookup, BATCHING.format(""))
    free = onnx_model(lambda op, x: {"y": op.Neg(x)}, x=("float32", ("batch", "n")))
    write_model(models, "ordered", free, BATCHING.format("preserve_ordering: true"))
    defaulted = onnx.parser.parse_model(DEFAULTED).SerializeToString()
    write_model(models, "defaulted", defaulted, 'input { name: "bias" optional: true }')
    with serving(models) as served:
        yield served


def answers(served, name, requests, cancelled=()):
    async def ask():
        futures = [served.server.model(name).ask(request) for request in requests]
        for position in cancelled:
            requests[position].cancel()
        return await asyncio.gather(*futures)

    return on_loop(ask())


def row(value, **fields):
    return Request({"x": np.full((1, 3), value, np.float32)}, **fields)


def test_requests_are_joined_and_each_gets_its_own_rows(served):
    responses = answers(served, "joined", [row(n) for n in range(8)])
    assert [x.outputs["y"].tolist() for x in responses] == [[[-n] * 3] for n in range(8)]
    report = served.server.model("joined").statistics.report()
    assert (report["inference_count"], report["execution_count"]) == (8, 2)
    assert [batch["batch_size"] for batch in report["batch_stats"]] == [4]


def test_a_full_queue_refuses_and_a_waiting_request_may_expire_or_be_cancelled(served):
    requests = [row(0, timeout=0.5), row(1), row(2)]
    expired, cancelled, refused = (x.error for x in answers(served, "short", requests, [1]))
    assert (expired.status, refused.status) == (Status.UNAVAILABLE, Status.UNAVAILABLE)
    assert "timeout expired" in str(expired) and "is full" in str(refused)
    assert cancelled.status == Status.CANCELLED


def test_rows_that_affect_each_other_are_never_joined(served):
    for response in answers(served, "mixing", [row(n) for n in range(4)]):
        assert_array_equal(response.outputs["y"], 1)


def test_a_bad_row_fails_only_its_own_request(served):
    responses = answers(served, "lookup", [Request({"i": np.int64([[n]])}) for n in (0, 7, 1, 0)])
    assert [x.error.status if x.error else x.outputs["y"].item() for x in responses] == [
        *(5, Status.INVALID, 6, 5)
    ]


def test_preserve_ordering_holds_back_a_batch_that_overtakes(served):
    model, order = served.server.model("ordered"), []

    async def overtake():
        first, full = (Request({"x": np.ones(shape, np.float32)}) for shape in [(1, 1), (4, 2)])
        model.submit(first, lambda _: order.append("first"))
        model.submit(full, lambda _: order.append("full"))
        while not model.statistics.executions:
            await asyncio.sleep(0.01)
        first.cancel()
        await model.idle()

    on_loop(overtake())
    assert order == ["first", "full"]


def test_an_input_with_a_default_may_be_optional(client):
    x = np.float32([1, 2])
    assert_array_equal(client.run("defaulted", {"x": x}).as_numpy("y"), x + 10)
    assert_array_equal(client.run("defaulted", {"x": x, "bias": x[:1]}).as_numpy("y"), x + 1)


ENDLESS = """
    <ir_version: 10, opset_import: ["" : 21]>
    g (int64[1] n, float[1] x) => (float[1] y) {
      y = Loop(n, "", x) <body = b (int64 i, bool c, float[1] u) => (bool c, float[1] v) {
        v = Neg(u)
      }>
    }
"""


def test_a_run_in_flight_ends_with_its_request_or_the_drain(tmp_path):
    write_model(tmp_path, "loop", onnx.parser.parse_model(ENDLESS).SerializeToString())

    def looping(trips):
        return Request({"n": np.int64([trips]), "x": np.float32([2])})

    async def start(model, request):
        answer = model.ask(request)
        while not model.backend._running:
            await asyncio.sleep(0.01)
        return answer

    async def cancel_and_go_on(model):
        answer = await start(model, endless := looping(2**62))
        endless.cancel()
        assert (await answer).error.status == Status.CANCELLED
        assert (await model.ask(looping(3))).outputs["y"].tolist() == [-2]
        return [await start(model, looping(2**62))]

    with serving(tmp_path, drain_timeout=0.1) as served:
        [left] = on_loop(cancel_and_go_on(served.server.model("loop")))
    assert on_loop(asyncio.wait_for(left, 60)).error.status == Status.CANCELLED
