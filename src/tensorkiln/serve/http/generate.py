"""Triton's `generate` and `generate_stream`, whose JSON has a plain member for each tensor."""

import asyncio
import json
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec

from tensorkiln.dtypes import Array
from tensorkiln.serve.flow_control import Window
from tensorkiln.serve.http.call import Call, event_stream, unless_client_goes
from tensorkiln.serve.http.json_codec import Reply, decode_json, decode_values, encode_values
from tensorkiln.serve.inference import make_request
from tensorkiln.serve.protocol import Request, Response, ServeError
from tensorkiln.serve.served_model import DeclaredTensor, Model

_DECODER = msgspec.json.Decoder(dict[str, Any])


async def generate(call: Call) -> Reply:
    async with aclosing(await _start(call)) as messages:
        message = await unless_client_goes(call.receive, anext(messages, b""))
        another = await unless_client_goes(call.receive, anext(messages, b""))
        if another or not message:
            raise ServeError(
                f"'{call.name}' gave {'several responses' if message else 'no response'}, "
                "but generate needs one. Call generate_stream."
            )
    return Reply([message])


async def generate_stream(call: Call) -> Reply:
    """The head waits for the first response, so that an error up to then sets the status."""
    messages = await _start(call)
    first = await unless_client_goes(call.receive, anext(messages, b""))

    async def events() -> AsyncGenerator[bytes, None]:
        async with aclosing(messages):
            try:
                if first:
                    yield first
                async for message in messages:
                    yield message
            except ServeError as error:
                yield json.dumps({"error": str(error)}).encode()

    return event_stream(events())


async def _start(call: Call) -> AsyncGenerator[bytes, None]:
    model = await call.server.demand(call.name, call.version)
    request = _decode(model, call.body, call.server.settings.max_nesting)
    request.trace = call.headers.get(b"traceparent", b"").decode("latin-1")
    call.request_id = request.id
    window = request.window = Window()
    inbox: asyncio.Queue[tuple[bytes, ServeError | None, bool]] = asyncio.Queue()

    def respond(response: Response) -> None:
        message, error = b"", response.error
        try:
            message = _encode(model, request, response) if response.outputs else b""
        except ServeError as fault:
            error = fault
        if not request.is_cancelled or response.is_final:
            window.add(len(message))
            inbox.put_nowait((message, error, response.is_final))

    async def messages() -> AsyncGenerator[bytes, None]:
        is_final = False
        try:
            while not is_final:
                message, error, is_final = await inbox.get()
                window.remove(len(message))
                if error:
                    raise ServeError(str(error), error.status)
                if message:
                    yield message
        finally:
            if not is_final:
                request.cancel()

    model.submit(request, respond)
    return messages()


def _decode(model: Model, body: bytes, max_nesting: int) -> Request:
    """A member, at the top or among the `parameters`, is an input if one has its name."""
    members, ports = decode_json(body, _DECODER), model.contract.inputs
    if isinstance(members.get("parameters"), dict):
        members = members.pop("parameters") | members
    if not isinstance(id := "" if "id" in ports else members.pop("id", ""), str):
        raise ServeError("The id must be a string.")
    inputs, parameters = [], {}
    for name, value in members.items():
        if name in ports and value is not None:
            inputs.append((name, _tensor(ports[name], model.is_batched, value, max_nesting)))
        elif isinstance(value, list | dict):
            raise ServeError(
                f"'{name[:256]}' isn't an input, and a parameter must be a string, a number, "
                f"true or false. The model has: {', '.join(ports) or 'none'}."
            )
        elif value is not None:
            parameters[name] = value
    return make_request(inputs, (), parameters, id)


def _tensor(port: DeclaredTensor, is_batched: bool, value: Any, max_nesting: int) -> Array:
    """It is one row. The last size that varies takes up the elements, and the others are 1."""
    shape = [abs(size) for size in port.shape]
    if varying := [n for n, size in enumerate(port.shape) if size < 0 and n >= is_batched]:
        count, inner = 1, value
        while isinstance(inner, list):
            count, inner = count * len(inner), inner[0] if inner else None
        shape[varying[-1]] = count // (math.prod(shape) or 1)
    return decode_values(port.name, port.datatype, shape, value, max_nesting)


def _encode(model: Model, request: Request, response: Response) -> bytes:
    message: dict[str, Any] = {"id": request.id} if request.id else {}
    message |= {"model_name": model.name, "model_version": str(model.version)}
    message |= response.parameters or {}
    for name, array in (response.outputs or {}).items():
        values = encode_values(name, array)
        message[name] = values[0] if len(values) == 1 else values
    return json.dumps(message, separators=(",", ":")).encode()
