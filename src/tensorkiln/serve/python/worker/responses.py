"""Responses: the senders of a model's own, and the iterators over those of models that it calls."""

import contextlib
import json
import threading
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, Self

from tensorkiln.serve.python.channel import Call, Cancel, Job, Parcel, Payload, Reply
from tensorkiln.serve.python.worker.errors import Code, TritonError, TritonModelException, as_text
from tensorkiln.serve.python.worker.link import Link, current
from tensorkiln.serve.python.worker.tensors import Tensor, checked_tensors, named

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


class InferenceResponse:
    def __init__(self, output_tensors: Any = (), error: Any = None, parameters: Any = None) -> None:
        self._tensors = checked_tensors(output_tensors or (), "output_tensors")
        if error is not None and not isinstance(error, TritonError):
            error = TritonError(error)
        self._error: TritonError | None = error
        self._parameters = checked_parameters(parameters) if parameters else None

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters) if self._parameters else ""


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return named(inference_response.output_tensors(), name)


def checked_parameters(parameters: Any) -> dict[str, Any]:
    """A model may pass on the JSON that `parameters()` gave it."""
    if isinstance(parameters, str):
        parameters = json.loads(parameters)
    if not isinstance(parameters, dict):
        raise TritonModelException(f"parameters must be a dict, not {type(parameters).__name__}.")
    checked: dict[str, Any] = {}
    for key, value in parameters.items():
        if not isinstance(key, str):
            raise TritonModelException(f"A parameter's name must be a string, and {key!r} isn't.")
        if isinstance(value, str):
            value = as_text(value)
        elif isinstance(value, float):
            value = float(value)
        elif not (isinstance(value, int) and -(2**63) <= value < 2**64):
            raise TritonModelException(
                f"The parameter '{key}' must be a string, a 64-bit number or a bool: {value!r}"
            )
        checked[as_text(key)] = value
    return checked


class InferenceResponseSender:
    """Answers one request, from any thread, for as long as the model keeps it."""

    def __init__(self, link: Link, job: Job, is_decoupled: bool) -> None:
        self._link, self._number, self._wanted = link, job.number, job.outputs
        self._is_decoupled = is_decoupled
        self._lock = threading.Lock()
        self.is_closed = self.has_sent = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        is_final = bool(flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        if response is None and not is_final:
            raise TritonModelException("send needs a response, the final flag, or both.")
        with self._lock:
            if self.is_closed:
                raise TritonModelException("The request has had its final response already.")
            if not self._is_decoupled and self.has_sent == (response is not None):
                raise TritonModelException("A model that isn't decoupled must send one response.")
            # The one response of a model that isn't decoupled needn't wait for the flag.
            if self._is_decoupled or not self.has_sent:
                parcel = Parcel()
                reply = self.reply(response, parcel, is_final or not self._is_decoupled)
                self._link.send(reply, parcel)
            self.is_closed, self.has_sent = is_final, True

    def is_cancelled(self) -> bool:
        return self._link.is_cancelled(self._number)

    def reply(self, response: InferenceResponse | None, parcel: Parcel, is_final: bool) -> Reply:
        if response is None:
            return Reply(self._number)
        if not isinstance(response, InferenceResponse):
            raise TritonModelException(
                f"A response must be an InferenceResponse, not {type(response).__name__}."
            )
        if (error := response._error) is not None:
            return Reply(self._number, None, (error.message(), error.code().name), is_final)
        arrays = {x._name: x._array for x in response._tensors if x._name in self._wanted}
        return Reply(self._number, parcel.add(arrays), None, is_final, response._parameters)

    def failure(self, message: str) -> Reply:
        """The server ignores it if the request has finished."""
        self.is_closed = True
        return Reply(self._number, failure=(message, "INTERNAL"))

    def __del__(self) -> None:
        """Nothing can answer the request any more, so its client mustn't be left waiting."""
        if not self.is_closed:
            message = "The model dropped the request without answering it."
            reply = Reply(self._number) if self.has_sent else self.failure(message)
            self._link.chores.put(partial(self._link.send, reply))


class Inbox:
    """Is filled by the link's thread. It is apart from the iterator, which can then be dropped."""

    def __init__(self, link: Link) -> None:
        self.responses: list[InferenceResponse] = []
        self.is_complete = False
        self._link, self._lock = link, threading.Lock()
        self._waiters: list[Callable[[], object]] = []

    def receive(self, reply: Reply, payload: Payload) -> None:
        if reply.is_final:
            self._link.forget(reply.number)
        tensors = [Tensor(*pair) for pair in payload.arrays(reply.outputs or []).items()]
        message, status = reply.failure or (None, "")
        code = Code.__members__.get(status, Code.INVALID)
        error = None if message is None else TritonError(message, code)
        response = InferenceResponse(tensors, error, reply.parameters)
        with self._lock:
            self.responses.append(response)
            self.is_complete = reply.is_final
            waiters, self._waiters = self._waiters, []
        for wake in waiters:
            with contextlib.suppress(RuntimeError):  # its event loop has been closed
                wake()

    def _must_wait(self, position: int, wake: Callable[[], object]) -> bool:
        with self._lock:
            if must := position >= len(self.responses) and not self.is_complete:
                self._waiters.append(wake)
            return must

    def has(self, position: int) -> bool:
        """Wait for that response, or for the end."""
        gate = threading.Lock()
        gate.acquire()
        if self._must_wait(position, gate.release):
            gate.acquire()
        return position < len(self.responses)

    async def will_have(self, position: int) -> bool:
        import asyncio

        event, loop = asyncio.Event(), asyncio.get_running_loop()
        if self._must_wait(position, partial(loop.call_soon_threadsafe, event.set)):
            await event.wait()
        return position < len(self.responses)


class ResponseIterator:
    """As in Triton, the last response may be empty, and a finished iterator can be read again."""

    def __init__(self, call: Call, parcel: Parcel) -> None:
        link = current()
        inbox = Inbox(link)
        number = call.job.number = link.expect(inbox.receive)
        try:
            link.send(call, parcel)
        except BaseException:
            link.forget(number)
            raise
        self._link, self._inbox, self._number, self._position = link, inbox, number, 0

    def __iter__(self) -> Self:
        if self._inbox.is_complete and self._position == len(self._inbox.responses):
            self._position = 0
        return self

    def __next__(self) -> InferenceResponse:
        if not self._inbox.has(self._position):
            raise StopIteration
        self._position += 1
        return self._inbox.responses[self._position - 1]

    async def __aiter__(self) -> AsyncIterator[InferenceResponse]:
        while await self._inbox.will_have(self._position):
            yield next(self)

    async def begun(self, whole: bool) -> Any:
        """Wait for the first response, and return it or the `whole` iterator."""
        await self._inbox.will_have(0)
        return self if whole else next(self)

    def cancel(self) -> None:
        self._link.send(Cancel(self._number))

    def __del__(self) -> None:
        """Triton lets a call run on when its responses are dropped, so models may rely on that."""
        if hasattr(self, "_link"):
            self._link.forget(self._number)
