"""One streaming call: any number of requests, each with any number of responses."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial

from tritonclient.grpc import service_pb2

from tensorkiln.serve.backend import Request, Response, ServeError, Status
from tensorkiln.serve.inference import Delivery, flag, parse_version
from tensorkiln.serve.model import Model, as_serve_error
from tensorkiln.serve.rpc import messages
from tensorkiln.serve.rpc.messages import Message
from tensorkiln.serve.server import Server


class Stream:
    """A request's error is one more reply, unless the stream `ends_on_error`."""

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
        parameters = messages.read_parameters(message.parameters)
        marks_end = flag(parameters, "triton_enable_empty_final_response")
        request, wanted = messages.decode_request(message, server.regions)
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
                messages.encode_response(reply.infer_response, model, wanted, response)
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
