"""Streamed replies, through a route of the tests' own."""

import asyncio
import contextlib
import http.client
import itertools
import time
from types import SimpleNamespace

import pytest
from serving import eventually

from tensorkiln.serve.http import asgi
from tensorkiln.serve.http.call import event_stream


@pytest.fixture
def source(monkeypatch):
    """/events sends `source.events`, and then waits for ever if it `stalls`."""
    source = SimpleNamespace(events=(), stalls=False, sent=0, is_closed=False)

    async def events():
        try:
            for event in source.events:
                source.sent += 1
                yield event
            if source.stalls:
                await asyncio.Event().wait()
        finally:
            source.is_closed = True

    async def handler(call):
        return event_stream(events())

    monkeypatch.setattr(asgi, "_ROUTES", [("GET", "/events", handler), *asgi._ROUTES])
    yield source
    asgi.find_route.cache_clear()


@pytest.fixture
def connection(served):
    opened = http.client.HTTPConnection("127.0.0.1", served.endpoints.http_port, timeout=60)
    with contextlib.closing(opened):
        yield opened


@pytest.mark.parametrize("headers", [{}, {"Connection": "close"}, {"Accept-Encoding": "gzip"}])
def test_events_arrive_whole_and_the_connection_is_reused(source, connection, headers):
    source.events = [b'{"n":1}', b"[DONE]"]
    for _ in range(2):
        connection.request("GET", "/events", headers=headers)
        reply = connection.getresponse()
        assert reply.headers.get_content_type() == "text/event-stream"
        assert reply.read() == b'data: {"n":1}\n\ndata: [DONE]\n\n'


def test_a_hang_up_closes_a_stream_that_has_nothing_to_send(source, connection):
    source.events, source.stalls = [b"first"], True
    connection.request("GET", "/events")
    with connection.getresponse() as reply:
        assert reply.readline() == b"data: first\n" and not source.is_closed
    connection.close()
    eventually(lambda: source.is_closed)


def test_a_client_that_reads_nothing_holds_the_stream_back(source, connection):
    source.events = itertools.repeat(bytes(1 << 18), 1000)
    connection.request("GET", "/events")
    with connection.getresponse():
        time.sleep(0.3)
        assert 0 < source.sent < 100  # which is far more than the sockets hold
    connection.close()
    eventually(lambda: source.is_closed)
    assert source.sent < 100
