"""One version of a model, as it is served: the part that is the same for every backend."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Collection
from functools import partial

from tensorkiln.dtypes import Array
from tensorkiln.runtime.arguments import unknown_name
from tensorkiln.serve import model_config
from tensorkiln.serve.backend import Backend, Host, Source
from tensorkiln.serve.datatypes import DATATYPES, DTYPES, fits
from tensorkiln.serve.model_config import ModelConfig, Port, full_shape
from tensorkiln.serve.protocol import Request, Respond, Response, ServeError, Status
from tensorkiln.serve.scheduling import QueuePolicy

log = logging.getLogger(__name__)

Shape = tuple[int, ...]


class Model:
    """Checks each request, passes it to the backend, and counts it."""

    def __init__(self, source: Source, backend: Backend, host: Host) -> None:
        config = self.config = backend.config
        model_config.check_completed(config)
        self.name: str = config.name
        self.version, self.statistics, self.backend = source.version, source.statistics, backend
        self.contract = Contract(config)
        self.is_batched: bool = config.max_batch_size > 0
        self.is_decoupled: bool = config.model_transaction_policy.decoupled
        self.labels = {
            port.name: model_config.read_text(
                model_config.file_inside(source.folder, port.label_filename)
            ).splitlines()
            for port in config.output
            if port.label_filename
        }
        self.requests: set[Request] = set()  # those that haven't had their final response
        self._loop = asyncio.get_running_loop()
        self._is_idle = asyncio.Event()
        self._has_given_up = False

        self._policy = QueuePolicy(config)
        self._tracer, self._time_limit = host.tracer, host.settings.request_timeout
        is_ordered = (
            config.dynamic_batching.preserve_ordering
            or config.sequence_batching.oldest.preserve_ordering
        )
        self._order = _Order() if is_ordered and not self.is_decoupled else None

    def submit(self, request: Request, respond: Respond) -> None:
        """Every failure goes to `respond`."""
        self.requests.add(request)
        arrival = time.monotonic_ns()
        if self._tracer:
            respond = self._tracer.traced(self.name, self.version, request, respond)
        try:
            self.contract.admit(request)
            self._policy.admit(request, self.requests)
            if self._order:
                respond = self._order.take_turn(respond)
            if self._time_limit:
                respond = _Deadline(request, respond, self._time_limit).respond
            self.backend.submit(request, partial(self._respond, request, arrival, respond))
        except Exception as error:
            self._respond(request, arrival, respond, Response(error=as_serve_error(error)))

    def ask(self, request: Request) -> asyncio.Future[Response]:
        """`submit`, for a model that isn't decoupled. Cancelling the future cancels the request."""
        answer: asyncio.Future[Response] = self._loop.create_future()
        answer.add_done_callback(lambda done: request.cancel() if done.cancelled() else None)
        self.submit(request, partial(_resolve, answer))
        return answer

    def _respond(
        self, request: Request, arrival: int, respond: Respond, response: Response
    ) -> None:
        if response.outputs is not None:
            try:
                response.outputs = self.contract.deliver(request, response.outputs)
            except ServeError as error:
                response.outputs, response.error = None, error
        if response.is_final:
            self.statistics.count_request(request, arrival, response.error)
            self.requests.discard(request)
            request.on_cancel = None  # it may close a cycle, which would keep the tensors alive
            if not self.requests:
                self._is_idle.set()
        respond(response)

    async def idle(self) -> None:
        while self.requests and not self._has_given_up:
            self._is_idle.clear()
            await self._is_idle.wait()

    def give_up(self) -> None:
        """Stop waiting for the requests that are left."""
        self._has_given_up = True
        self._is_idle.set()

    async def close(self) -> None:
        await self.idle()
        try:
            await self.backend.close()
        except Exception:
            log.exception("'%s' failed to unload", self.name)


class _Order:
    """Holds each response back until those of all earlier requests have gone."""

    def __init__(self) -> None:
        self._turns: deque[tuple[Respond, list[Response]]] = deque()

    def take_turn(self, respond: Respond) -> Respond:
        held: list[Response] = []
        self._turns.append((respond, held))
        return partial(self._hold, held)

    def _hold(self, held: list[Response], response: Response) -> None:
        held.append(response)
        while self._turns and self._turns[0][1]:
            respond, ready = self._turns.popleft()
            respond(ready.pop())


class _Deadline:
    """Fails a request that takes too long, without waiting for the model to give it up."""

    def __init__(self, request: Request, respond: Respond, seconds: float) -> None:
        self._respond, self._has_passed = respond, False
        self._timer = asyncio.get_running_loop().call_later(seconds, self._expire, request, seconds)

    def respond(self, response: Response) -> None:
        if response.is_final:
            self._timer.cancel()
        if not self._has_passed:
            self._respond(response)

    def _expire(self, request: Request, seconds: float) -> None:
        message = f"The request took over {seconds:g} s. The server's --request-timeout sets that."
        self._has_passed = True
        self._respond(Response(error=ServeError(message, Status.DEADLINE_EXCEEDED)))
        request.cancel()


