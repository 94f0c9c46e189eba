"""Small requests take a fast path past ASGI, and clients mustn't be able to tell."""

import contextlib
import json
import socket
import threading

import numpy as np
import pytest
from serving import eventually, negation, serving, write_model

DETOUR = "Content-Encoding: identity\r\n"  # which changes nothing but the road


def post(model, tensor, header="", **fields):
    body = json.dumps({"inputs": [tensor], **fields})
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\n{header}Content-Length: {len(body)}\r\n"
    return f"{head}\r\n{body}".encode()


def row(value):
    return {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [value] * 3}


def gate(path):
    return {"name": "path", "datatype": "BYTES", "shape": [1], "data": [str(path)]}


@contextlib.contextmanager
def connected(served):
    address = ("127.0.0.1", served.endpoints.http_port)
    with socket.create_connection(address, 60) as client, client.makefile("rb") as replies:
        yield client.sendall, replies


def read(replies):
    status = int(replies.readline().split()[1])
    headers = dict(line.rstrip().split(b": ") for line in iter(replies.readline, b"\r\n"))
    return status, headers, replies.read(int(headers[b"content-length"]))


@pytest.mark.parametrize(
    ("model", "tensor", "is_binary", "status"),
    [
        ("negate", row(1), False, 200),
        ("negate/versions/1", row(1), True, 200),
        ("negate", row("one"), False, 400),
        ("negate", gate("."), False, 400),
        ("negate/versions/2", row(1), False, 404),
        ("counter", row(1), False, 400),
    ],
)
def test_both_roads_give_the_same_response(served, model, tensor, is_binary, status):
    answers, parameters = [], {"binary_data_output": is_binary}
    with connected(served) as (send, replies):
        for header in ("", DETOUR, ""):
            send(post(model, tensor, header, parameters=parameters))
            answers.append(read(replies))
    assert answers == [answers[1]] * 3 and answers[0][0] == status


def test_a_small_request_never_reaches_asgi(served, monkeypatch):
    monkeypatch.delattr("tensorkiln.serve.http.asgi.App._answer")
    assert served.fetch("/v2/models/negate/infer", {"inputs": [row(1)]})[0] == 200


@pytest.mark.parametrize("piece", [1, 97, 10_000])
def test_pipelined_requests_are_answered_in_order(served, piece):
    random = np.random.default_rng(piece)
    models, headers = random.choice(["negate", "none"], 20), random.choice(["", "", DETOUR], 20)
    sent = b"".join(post(x, row(n), headers[n]) for n, x in enumerate(models))
    with connected(served) as (send, replies):
        for start in range(0, len(sent), piece):
            send(sent[start : start + piece])
        for n, model in enumerate(models):
            status, _, body = read(replies)
            assert (
                status == 404
                if model == "none"
                else json.loads(body)["outputs"][1]["data"] == [n] * 3
            )


@pytest.mark.parametrize("header", ["", DETOUR])
def test_hanging_up_cancels_on_either_road(served, tmp_path, header):
    model = served.server.model("gate")
    with connected(served) as (send, _):
        send(post("gate", gate(tmp_path / "open"), header))
        eventually((tmp_path / "open.waiting").exists)
    eventually(lambda: all(request.is_cancelled for request in model.requests))
    (tmp_path / "open").touch()
    eventually(lambda: not model.requests)


def test_a_client_may_ask_for_the_connection_to_close(served):
    with connected(served) as (send, replies):
        send(post("negate", row(1), "Connection: close\r\n"))
        assert read(replies)[0] == 200 and replies.read() == b""


def test_a_repeated_head_may_have_another_body(served):
    with connected(served) as (send, replies):
        for value in (1, 2, 3, 40, 50, 6):
            send(post("negate", row(value)))
            assert json.loads(read(replies)[2])["outputs"][1]["data"] == [value] * 3


def test_a_repeated_head_inside_a_body_is_only_data(served):
    request = post("negate", row(1))
    with connected(served) as (send, replies):
        send(request)
        assert read(replies)[0] == 200
        send(b"POST /v2/repository/index HTTP/1.1\r\nContent-Length: %d\r\n" % len(request))
        send(b"Expect: 100-continue\r\n\r\n")
        assert b" 100 " in replies.readline() + replies.readline()
        send(request)
        assert b"malformed JSON" in read(replies)[2]


def test_a_chunked_body_may_have_trailers(served):
    head, _, body = post("negate", row(7)).partition(b"\r\n\r\n")
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(x), x) for x in (body[:9], body[9:]))
    head = head.partition(b"Content-Length")[0] + b"Transfer-Encoding: chunked\r\n\r\n"
    with connected(served) as (send, replies):
        send(2 * (head + chunks + b"0\r\nContent-Encoding: br\r\n\r\n"))
        for _ in range(2):
            assert json.loads(read(replies)[2])["outputs"][1]["data"] == [7] * 3


