"""What each path does."""

import asyncio
import base64
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import msgspec

from tensorkiln.serve import reports
from tensorkiln.serve.backend import Request, Response, ServeError, Status
from tensorkiln.serve.config import config_as_json
from tensorkiln.serve.http import messages
from tensorkiln.serve.http.bodies import Headers, Receive, Reply, decode_json, header_number
from tensorkiln.serve.http.bodies import json_reply as reply
from tensorkiln.serve.inference import flag, parse_version, refuse_decoupled
from tensorkiln.serve.metrics import exposition
from tensorkiln.serve.model import Model, as_serve_error
from tensorkiln.serve.server import Server


@dataclass(slots=True)
class Call:
    server: Server
    headers: Headers
    body: bytes
    receive: Receive
    name: str  # of the model or the region, if the path has one
    version: int | None


Handler = Callable[[Call], Awaitable[Reply]]


class Route(NamedTuple):
    method: str | None  # the one that it takes, unless it takes all
    handler: Handler
    name: str = ""
    version: int | None = None


async def infer(call: Call) -> Reply:
    model = call.server.model(call.name, call.version)
    decoded = decode_inference(call.server, model, call.headers, call.body)
    watcher = asyncio.create_task(_cancel_on_hang_up(decoded.request, call.receive))
    try:
        return inference_reply(model, decoded, await model.ask(decoded.request))
    finally:
        watcher.cancel()


async def _cancel_on_hang_up(request: Request, receive: Receive) -> None:
    if (await receive())["type"] == "http.disconnect":
        request.cancel()


def decode_inference(
    server: Server, model: Model, headers: Headers, body: bytes
) -> messages.Decoded:
    refuse_decoupled(model)
    json_size = header_number(headers, messages.HEADER_LENGTH)
    if json_size == 0:
        return messages.decode_bare_request(body, model)
    return messages.decode_request(body, json_size, server.regions, server.settings.max_nesting)


def inference_reply(model: Model, decoded: messages.Decoded, response: Response) -> Reply:
    try:
        if response.error:
            return error_reply(response.error)
        return messages.encode_response(model, decoded, response)
    except Exception as error:
        return error_reply(error)


def error_reply(cause: Exception) -> Reply:
    error = as_serve_error(cause)
    answer = reply({"error": str(error)}, error.status.http)
    if error.status is Status.UNAUTHENTICATED:
        answer.headers = [(b"www-authenticate", b"Bearer")]
    return answer


async def live(call: Call) -> Reply:
    return Reply()


async def ready(call: Call) -> Reply:
    if not call.server.is_serving:
        raise ServeError("The server isn't ready.")  # the protocol says no with a 4xx
    return Reply()


async def model_ready(call: Call) -> Reply:
    if not call.server.model(call.name, call.version).backend.is_ready:
        raise ServeError(f"'{call.name}' isn't ready.")
    return Reply()


async def server_metadata(call: Call) -> Reply:
    return reply(reports.server_metadata(call.server))


async def model_metadata(call: Call) -> Reply:
    return reply(reports.model_metadata(call.server, call.name, call.version))


async def config(call: Call) -> Reply:
    return reply(config_as_json(call.server.config(call.name, call.version)))


async def statistics(call: Call) -> Reply:
    return reply(reports.statistics(call.server, call.name, call.version))


class _Options(msgspec.Struct):
    ready: bool = False
    parameters: dict[str, bool | int | float | str] = {}


class _Registration(msgspec.Struct):
    key: str
    byte_size: int
    offset: int = 0


def _options(call: Call) -> _Options:
    return decode_json(call.body.strip() or b"{}", msgspec.json.Decoder(_Options))


async def index(call: Call) -> Reply:
    return reply(reports.index(call.server, _options(call).ready))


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


async def region_status(call: Call) -> Reply:
    return reply(call.server.regions.status(call.name))


async def register_region(call: Call) -> Reply:
    region = decode_json(call.body, msgspec.json.Decoder(_Registration))
    call.server.regions.register(call.name, region.key, region.offset, region.byte_size)
    return Reply()


async def unregister_region(call: Call) -> Reply:
    call.server.regions.unregister(call.name)
    return Reply()


async def no_cuda_regions(call: Call) -> Reply:
    """perf_analyzer unregisters them all, whether or not it uses any."""
    return reply([])


async def register_cuda_region(call: Call) -> Reply:
    raise ServeError(reports.NO_CUDA_MEMORY)


_MODEL = "/v2/models/(?P<name>.+?)(/versions/(?P<version>[^/]+))?"
_REGION = "/region/(?P<name>.+)"
_ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", f"{_MODEL}/infer", infer),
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
    for method, pattern, handler in _ROUTES:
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
    return Reply([exposition(call.server.metrics)], b"text/plain; version=0.0.4; charset=utf-8")
