"""The ASGI application, and what each path does. A framework would cost more than all of it."""

import asyncio
import base64
import contextlib
import re
import time
import zlib
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec

from tensorkiln.serve import introspection
from tensorkiln.serve.http import json_codec
from tensorkiln.serve.http.call import (
    Call,
    Handler,
    Headers,
    Message,
    Receive,
    Send,
    error_reply,
    unless_client_goes,
)
from tensorkiln.serve.http.cors import Cors
from tensorkiln.serve.http.generate import generate, generate_stream
from tensorkiln.serve.http.json_codec import Reply, decode_json, json_reply
from tensorkiln.serve.inference import flag, parse_version, refuse_decoupled
from tensorkiln.serve.logs import log_request
from tensorkiln.serve.model_config import config_as_json
from tensorkiln.serve.prometheus import exposition
from tensorkiln.serve.protocol import Request, Response, ServeError, Status
from tensorkiln.serve.served_model import Model
from tensorkiln.serve.server import Server

_WATCH_DELAY = 0.05  # seconds. Watching for a hang-up costs a task, which quick answers are spared.
_NEEDS_ASGI = frozenset({b"content-encoding", b"expect"})

_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
# More than this is sent in pieces, and compressed off the event loop, so that others get a turn.
_PIECE = 1 << 18


class Route(NamedTuple):
    method: str | None  # the one that it takes, unless it takes all
    handler: Handler
    name: str = ""
    version: int | None = None


async def infer(call: Call) -> Reply:
    model = await call.server.demand(call.name, call.version)
    decoded = decode_inference(call.server, model, call.headers, call.body)
    call.request_id = decoded.request.id
    watcher: asyncio.TimerHandle | asyncio.Task[None]

    def watch() -> None:
        nonlocal watcher
        watcher = asyncio.create_task(_cancel_on_hang_up(decoded.request, call.receive))

    watcher = asyncio.get_running_loop().call_later(_WATCH_DELAY, watch)
    try:
        reply = inference_reply(model, decoded, await model.ask(decoded.request))
    finally:
        watcher.cancel()
    reply.may_compress = reply.status == 200  # Triton's clients never decompress an error
    return reply


async def _cancel_on_hang_up(request: Request, receive: Receive) -> None:
    if (await receive())["type"] == "http.disconnect":
        request.cancel()


def decode_inference(
    server: Server, model: Model, headers: Headers, body: bytes
) -> json_codec.Decoded:
    refuse_decoupled(model)
    json_size = header_number(headers, json_codec.HEADER_LENGTH)
    if json_size == 0:
        decoded = json_codec.decode_bare_request(body, model)
    else:
        decoded = json_codec.decode_request(
            body, json_size, server.regions, server.settings.max_nesting
        )
    if server.tracer:
        decoded.request.trace = headers.get(b"traceparent", b"").decode("latin-1")
    return decoded


def inference_reply(model: Model, decoded: json_codec.Decoded, response: Response) -> Reply:
    try:
        if response.error:
            return error_reply(response.error)
        return json_codec.encode_response(model, decoded, response)
    except Exception as error:
        return error_reply(error)


async def live(call: Call) -> Reply:
    return json_reply({"live": True})


async def ready(call: Call) -> Reply:
    return _readiness({}, call.server.is_serving, "The server")


async def model_ready(call: Call) -> Reply:
    is_ready = call.server.model(call.name, call.version).backend.is_ready
    return _readiness({"name": call.name}, is_ready, f"'{call.name}'")


def _readiness(fields: dict[str, str], is_ready: bool, subject: str) -> Reply:
    """The protocol says no with a 4xx."""
    if is_ready:
        return json_reply({**fields, "ready": True})
    return json_reply({**fields, "ready": False, "error": f"{subject} isn't ready."}, 400)


async def model_metadata(call: Call) -> Reply:
    await call.server.demand(call.name, call.version)
    return json_reply(introspection.model_metadata(call.server, call.name, call.version))


async def config(call: Call) -> Reply:
    return json_reply(config_as_json((await call.server.demand(call.name, call.version)).config))


def _reporting(report: Callable[[Call], object]) -> Handler:
    """A handler that only replies with what `report` gives, as JSON."""

    async def handler(call: Call) -> Reply:
        return json_reply(report(call))

    return handler


class _Options(msgspec.Struct):
    ready: bool = False
    parameters: dict[str, bool | int | float | str] = {}


class _Registration(msgspec.Struct):
    key: str
    byte_size: int
    offset: int = 0


def _options(call: Call) -> _Options:
    return decode_json(call.body.strip() or b"{}", msgspec.json.Decoder(_Options))


