"""What each gRPC method does."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from tensorkiln.serve import introspection
from tensorkiln.serve.inference import Delivery, flag, parse_version, refuse_decoupled
from tensorkiln.serve.introspection import Report
from tensorkiln.serve.protocol import Request, Response, ServeError, Status
from tensorkiln.serve.rpc import protobuf_codec
from tensorkiln.serve.rpc.protobuf_codec import Message
from tensorkiln.serve.served_model import Model, as_serve_error
from tensorkiln.serve.server import Server

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_OPEN_TO_ALL = ("ServerLive", "ServerReady")  # for probes, which have no token

# The methods that only report. Each gives its reply's fields, from the server and the message.
_QUERIES: dict[str, Callable[[Server, Message], Report]] = {
    "ServerLive": lambda server, _: {"live": True},
    "ServerReady": lambda server, _: {"ready": server.is_serving},
    "ServerMetadata": lambda server, _: introspection.server_metadata(server),
    "ModelReady": lambda server, x: {"ready": server.is_ready(*_model(x))},
    "ModelMetadata": lambda server, x: introspection.model_metadata(server, *_model(x)),
    "ModelConfig": lambda server, x: {"config": server.config(*_model(x))},
    "ModelStatistics": lambda server, x: introspection.statistics(server, *_model(x)),
    "RepositoryIndex": lambda server, x: {"models": introspection.index(server, x.ready)},
    "SystemSharedMemoryStatus": lambda server, x: {
        "regions": {region["name"]: region for region in server.regions.status(x.name)}
    },
    "CudaSharedMemoryStatus": lambda server, _: {},
    "CudaSharedMemoryUnregister": lambda server, _: {},
}


class Service:
    """Each method has its name in the protocol, and returns its reply or that reply's fields."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def handler(self) -> grpc.GenericRpcHandler:
        handlers: dict[str, Any] = {
            method.name: grpc.unary_unary_rpc_method_handler(self._unary(method))
            for method in _SERVICE.methods
            if method.name in _QUERIES or hasattr(self, method.name)
        }
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)

    def _unary(self, method: Any) -> Callable[[bytes, Context], Awaitable[bytes]]:
        act: Any = getattr(self, method.name, None)
        parse = partial(_parsed, getattr(service_pb2, method.input_type.name))
        reply_type = getattr(service_pb2, method.output_type.name)

        async def handle(data: bytes, context: Context) -> bytes:
            try:
                if method.name not in _OPEN_TO_ALL:
                    self._authorize(context)
                message = parse(data)
                reply = await act(message) if act else _QUERIES[method.name](self._server, message)
                reply = reply_type(**reply) if isinstance(reply, dict) else reply
                serialized: bytes = reply.SerializeToString()
                return serialized
            except Exception as error:
                _fail(context, as_serve_error(error))
                return b""

        return handle

    async def _stream(self, incoming: AsyncIterator[bytes], context: Context) -> None:
        requests = (_parsed(service_pb2.ModelInferRequest, data) async for data in incoming)
        stream = Stream(self._server, _metadata(context, "triton_grpc_error") == "true")
        try:
            self._authorize(context)
            async with aclosing(stream.replies(requests)) as replies:
                async for reply in replies:
                    await context.write(reply.SerializeToString())
        except ServeError as error:
            _fail(context, error)

    def _authorize(self, context: Context) -> None:
        if self._server.settings.token:  # or reading the metadata would be wasted
            self._server.authorize(_metadata(context, "authorization").encode())

    async def ModelInfer(self, message: Message) -> Message:
        model = self._server.model(message.model_name, parse_version(message.model_version))
        refuse_decoupled(model)
        request, wanted = protobuf_codec.decode_request(message, self._server.regions)
        response = await model.ask(request)
        if response.error:
            raise as_serve_error(response.error)
        reply = service_pb2.ModelInferResponse(id=request.id)
        protobuf_codec.encode_response(reply, model, wanted, response)
        return reply

    async def RepositoryModelLoad(self, message: Message) -> Report:
        given = message.parameters
        config = given["config"].string_param if "config" in given else None
        files = {key[5:]: x.bytes_param for key, x in given.items() if key.startswith("file:")}
        await self._server.load(message.model_name, config, files)
        return {}

    async def RepositoryModelUnload(self, message: Message) -> Report:
        dependents = flag(protobuf_codec.read_parameters(message.parameters), "unload_dependents")
        await self._server.unload(message.model_name, dependents)
        return {}

    async def SystemSharedMemoryRegister(self, message: Message) -> Report:
        self._server.regions.register(message.name, message.key, message.offset, message.byte_size)
        return {}

    async def SystemSharedMemoryUnregister(self, message: Message) -> Report:
        self._server.regions.unregister(message.name)
        return {}

    async def CudaSharedMemoryRegister(self, message: Message) -> Report:
        raise ServeError(introspection.NO_CUDA_MEMORY)


