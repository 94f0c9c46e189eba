"""What a route's handler is given, and the replies that it can make beyond plain JSON."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorkiln.serve.http.json_codec import Reply, json_reply
from tensorkiln.serve.protocol import ServeError, Status
from tensorkiln.serve.served_model import as_serve_error
from tensorkiln.serve.server import Server

Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Headers = Mapping[bytes, bytes]

T = TypeVar("T")


@dataclass(slots=True)
class Call:
    server: Server
    headers: Headers
    body: bytes
    receive: Receive
    name: str  # of the model or the region, if the path has one
    version: int | None
    request_id: str = ""  # for the request log, if the handler finds one


Handler = Callable[[Call], Awaitable[Reply]]


def error_reply(cause: Exception) -> Reply:
    error = as_serve_error(cause)
    answer = json_reply({"error": str(error)}, error.status.http)
    if error.status is Status.UNAUTHENTICATED:
        answer.headers = [(b"www-authenticate", b"Bearer")]
    return answer


def event_stream(events: AsyncGenerator[bytes | list[bytes], None]) -> Reply:
    """Server-sent events, each of one line, such as JSON. A list of them is sent in one piece.

    The next event is asked for only when the client has room for it. If the client goes, the
    generator is cancelled or closed, so its `finally` can stop the work.
    """

    async def framed() -> AsyncGenerator[bytes, None]:
        async with aclosing(events):
            async for event in events:
                lines = event if isinstance(event, list) else [event]
                yield b"".join([b"data: %s\n\n" % line for line in lines])

    headers = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]  # for proxies
    return Reply((), b"text/event-stream; charset=utf-8", headers, stream=framed())


async def unless_client_goes(receive: Receive, work: Awaitable[T]) -> T:
    """Await `work`, but cancel it if the client hangs up. The body must have been read."""
    working, hang_up = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, hang_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        hang_up.cancel()
        if working.cancel():
            await asyncio.wait([working])
    if working.cancelled():
        raise ServeError("The client has gone.", Status.CANCELLED)
    return working.result()