async def load(call: Call) -> Reply:
    given = {key: str(value) for key, value in _options(call).parameters.items()}
    try:
        files = {k[5:]: base64.b64decode(x) for k, x in given.items() if k.startswith("file:")}
    except ValueError as error:
        raise ServeError(f"A file isn't valid base64: {error}.") from None
    await call.server.load(call.name, given.get("config"), files)
    return Reply()


async def unload(call: Call) -> Reply:
    await call.server.unload(call.name, flag(_options(call).parameters, "unload_dependents"))
    return Reply()


async def register_region(call: Call) -> Reply:
    region = decode_json(call.body, msgspec.json.Decoder(_Registration))
    call.server.regions.register(call.name, region.key, region.offset, region.byte_size)
    return Reply()


async def unregister_region(call: Call) -> Reply:
    call.server.regions.unregister(call.name)
    return Reply()


async def register_cuda_region(call: Call) -> Reply:
    raise ServeError(introspection.NO_CUDA_MEMORY)


server_metadata = _reporting(lambda x: introspection.server_metadata(x.server))
statistics = _reporting(lambda x: introspection.statistics(x.server, x.name, x.version))
index = _reporting(lambda x: introspection.index(x.server, _options(x).ready))
region_status = _reporting(lambda x: x.server.regions.status(x.name))
no_cuda_regions = _reporting(lambda _: [])  # perf_analyzer unregisters them, even if it has none

_MODEL = "/v2/models/(?P<name>.+?)(/versions/(?P<version>[^/]+))?"
_REGION = "/region/(?P<name>.+)"
_ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", f"{_MODEL}/infer", infer),
    ("POST", f"{_MODEL}/generate", generate),
    ("POST", f"{_MODEL}/generate_stream", generate_stream),
    ("GET", "/v2", server_metadata),
    ("GET", "/v2/health/live", live),
    ("GET", "/v2/health/ready", ready),
    ("GET", "/v2/models/stats", statistics),
    ("GET", f"{_MODEL}/stats", statistics),
    ("GET", f"{_MODEL}/ready", model_ready),
    ("GET", f"{_MODEL}/config", config),
    ("GET", _MODEL.replace(".+?", "[^/]+"), model_metadata),
    ("POST", "/v2/repository/index", index),
    ("POST", "/v2/repository/models/(?P<name>.+)/load", load),
    ("POST", "/v2/repository/models/(?P<name>.+)/unload", unload),
    ("GET", f"/v2/systemsharedmemory({_REGION})?/status", region_status),
    ("POST", f"/v2/systemsharedmemory{_REGION}/register", register_region),
    ("POST", f"/v2/systemsharedmemory({_REGION})?/unregister", unregister_region),
    ("GET", f"/v2/cudasharedmemory({_REGION})?/status", no_cuda_regions),
    ("POST", f"/v2/cudasharedmemory{_REGION}/register", register_cuda_region),
    ("POST", f"/v2/cudasharedmemory({_REGION})?/unregister", no_cuda_regions),
]


@lru_cache(1024)
def find_route(path: str) -> Route:
    routes = _ROUTES
    if path.startswith("/v1/"):
        from tensorkiln.serve.openai.routes import ROUTES as routes
    for method, pattern, handler in routes:
        if match := re.fullmatch(pattern, path.removesuffix("/")):
            name, version = map(match.groupdict().get, ("name", "version"))
            return Route(method, handler, name or "", parse_version(version))
    raise ServeError(f"There is nothing at {path}.", Status.NOT_FOUND)


def find_metrics_route(path: str) -> Route:
    """The metrics port has one handler, so that every path there needs the token."""
    return Route(None, _metrics, path)


async def _metrics(call: Call) -> Reply:
    if call.name.removesuffix("/") != "/metrics":
        raise ServeError("This port only has /metrics.", Status.NOT_FOUND)
    kind = b"text/plain; version=0.0.4; charset=utf-8"
    return Reply([exposition(call.server.metrics)], kind, may_compress=True)