def _resolve(answer: asyncio.Future[Response], response: Response) -> None:
    if not answer.done():
        answer.set_result(response)


def as_serve_error(error: BaseException) -> ServeError:
    """A copy without a traceback, whose frames would keep the request's tensors alive."""
    if isinstance(error, ServeError):
        return ServeError(str(error), error.status)
    log.error("A request failed unexpectedly", exc_info=error)
    return ServeError(f"{type(error).__name__}: {error}", Status.INTERNAL)


class DeclaredTensor:
    """An input or an output. Clients see `shape`, and the model sees `inner`."""

    def __init__(self, config: ModelConfig, port: Port) -> None:
        self.name: str = port.name
        self.datatype = model_config.port_datatype(port)
        self.dtype = DTYPES[self.datatype]
        self.shape = full_shape(config, port.dims)
        self.inner = full_shape(
            config, port.reshape.shape if port.HasField("reshape") else port.dims
        )
        self.last_accepted: Shape | None = None

    def check(self, array: Array) -> None:
        if array.dtype != self.dtype:
            given = DATATYPES.get(array.dtype, array.dtype)
            raise ServeError(f"'{self.name}' is {given}, but the model takes {self.datatype}.")
        # A scalar is declared as [1], and clients that aren't Triton's send it as it is.
        if not fits(array.shape, self.shape) and not array.shape == self.inner == ():
            raise ServeError(
                f"'{self.name}' has shape {list(array.shape)}, "
                f"but the model takes {list(self.shape)}."
            )
        self.last_accepted = array.shape


class Contract:
    """Holds requests to a config. It copies what it needs, because reading a protobuf is slow."""

    def __init__(self, config: ModelConfig) -> None:
        self.inputs = {port.name: DeclaredTensor(config, port) for port in config.input}
        self.outputs = {port.name: DeclaredTensor(config, port) for port in config.output}
        self._required = {port.name for port in config.input if not port.optional}
        self._max_rows = config.max_batch_size
        self._reshaped_inputs = [x for x in self.inputs.values() if x.inner != x.shape]
        self._reshaped_outputs = [x for x in self.outputs.values() if x.inner != x.shape]
        self._all_outputs = tuple(self.outputs)

    def admit(self, request: Request) -> None:
        """Check a request, and complete it for the backend."""
        inputs = request.inputs
        for name, array in inputs.items():
            if (port := self.inputs.get(name)) is None:
                raise _unknown("input", name, self.inputs)
            if array.shape != port.last_accepted or array.dtype is not port.dtype:
                port.check(array)
        if len(inputs) < len(self.inputs) and (missing := self._required - inputs.keys()):
            raise ServeError(" ".join(f"The input '{x}' is missing." for x in sorted(missing)))
        for name in request.outputs:
            if name not in self.outputs:
                raise _unknown("output", name, self.outputs)
        request.outputs = request.outputs or self._all_outputs
        if self._max_rows and inputs:
            request.rows = self._rows(inputs)
        for port in self._reshaped_inputs:
            if port.name in inputs and inputs[port.name].ndim == len(port.shape):
                inputs[port.name] = _reshaped(inputs[port.name], port.shape, port.inner)

    def _rows(self, inputs: dict[str, Array]) -> int:
        rows, *others = set(map(len, inputs.values()))
        if others:
            sizes = ", ".join(f"'{name}' has {len(array)}" for name, array in inputs.items())
            raise ServeError(f"The inputs must have one batch size, but {sizes}.")
        if rows > self._max_rows:
            raise ServeError(f"The batch size is {rows}, but max_batch_size is {self._max_rows}.")
        return rows

    def deliver(self, request: Request, outputs: dict[str, Array]) -> dict[str, Array]:
        """The outputs that were asked for, as the client is to see them."""
        if self._reshaped_outputs or tuple(outputs) != request.outputs:
            outputs = {name: outputs[name] for name in request.outputs if name in outputs}
        for port in self._reshaped_outputs:
            if (array := outputs.get(port.name)) is None:
                continue
            if fits(array.shape, port.inner):
                outputs[port.name] = _reshaped(array, port.inner, port.shape)
            elif not fits(array.shape, port.shape):
                raise ServeError(
                    f"The model gave '{port.name}' the shape {list(array.shape)}, "
                    f"but its config reshapes it from {list(port.inner)}.",
                    Status.INTERNAL,
                )
        return outputs


def _reshaped(array: Array, old: Shape, new: Shape) -> Array:
    """The sizes that vary keep their order."""
    varying = (size for size, declared in zip(array.shape, old, strict=True) if declared == -1)
    return array.reshape([next(varying) if size == -1 else size for size in new])


def _unknown(kind: str, name: str, names: Collection[str]) -> ServeError:
    known = ", ".join(names) or "none"
    return ServeError(f"{unknown_name(kind, name[:256], list(names))} The model has: {known}.")
