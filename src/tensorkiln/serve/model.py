"""One version of a model, as it is served: the part that is the same for every backend."""

import asyncio
import logging
import time
from collections import deque
from functools import partial

from tensorkiln.errors import ModelError
from tensorkiln.serve.backend import Backend, Request, Respond, Response, ServeError, Source, Status
from tensorkiln.serve.config import read_text
from tensorkiln.serve.contract import Contract
from tensorkiln.serve.review import review_completed

log = logging.getLogger(__name__)

MICROSECOND = 1e-6


class Model:
    """Checks each request, passes it to the backend, and counts it."""

    def __init__(self, source: Source, backend: Backend) -> None:
        config = self.config = backend.config
        review_completed(config)
        self.name: str = config.name
        self.version, self.statistics, self.backend = source.version, source.statistics, backend
        self.contract = Contract(config)
        self.is_batched: bool = config.max_batch_size > 0
        self.is_decoupled: bool = config.model_transaction_policy.decoupled
        self.labels = {
            port.name: _read_labels(source, port.label_filename)
            for port in config.output
            if port.label_filename
        }
        self.requests: set[Request] = set()  # those that haven't had their final response
        self._loop = asyncio.get_running_loop()
        self._is_idle = asyncio.Event()
        self._has_given_up = False

        policy = config.dynamic_batching.default_queue_policy
        rejects = policy.timeout_action == policy.REJECT
        self._timeout = rejects * policy.default_timeout_microseconds * MICROSECOND or None
        self._takes_timeouts = rejects and policy.allow_timeout_override
        is_ordered = config.dynamic_batching.preserve_ordering and not self.is_decoupled
        self._order = _Order() if is_ordered else None

    def submit(self, request: Request, respond: Respond) -> None:
        """Every failure goes to `respond`."""
        self.requests.add(request)
        arrival = time.monotonic_ns()
        try:
            self.contract.admit(request)
            asked = request.timeout if self._takes_timeouts else None
            request.timeout = min(asked, self._timeout or asked) if asked else self._timeout
            if self._order:
                respond = self._order.take_turn(respond)
            self.backend.submit(request, partial(self._respond, request, arrival, respond))
        except Exception as error:
            self._respond(request, arrival, respond, Response(error=as_serve_error(error)))

    async def ask(self, request: Request) -> Response:
        """`submit`, for a model that isn't decoupled. Cancelling the wait cancels the request."""
        answer: asyncio.Future[Response] = self._loop.create_future()
        self.submit(request, partial(_resolve, answer))
        try:
            return await answer
        except asyncio.CancelledError:
            request.cancel()
            raise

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


def _resolve(answer: asyncio.Future[Response], response: Response) -> None:
    if not answer.done():
        answer.set_result(response)


def as_serve_error(error: BaseException) -> ServeError:
    """It has no frames, which would hold on to tensors."""
    if isinstance(error, ServeError):
        return ServeError(str(error), error.status)
    log.error("A request failed unexpectedly", exc_info=error)
    return ServeError(f"{type(error).__name__}: {error}", Status.INTERNAL)


def _read_labels(source: Source, name: str) -> list[str]:
    if name.startswith("/") or ".." in name.split("/"):
        raise ModelError(f"label_filename '{name}' is outside the model's folder.")
    return read_text(source.folder / name).splitlines()
