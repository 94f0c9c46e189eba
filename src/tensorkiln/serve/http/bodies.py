"""Receives and sends the bodies of HTTP messages, compressed or not."""

import asyncio
import json
import re
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from tensorkiln.serve.backend import ServeError, Status

T = TypeVar("T")
Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Headers = Mapping[bytes, bytes]

JSON = b"application/json"

_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
# More than this is sent in pieces, and compressed off the event loop, so that others get a turn.
_PIECE = 1 << 18


@dataclass(slots=True)
class Reply:
    parts: Sequence[bytes | memoryview] = ()
    content_type: bytes = JSON
    headers: Sequence[tuple[bytes, bytes]] = ()
    status: int = 200


def json_reply(value: object, status: int = 200) -> Reply:
    return Reply([json.dumps(value, separators=(",", ":")).encode()], status=status)


def decode_json(text: bytes | memoryview, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        try:
            return decoder.decode(text)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # Python's slower parser also takes NaN, Infinity and byte-order marks.
            value = json.loads(bytes(text))
            msgspec.json.encode(value)  # but lets half a surrogate pair through
            converted: T = msgspec.convert(value, decoder.type)
            return converted
    except msgspec.ValidationError as error:
        raise ServeError(f"The request's JSON is wrong: {error}.") from None
    except ValueError as error:
        raise ServeError(f"The request is malformed JSON: {error}.") from None
    except RecursionError:
        raise ServeError("The request's JSON is nested too deeply.") from None


def header_number(headers: Headers, name: bytes) -> int | None:
    if (text := headers.get(name)) is None:
        return None
    if not text.isdigit() or len(text) > 20:
        raise ServeError(
            f"{name.decode().title()} must be a number, not {text.decode('latin-1')!r}."
        )
    return int(text)


async def receive_body(receive: Receive, headers: Headers, limit: int) -> bytes:
    if (header_number(headers, b"content-length") or 0) > limit:
        raise _too_large(limit)
    pieces, size, has_more = [], 0, True
    while has_more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ServeError("The client has gone.", Status.CANCELLED)
        pieces.append(piece := message.get("body", b""))
        if (size := size + len(piece)) > limit:
            raise _too_large(limit)
        has_more = message.get("more_body", False)
    body = b"".join(pieces)
    encoding = headers.get(b"content-encoding", b"identity").lower()
    if encoding == b"identity" or not body:
        return body
    return await asyncio.to_thread(decompress, body, encoding, limit)


def decompress(body: bytes, encoding: bytes, limit: int) -> bytes:
    name = encoding.decode("latin-1")
    if encoding not in _WINDOW_BITS:
        raise ServeError(f"The Content-Encoding is '{name}'. Expected gzip or deflate.")
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        data = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise ServeError(f"The body isn't valid {name}: {error}.") from None
    if len(data) > limit:
        raise _too_large(limit, " once decompressed")
    if not stream.eof or stream.unused_data:
        fault = "more data follows its end" if stream.eof else "it is cut short"
        raise ServeError(f"The body isn't valid {name}: {fault}.")
    return data


def _too_large(limit: int, when: str = "") -> ServeError:
    message = f"The body is larger than {limit} bytes{when}. The server's --max-body sets that."
    return ServeError(message, Status.TOO_LARGE)


async def send_reply(send: Send, reply: Reply, accepted: bytes | None) -> None:
    """`accepted` is the request's Accept-Encoding."""
    parts, size = reply.parts, sum(map(len, reply.parts))
    headers = [(b"content-type", reply.content_type), *reply.headers]
    # Triton's clients read an error without decompressing it.
    if accepted and size and reply.status == 200 and (encoding := preferred_encoding(accepted)):
        if size > _PIECE:
            parts = [await asyncio.to_thread(_compress, parts, encoding)]
        else:
            parts = [_compress(parts, encoding)]
        size = len(parts[0])
        headers.append((b"content-encoding", encoding))
    headers.append((b"content-length", b"%d" % size))
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    if size > _PIECE:
        for part in parts:
            for start in range(0, len(part), _PIECE):
                piece = bytes(part[start : start + _PIECE])
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        parts = ()
    await send({"type": "http.response.body", "body": b"".join(parts)})


def preferred_encoding(accepted: bytes) -> bytes | None:
    """Of "deflate;q=0.5, gzip, br", gzip."""
    offers = re.findall(rb"([\w*-]+)\s*(?:;\s*q=(\d(?:\.\d*)?))?", accepted.lower())
    weights = {x: float(q or 1) for x, q in offers if x in _WINDOW_BITS or x == b"identity"}
    best = max(weights, key=weights.__getitem__, default=None)
    return best if best in _WINDOW_BITS and weights[best] else None


def _compress(parts: Sequence[bytes | memoryview], encoding: bytes) -> bytes:
    # Higher levels gain little on tensors, and take several times as long.
    stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_WINDOW_BITS[encoding])
    return b"".join([*map(stream.compress, parts), stream.flush()])
