"""Answers a small inference request straight from the parser's callbacks.

The ASGI road costs a task, a timer and three more turns of the event loop, which is more than a
small model takes. Whatever is compressed, chunked, large or otherwise unusual still goes that way.
"""

import asyncio
from collections.abc import Callable
from functools import lru_cache, partial
from http import HTTPStatus
from typing import NamedTuple

from tensorkiln.serve.backend import Request, Response, ServeError
from tensorkiln.serve.http import messages, routes
from tensorkiln.serve.http.bodies import Headers, Reply, preferred_encoding
from tensorkiln.serve.model import Model, as_serve_error
from tensorkiln.serve.server import Server

LARGEST_BODY = 1 << 16  # beyond which uvicorn stops reading until the application has asked

_UNUSUAL = frozenset({b"content-encoding", b"expect", b"upgrade"})
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


Send = Callable[[list[bytes | memoryview]], None]


class Head(NamedTuple):
    name: str
    version: int | None
    headers: Headers
    length: int  # of the body


def plain_head(url: bytes, headers: Headers, max_body: int) -> Head | None:
    """Of a POST, if it can take the shortcut."""
    length = headers.get(b"content-length", b"")
    if not (length.isdigit() and len(length) < 8 and _UNUSUAL.isdisjoint(headers)):
        return None
    if int(length) > min(LARGEST_BODY, max_body):
        return None
    if (accepted := headers.get(b"accept-encoding")) and preferred_encoding(accepted):
        return None
    return Head(*model, headers, int(length)) if (model := _model_at(url)) else None


class Shortcut:
    """One request. To uvicorn it is a `RequestResponseCycle`, whose attributes these are."""

    message_event = asyncio.Event()  # nothing waits for it
    body = b""
    more_body = keep_alive = True
    response_started = response_complete = disconnected = False

    def __init__(self, server: Server, head: Head) -> None:
        self._server, self.head = server, head
        self.request: Request | None = None  # while the model has it

    def start(self, send: Send) -> None:
        """The body is complete. `send` is given the response, perhaps before this returns."""
        server, (name, version, headers, _), body = self._server, self.head, self.body
        self.body, self.more_body = b"", False
        try:
            if server.settings.token:
                server.authorize(headers.get(b"authorization", b""))
            model = server.model(name, version)
            decoded = routes.decode_inference(server, model, headers, body)
        except Exception as error:
            send(self._finish(routes.error_reply(as_serve_error(error))))
        else:
            self.request = decoded.request
            model.submit(decoded.request, partial(self._respond, send, model, decoded))

    def _respond(
        self, send: Send, model: Model, decoded: messages.Decoded, response: Response
    ) -> None:
        try:
            reply = routes.inference_reply(model, decoded, response)
        except Exception as error:
            reply = routes.error_reply(as_serve_error(error))
        send(self._finish(reply))

    def _finish(self, reply: Reply) -> list[bytes | memoryview]:
        self.request, self.response_started, self.response_complete = None, True, True
        head = _head(reply.status, reply.content_type, sum(map(len, reply.parts)))
        for header in reply.headers:
            head += b"%s: %s\r\n" % header
        return [head + (b"\r\n" if self.keep_alive else b"connection: close\r\n\r\n"), *reply.parts]


@lru_cache(1024)
def _head(status: int, content_type: bytes, size: int) -> bytes:
    fields = status, _PHRASES.get(status, b""), content_type, size
    return b"HTTP/1.1 %d %s\r\ncontent-type: %s\r\ncontent-length: %d\r\n" % fields


@lru_cache(1024)
def _model_at(url: bytes) -> tuple[str, int | None] | None:
    if not url.isascii() or not {*b"%?#"}.isdisjoint(url):
        return None
    try:
        _, handler, name, version = routes.route(url.decode())
    except ServeError:
        return None
    return (name, version) if handler is routes.infer else None
