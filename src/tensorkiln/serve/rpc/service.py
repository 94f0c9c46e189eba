"""What each gRPC method does."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from tensorkiln.serve import reports
from tensorkiln.serve.backend import ServeError
from tensorkiln.serve.inference import flag, parse_version, refuse_decoupled
from tensorkiln.serve.model import as_serve_error
from tensorkiln.serve.reports import Report
from tensorkiln.serve.rpc import messages
from tensorkiln.serve.rpc.messages import Message
from tensorkiln.serve.rpc.stream import Stream, status_text
from tensorkiln.serve.server import Server

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_OPEN_TO_ALL = ("ServerLive", "ServerReady")  # for probes, which have no token


class Service:
    """Each method has its name in the protocol, and returns its reply or that reply's fields."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def handler(self) -> grpc.GenericRpcHandler:
        handlers: dict[str, Any] = {
            method.name: grpc.unary_unary_rpc_method_handler(self._unary(method))
            for method in _SERVICE.methods
            if hasattr(self, method.name)
        }
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)

    def _unary(self, method: Any) -> Callable[[bytes, Context], Awaitable[bytes]]:
        answer = getattr(self, method.name)
        parse = partial(_parsed, getattr(service_pb2, method.input_type.name))
        reply_type = getattr(service_pb2, method.output_type.name)

        async def handle(data: bytes, context: Context) -> bytes:
            try:
                if method.name not in _OPEN_TO_ALL:
                    self._authorize(context)
                reply = await answer(parse(data))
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
        request, wanted = messages.decode_request(message, self._server.regions)
        response = await model.ask(request)
        if response.error:
            raise as_serve_error(response.error)
        reply = service_pb2.ModelInferResponse(id=request.id)
        messages.encode_response(reply, model, wanted, response)
        return reply

    async def ServerLive(self, message: Message) -> Report:
        return {"live": True}

    async def ServerReady(self, message: Message) -> Report:
        return {"ready": self._server.is_serving}

    async def ModelReady(self, message: Message) -> Report:
        return {"ready": self._server.is_ready(*_model(message))}

    async def ServerMetadata(self, message: Message) -> Report:
        return reports.server_metadata(self._server)

    async def ModelMetadata(self, message: Message) -> Report:
        return reports.model_metadata(self._server, *_model(message))

    async def ModelConfig(self, message: Message) -> Report:
        return {"config": self._server.config(*_model(message))}

    async def ModelStatistics(self, message: Message) -> Report:
        return reports.statistics(self._server, *_model(message))

    async def RepositoryIndex(self, message: Message) -> Report:
        return {"models": reports.index(self._server, message.ready)}

    async def RepositoryModelLoad(self, message: Message) -> Report:
        given = message.parameters
        config = given["config"].string_param if "config" in given else None
        files = {key[5:]: x.bytes_param for key, x in given.items() if key.startswith("file:")}
        await self._server.load(message.model_name, config, files)
        return {}

    async def RepositoryModelUnload(self, message: Message) -> Report:
        dependents = flag(messages.read_parameters(message.parameters), "unload_dependents")
        await self._server.unload(message.model_name, dependents)
        return {}

    async def SystemSharedMemoryStatus(self, message: Message) -> Report:
        return {"regions": {x["name"]: x for x in self._server.regions.status(message.name)}}

    async def SystemSharedMemoryRegister(self, message: Message) -> Report:
        self._server.regions.register(message.name, message.key, message.offset, message.byte_size)
        return {}

    async def SystemSharedMemoryUnregister(self, message: Message) -> Report:
        self._server.regions.unregister(message.name)
        return {}

    async def CudaSharedMemoryStatus(self, message: Message) -> Report:
        return {}

    async def CudaSharedMemoryRegister(self, message: Message) -> Report:
        raise ServeError(reports.NO_CUDA_MEMORY)

    async def CudaSharedMemoryUnregister(self, message: Message) -> Report:
        return {}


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
