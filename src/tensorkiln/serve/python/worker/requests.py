"""The requests that a model is given, and those that it makes of other models."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple

from tensorkiln.serve.python.channel import Call, Job, Parcel, Payload
from tensorkiln.serve.python.worker.errors import TritonModelException, as_text
from tensorkiln.serve.python.worker.responses import (
    InferenceResponse,
    InferenceResponseSender,
    ResponseIterator,
    checked_parameters,
)
from tensorkiln.serve.python.worker.tensors import Tensor, checked_tensors, named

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


class InferenceTrace:
    def get_context(self) -> None:
        """There is no tracing."""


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
        self._version = int(model_version)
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
        request._inputs = [
            Tensor(name, array) for name, array in payload.arrays(job.inputs).items()
        ]
        request._id, request._outputs, request._parameters = job.id, job.outputs, job.parameters
        request._sender = sender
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
        return InferenceTrace()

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
        job = Job(0, inputs, self._outputs, self._id, self._parameters)
        version = self._version if self._version >= 0 else None
        call = Call(job, self._model, version, self.timeout() / 1e6 or None, bool(is_decoupled))
        return ResponseIterator(call, parcel)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return named(inference_request._inputs, name)