@pytest.mark.parametrize("piece", [1, 10_000])
def test_offers_to_upgrade_are_declined_however_they_arrive(served, piece):
    offer = "Connection: Upgrade\r\nUpgrade: h2c\r\n"
    sent = b"".join(post("negate", row(n), offer) for n in range(3))
    with connected(served) as (send, replies):
        for start in range(0, len(sent), piece):
            send(sent[start : start + piece])
        for n in range(3):
            assert json.loads(read(replies)[2])["outputs"][1]["data"] == [n] * 3


@pytest.mark.parametrize("data", [b"hello\r\n\r\n", b"CONNECT 127.0.0.1:1 HTTP/1.1\r\n\r\n"])
def test_what_cannot_be_parsed_ends_the_connection(served, data):
    with connected(served) as (send, replies):
        send(data)
        assert read(replies)[0] == 400 and replies.read() == b""
    with connected(served) as (send, replies):
        send(post("negate", row(1)) + data)
        assert read(replies)[0] == 200
        assert not replies.read().startswith(b"HTTP/1.1 200")


def test_head_gets_no_body_and_http_1_0_no_second_request(served):
    with connected(served) as (send, replies):
        send(b"HEAD /v2 HTTP/1.1\r\n\r\nGET /v2/models/neg%61te?x=1 HTTP/1.0\r\n\r\n")
        assert b" 200 " in b"".join(iter(replies.readline, b"\r\n"))
        assert json.loads(read(replies)[2])["name"] == "negate" and replies.read() == b""


def test_a_refused_body_is_skipped(served):
    with connected(served) as (send, replies):
        send(b"POST /v1 HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n")
        assert read(replies)[0] == 404
        send(bytes(1_000_000) + post("negate", row(1)))
        assert read(replies)[0] == 200


def test_a_client_that_reads_late_is_made_to_wait(served):
    tensor = {"name": "x", "datatype": "FP32", "shape": [7000, 3], "data": [1] * 21_000}
    request = post("negate", tensor, parameters={"binary_data_output": True})
    statistics, count = served.server.model("negate").statistics, 300
    before = statistics.successes
    with connected(served) as (send, replies):
        sender = threading.Thread(target=send, args=[request * count])
        sender.start()
        for done in range(count):
            assert statistics.successes - before < done + count / 2
            assert read(replies)[0] == 200
            served.fetch("/v2/models/negate/stats")  # gives the server time to run ahead
        sender.join()


def test_the_token_guards_the_fast_path(tmp_path):
    write_model(tmp_path, "negate", negation())
    with serving(tmp_path, token="secret") as served, connected(served) as (send, replies):
        for token in ("secret", "secret", "sacred", "sacred", "secret", ""):
            send(post("negate", row(1), f"Authorization: Bearer {token}\r\n" if token else ""))
            assert read(replies)[0] == (200 if token == "secret" else 401)


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    write_model(models := tmp_path_factory.mktemp("models"), "negate", negation())
    with serving(models, max_header=1000, client_timeout=0.4, idle_timeout=0.4) as served:
        yield served


@pytest.mark.parametrize(
    "data",
    [
        b"GET /v2 HTTP/1.1\r\nCookie: %s\r\n\r\n" % (b"a" * 1000),
        b"GET /v2 HTTP/1.1\r\n" + b"A: b\r\n" * 200 + b"\r\n",
        b"GET /" + b"a" * 2000,
        b"GET /v2 HTTP/1.1\r\nCookie: " + b"a" * 4_000_000,
        b"POST /v2/repository/index HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nA: "
        + b"a" * 1_000_000,
    ],
    ids=["long", "many", "path", "endless", "trailer"],
)
def test_headers_are_limited(strict, data):
    with connected(strict) as (send, replies):
        send(data)
        status, _, body = read(replies)
        assert status == 431 and b"--max-header" in body and replies.read() == b""


@pytest.mark.parametrize("length", [0, 20, -5])
def test_a_half_sent_request_is_not_held_for_ever(strict, length):
    with connected(strict) as (send, replies):
        send(post("negate", row(1))[:length])
        assert read(replies)[0] == 408 and replies.read() == b""


def test_an_idle_connection_closes_only_if_that_is_asked_for(strict, served):
    with connected(served) as kept, connected(strict) as closed:
        for send, replies in (kept, closed):
            send(post("negate", row(1)))
            assert read(replies)[0] == 200
        assert closed[1].read() == b""
        kept[0](post("negate", row(1)))
        assert read(kept[1])[0] == 200


def test_connections_are_limited_on_each_port(tmp_path):
    with serving(tmp_path, max_connections=1) as served:
        with connected(served) as (send, replies):
            send(b"GET /v2 HTTP/1.1\r\n\r\n")
            assert read(replies)[0] == 200
            assert served.fetch("/v2")[0] == 503 and "process_" in served.metrics()
        eventually(lambda: served.fetch("/v2")[0] == 200)


def test_a_hang_up_behind_pipelined_requests_is_noticed(served, tmp_path):
    model = served.server.model("gate")
    with connected(served) as (send, _):
        send(3 * post("gate", gate(tmp_path / "open")))
        eventually((tmp_path / "open.waiting").exists)
    eventually(lambda: all(request.is_cancelled for request in model.requests))
    (tmp_path / "open").touch()
    eventually(lambda: not model.requests)
