"""Two adjustments to how uvicorn treats a connection."""

import asyncio
import re
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_UPGRADE = re.compile(rb"\r\nupgrade: *h2c", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _Joining(transport))

    def data_received(self, data: bytes) -> None:
        """Java's client offers HTTP/2 by default, and uvicorn would decline by losing the body."""
        if (self.cycle is None or not self.cycle.more_body) and b"h2c" in data:
            head, gap, body = data.partition(b"\r\n\r\n")
            data = _UPGRADE.sub(b"", head) + gap + body
        super().data_received(data)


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

    def _flush(self) -> None:
        data, self._held = self._held, b""
        if data and not self.is_closing():
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        self._flush()  # it may be about to close
        return getattr(self._transport, name)
