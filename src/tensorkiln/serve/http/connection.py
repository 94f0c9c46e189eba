"""Adjusts how uvicorn treats connections. It uses internals, hence the upper bound on uvicorn."""

import asyncio
import re
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tensorkiln.serve.http.shortcut import Shortcut, plain_head
from tensorkiln.serve.server import Server

_SMALL = 4096  # bytes. Copying so few costs less than having the event loop gather them.
_GAP = b"\r\n\r\n"  # between a head and a body
_UPGRADE = re.compile(rb"\r\nupgrade: *h2c", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _Joining(transport))

    def data_received(self, data: bytes) -> None:
        """Java's client offers HTTP/2 by default, and uvicorn would decline by losing the body."""
        if (self.cycle is None or not self.cycle.more_body) and b"h2c" in data:
            head, gap, body = data.partition(_GAP)
            data = _UPGRADE.sub(b"", head) + gap + body
        super().data_received(data)


class InferenceConnection(Connection):
    """Lets requests take the shortcut. uvicorn queues any that come while one is unanswered."""

    cycle: Any

    def __init__(self, server: Server, **options: Any) -> None:
        super().__init__(**options)
        self._server = server
        self._shortcut: Shortcut | None = None  # while it is unanswered
        self._parsed = self.scope  # of the last request that came to its end
        self._head, self._size = b"", -1  # of the last request, if it can be repeated

    def data_received(self, data: bytes) -> None:
        """Clients mostly repeat a request's head to the byte, and then it needn't be parsed."""
        last = self.cycle
        if len(data) == self._size and data.startswith(self._head) and self._is_free():
            self._shortcut = self.cycle = shortcut = Shortcut(self._server, last.head)
            shortcut.body = data[len(self._head) :]
            shortcut.start(self._send)
            return
        was_between, self._size = self.scope is self._parsed, -1
        super().data_received(data)
        now = self.cycle
        if was_between and now is not last and type(now) is Shortcut and not now.more_body:
            end = data.find(_GAP) + len(_GAP)
            if end + now.head.length == len(data):  # so it was one whole request
                self._head, self._size = data[:end], len(data)

    def _is_free(self) -> bool:
        return (self.cycle is None or self.cycle.response_complete) and not self.flow.write_paused

    def on_headers_complete(self) -> None:
        parser = self.parser
        if (
            self._is_free()
            and self.scheme == "http"  # encrypting a large response at one go would stall the rest
            and parser.get_method() == b"POST"
            and parser.get_http_version() == "1.1"
            and parser.should_keep_alive()
            and (head := plain_head(self.url, dict(self.headers), self._server.settings.max_body))
        ):
            self._shortcut = self.cycle = Shortcut(self._server, head)
        else:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._parsed = self.scope
        if (shortcut := self._shortcut) and shortcut.more_body:
            shortcut.start(self._send)
        else:
            super().on_message_complete()

    def _send(self, response: list[bytes | memoryview]) -> None:
        shortcut, self._shortcut = self._shortcut, None
        if not shortcut or self.transport.is_closing():
            return
        self.transport.writelines(response)
        if not shortcut.keep_alive:
            self.transport.close()
        elif self.pipeline:
            self.on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        shortcut, self._shortcut = self._shortcut, None
        super().connection_lost(exc)
        if shortcut and shortcut.request:
            shortcut.request.cancel()


class _Joining:
    """A transport that holds each write until the next, or until the event loop has its turn.

    Sent apart, a response's head and body each wake the client, which costs more than all we do.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._held = transport, b""
        self._soon = asyncio.get_running_loop().call_soon
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._held:
            self._held += data
            self._flush()
        else:
            self._held = data
            self._soon(self._flush)

    def writelines(self, parts: list[bytes | memoryview]) -> None:
        if self._held:
            self._flush()
        if len(parts) == 2 and len(parts[1]) <= _SMALL:
            self._transport.write(b"".join(parts))
        else:
            self._transport.writelines(parts)

    def _flush(self) -> None:
        data, self._held = self._held, b""
        if data and not self.is_closing():
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        self._flush()  # it may be about to close
        return getattr(self._transport, name)
