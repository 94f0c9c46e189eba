"""Requests and responses: those that a model serves, and those of the models that it calls."""

from __future__ import annotations

import contextlib
import json
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple, Self

from tensorkiln.serve.python.channel import (
    Call,
    Cancel,
    Consumed,
    Job,
    Parcel,
    Payload,
    Reply,
    arrays_in,
)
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
        self._stream = link.stream(job.number) if is_decoupled else None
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
                if self._stream and not is_final:
                    self._stream.reserve(parcel.length)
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
        """A failing reply, which the server ignores if the request has finished."""
        self.is_closed = True
        return Reply(self._number, failure=(message, "INTERNAL"))

    def __del__(self) -> None:
        """Nothing can answer the request any more, so its client mustn't be left waiting."""
        if not self.is_closed:
            message = "The model dropped the request without answering it."
            reply = Reply(self._number) if self.has_sent else self.failure(message)
            self._link.chores.put(partial(self._link.send, reply))


class Inbox:
    """Responses, as the link's thread brings them. Kept apart, the iterator can be dropped."""

    def __init__(self, link: Link) -> None:
        self.responses: list[InferenceResponse] = []
        self.unread_sizes: deque[int] = deque()
        self.is_complete = False
        self._link, self._lock = link, threading.Lock()
        self._waiters: list[Callable[[], object]] = []

    def receive(self, reply: Reply, payload: Payload) -> None:
        if reply.is_final:
            self._link.forget(reply.number)
        tensors = [Tensor(*pair) for pair in arrays_in(payload, reply.outputs or []).items()]
        message, status = reply.failure or (None, "")
        code = Code.__members__.get(status, Code.INVALID)
        error = None if message is None else TritonError(message, code)
        response = InferenceResponse(tensors, error, reply.parameters)
        with self._lock:
            self.unread_sizes.append(len(payload))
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
        if not self._inbox.is_complete:  # so this is the first reading, and more may be held back
            self._link.send(Consumed(self._number, self._inbox.unread_sizes.popleft()))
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


TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 1, 2
TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 1, 2
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1

_FLAGS = {
    "sequence_start": TRITONSERVER_REQUEST_FLAG_SEQUENCE_START,
    "sequence_end": TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
}
# The protocol's own parameters, which `parameters()` leaves out.
_RESERVED = {*_FLAGS, "sequence_id", "priority", "timeout", "binary_data_output"}


class PreferredMemory(NamedTuple):
    """Only a wish: every tensor is in the CPU's memory."""

    preferred_memory_type: int
    preferred_device_id: int = 0


class InferenceTrace(NamedTuple):
    traceparent: str = ""

    def get_context(self) -> str | None:
        """The W3C headers that continue this request's trace, as JSON. None if it has no trace."""
        return json.dumps({"traceparent": self.traceparent}) if self.traceparent else None


class InferenceRequest:
    """`timeout` is in microseconds, and bounds the wait to start."""

    _model, _version = "", -1
    _sender: InferenceResponseSender | None = None

    def __init__(
        self,
        request_id: str | bytes = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] = (),
        requested_output_names: Sequence[str | bytes] = (),
        model_name: str | bytes = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: dict[str, Any] | str | None = None,
    ) -> None:
        self._id, self._model = as_text(request_id), as_text(model_name)
        self._version, self._trace = int(model_version), trace.traceparent if trace else ""
        self._inputs = checked_tensors(inputs, "inputs")
        self._outputs = list(dict.fromkeys(map(as_text, requested_output_names)))
        self._parameters = checked_parameters(parameters or {})
        if correlation_id:
            is_text = isinstance(correlation_id, str)
            self._parameters["sequence_id"] = correlation_id if is_text else int(correlation_id)
        if timeout:
            self._parameters["timeout"] = int(timeout)
        self.set_flags(flags)

    @classmethod
    def received(
        cls, job: Job, payload: Payload, sender: InferenceResponseSender
    ) -> InferenceRequest:
        request = cls.__new__(cls)
        request._inputs = list(starmap(Tensor, arrays_in(payload, job.inputs).items()))
        request._id, request._outputs, request._parameters = job.id, job.outputs, job.parameters
        request._sender, request._trace = sender, job.trace
        return request

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._id

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def parameters(self) -> str:
        pairs = self._parameters.items()
        return json.dumps({key: value for key, value in pairs if key not in _RESERVED})

    def correlation_id(self) -> Any:
        return self._parameters.get("sequence_id", 0)

    def flags(self) -> int:
        return sum(flag for name, flag in _FLAGS.items() if self._parameters.get(name))

    def set_flags(self, flags: int) -> None:
        for name, flag in _FLAGS.items():
            self._parameters.pop(name, None)
            if flags & flag:
                self._parameters[name] = True

    def timeout(self) -> Any:
        return self._parameters.get("timeout", 0)

    def trace(self) -> InferenceTrace:
        return InferenceTrace(self._trace)

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def get_response_sender(self) -> InferenceResponseSender:
        if self._sender is None:
            raise TritonModelException("Only a request that was given to execute has a sender.")
        return self._sender

    def set_release_flags(self, flags: int) -> None:
        if flags != TRITONSERVER_REQUEST_RELEASE_ALL:
            raise TritonModelException("Rescheduling a request isn't supported.")

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        responses = self._start(decoupled)
        return responses if decoupled else next(responses)

    def async_exec(self, decoupled: bool = False) -> Awaitable[Any]:
        """The call starts at once. Responses to a decoupled one also work with `async for`."""
        import asyncio

        loop = asyncio.get_running_loop()
        return loop.create_task(self._start(decoupled).begun(whole=decoupled))

    def _start(self, is_decoupled: bool) -> ResponseIterator:
        parcel = Parcel()
        inputs = parcel.add({tensor.name(): tensor.as_numpy() for tensor in self._inputs})
        job = Job(0, inputs, self._outputs, self._id, self._parameters, self._trace)
        version = self._version if self._version >= 0 else None
        call = Call(job, self._model, version, self.timeout() / 1e6 or None, bool(is_decoupled))
        return ResponseIterator(call, parcel)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return named(inference_request._inputs, name)