class App:
    """Under a host that sends no lifespan events, start and close the server yourself."""

    def __init__(self, server: Server, router: Callable[[str], Route] = find_route) -> None:
        self.server, self._router, settings = server, router, server.settings
        self._cors = Cors(settings.cors_origin) if settings.cors_origin else None
        self._has_fast_path = not (settings.log_requests or settings.load_on_demand)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        elif scope["type"] == "http":
            await self._serve(scope, receive, send)

    async def _serve(self, scope: Message, receive: Receive, send: Send) -> None:
        arrival, headers, cors = time.monotonic(), dict(scope["headers"]), self._cors
        call = Call(self.server, headers, b"", receive, "", None)
        try:
            preflight = cors.preflight(scope["method"], headers) if cors else None
            reply = preflight or await self._answer(scope, call)
        except Exception as error:
            reply = error_reply(error)
        if reply.status >= 400:
            _suit_refusal(reply, scope)
        if cors:
            cors.permit(headers, reply)
        if reply.stream is None:
            await send_reply(send, reply, headers.get(b"accept-encoding"))
        else:
            with contextlib.suppress(ServeError):  # the client has gone
                await unless_client_goes(receive, send_stream(send, reply, reply.stream))
        if self.server.settings.log_requests:
            client, method, path = (scope.get("client") or [""])[0], scope["method"], scope["path"]
            log_request(
                arrival, reply.status, client=client, method=method, path=path, id=call.request_id
            )

    def _authorized_route(self, path: str, headers: Headers) -> Route:
        route = self._router(path)
        if route.handler not in (live, ready):  # probes have no token
            self.server.authorize(headers.get(b"authorization", b""))
        return route

    async def _answer(self, scope: Message, call: Call) -> Reply:
        path, given = scope["path"].removeprefix(scope.get("root_path", "")), scope["method"]
        method, handler, call.name, call.version = self._authorized_route(path, call.headers)
        if method and given != method and (given, method) != ("HEAD", "GET"):
            refusal = json_reply({"error": f"{path} takes {method}, not {given}."}, 405)
            refusal.headers = [(b"allow", method.encode())]
            return refusal
        call.body = await receive_body(call.receive, call.headers, self.server.settings.max_body)
        return await handler(call)

    def fast_route(self, method: str, path: str, headers: Headers, max_size: int) -> Route | None:
        """The route of an authorized inference that is small, and neither chunked nor compressed.

        `start_inference` can answer those. All others, and so every refusal, go through ASGI.
        """
        if method != "POST" or not (self._has_fast_path and _NEEDS_ASGI.isdisjoint(headers)):
            return None
        if self._cors and b"origin" in headers:
            return None
        if (accepted := headers.get(b"accept-encoding")) and preferred_encoding(accepted):
            return None
        try:
            size = header_number(headers, b"content-length")
            route = self._authorized_route(path, headers)
        except ServeError:
            return None
        is_small = size is not None and size <= min(max_size, self.server.settings.max_body)
        return route if is_small and route.handler is infer else None

    def start_inference(
        self, route: Route, headers: Headers, body: bytes, send: Callable[[Reply], None]
    ) -> Request | None:
        """`send` is given the reply, perhaps before this returns."""
        try:
            model = self.server.model(route.name, route.version)
            decoded = decode_inference(self.server, model, headers, body)
        except Exception as error:
            send(error_reply(error))
            return None
        model.submit(decoded.request, lambda got: send(inference_reply(model, decoded, got)))
        return decoded.request

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            await self.server.start()
        except Exception as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self.server.close()
        await send({"type": "lifespan.shutdown.complete"})


def _suit_refusal(reply: Reply, scope: Message) -> None:
    """OpenAI's clients expect errors in a shape of their own."""
    if scope["path"].removeprefix(scope.get("root_path", "")).startswith("/v1/"):
        from tensorkiln.serve.openai.routes import reshape_refusal

        reshape_refusal(reply)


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
    if accepted and reply.may_compress and (encoding := preferred_encoding(accepted)):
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


async def send_stream(send: Send, reply: Reply, stream: AsyncGenerator[bytes, None]) -> None:
    """`send` waits while the client lags, which is what holds the stream back."""
    headers = [(b"content-type", reply.content_type), *reply.headers]
    async with contextlib.aclosing(stream):
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": b"", "more_body": True})  # for the head
        async for piece in stream:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)  # a stream that is always ready mustn't starve the others
    await send({"type": "http.response.body", "body": b""})


def preferred_encoding(accepted: bytes) -> bytes | None:
    """The encoding to reply in. For "deflate;q=0.5, gzip, br", that is gzip."""
    offers = re.findall(rb"([\w*-]+)\s*(?:;\s*q=(\d(?:\.\d*)?))?", accepted.lower())
    weights = {x: float(q or 1) for x, q in offers if x in _WINDOW_BITS or x == b"identity"}
    best = max(weights, key=weights.__getitem__, default=None)
    return best if best in _WINDOW_BITS and weights[best] else None


def _compress(parts: Sequence[bytes | memoryview], encoding: bytes) -> bytes:
    # Higher levels gain little on tensors, and take several times as long.
    stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_WINDOW_BITS[encoding])
    return b"".join([*map(stream.compress, parts), stream.flush()])