def _model(message: Message) -> tuple[str, int | None]:
    return message.name, parse_version(message.version)


def _parsed(kind: Any, data: bytes) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise ServeError(f"The message is malformed: {error}") from None


def _metadata(context: Context, key: str) -> str:
    return next((str(x[1]) for x in context.invocation_metadata() or () if x[0] == key), "")


def _fail(context: Context, error: ServeError) -> None:
    """`abort` would do, but its exception keeps the request's tensors until the next collection."""
    context.set_code(grpc.StatusCode[error.status.grpc])
    context.set_details(status_text(error))


class Stream:
    """One streaming call. A request's error is one more reply, unless it `ends_on_error`."""

    def __init__(self, server: Server, ends_on_error: bool) -> None:
        self._server, self._ends_on_error = server, ends_on_error
        self._requests: set[Request] = set()
        # None only asks `replies` to look at the state again.
        self._outbox: asyncio.Queue[Message | ServeError | None] = asyncio.Queue()
        self._has_room = asyncio.Event()

    async def replies(self, incoming: AsyncIterator[Message]) -> AsyncGenerator[Message, None]:
        """Ends once all is answered, if the client has finished or the server is stopping."""
        reading = asyncio.create_task(self._read(incoming))
        stopping = asyncio.create_task(self._server.stopping.wait())
        for task in (reading, stopping):
            task.add_done_callback(lambda _: self._outbox.put_nowait(None))
        try:
            while self._requests or self._outbox.qsize() or not (reading.done() or stopping.done()):
                reply = await self._outbox.get()
                self._has_room.set()
                if isinstance(reply, ServeError):
                    raise reply
                if reply is not None:
                    yield reply
            if not reading.done():
                raise ServeError("The server is stopping.", Status.UNAVAILABLE)
            reading.result()
        finally:
            reading.cancel()
            stopping.cancel()
            for request in list(self._requests):
                request.cancel()

    async def _read(self, incoming: AsyncIterator[Message]) -> None:
        async for message in incoming:
            try:
                self._submit(message)
            except Exception as error:
                self._send_error(message.id, as_serve_error(error), is_final=True)
            # A client that doesn't read its replies is made to wait.
            while self._outbox.qsize() > self._server.settings.max_queue:
                self._has_room.clear()
                await self._has_room.wait()

    def _submit(self, message: Message) -> None:
        server = self._server
        if server.stopping.is_set():
            raise ServeError("The server is stopping.", Status.UNAVAILABLE)
        model = server.model(message.model_name, parse_version(message.model_version))
        parameters = protobuf_codec.read_parameters(message.parameters)
        marks_end = flag(parameters, "triton_enable_empty_final_response")
        request, wanted = protobuf_codec.decode_request(message, server.regions)
        self._requests.add(request)
        model.submit(request, partial(self._respond, model, request, wanted, marks_end))

    def _respond(
        self,
        model: Model,
        request: Request,
        wanted: dict[str, Delivery],
        marks_end: bool,
        response: Response,
    ) -> None:
        if response.is_final:
            self._requests.discard(request)
        if response.error:
            self._send_error(request.id, response.error, response.is_final)
        elif response.outputs is not None or marks_end or not model.is_decoupled:
            reply = _reply(request.id, response.is_final)
            try:
                protobuf_codec.encode_response(reply.infer_response, model, wanted, response)
            except Exception as error:
                self._send_error(request.id, as_serve_error(error), response.is_final)
            else:
                self._outbox.put_nowait(reply)
        else:
            self._outbox.put_nowait(None)

    def _send_error(self, id: str, error: ServeError, is_final: bool) -> None:
        reply = _reply(id, is_final)
        reply.error_message = status_text(error) or error.status.grpc
        self._outbox.put_nowait(error if self._ends_on_error else reply)


def status_text(error: ServeError) -> str:
    """A client drops a status whose text is over 8 KB, and each byte may be escaped as three."""
    return str(error).encode(errors="replace")[:2048].decode(errors="ignore")


def _reply(id: str, is_final: bool) -> Message:
    reply = service_pb2.ModelStreamInferResponse()
    reply.infer_response.id = id
    reply.infer_response.parameters["triton_final_response"].bool_param = is_final
    return reply
