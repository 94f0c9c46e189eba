"""A loaded Python model: its queue, and its instances, each of which keeps one worker alive."""

from __future__ import annotations

import asyncio
import itertools
import json
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Self

from google.protobuf.json_format import ParseError
from tritonclient.grpc.model_config_pb2 import DataType

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.runtime.runner.backlog import Backlog
from tensorkiln.serve.backend import Host, Source
from tensorkiln.serve.model_config import ModelConfig, config_as_json, config_from_json
from tensorkiln.serve.protocol import Request, Respond, Response, ServeError, Status
from tensorkiln.serve.python.channel import (
    Cancel,
    Execute,
    Executed,
    Job,
    Parcel,
    Payload,
    Reply,
    TensorRef,
)
from tensorkiln.serve.python.custom_metrics import CustomMetrics
from tensorkiln.serve.python.process import Process, Services

log = logging.getLogger(__name__)

# A lone worker is sent some batches ahead if they are so quick, in nanoseconds, that it would
# otherwise spend much of its time waiting to be woken.
QUICK_BATCH_NS, MAX_BATCHES_AHEAD = 1_000_000, 16

# These times are in seconds.
CHECK_INTERVAL = 0.25
MIN_BACKOFF, MAX_BACKOFF = 0.1, 30.0
START_TIMEOUT = 600.0  # or --worker-timeout, if longer: `initialize` may have weights to download
EXIT_TIMEOUT = 2.0  # after `finalize`, for threads that the model left running

_numbers = itertools.count(1)


class PythonBackend:
    def __init__(self, source: Source, host: Host) -> None:
        self.source, self.host, self.config = source, host, source.config
        self.metrics = CustomMetrics(host.metrics)
        self.instances: list[Instance] = []
        self._backlog: Backlog[Ticket] = Backlog(None, 0)
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_time = math.inf
        self._problem = "Its worker has died."

    @classmethod
    async def load(cls, source: Source, host: Host) -> Self:
        if "EXECUTION_ENV_PATH" in source.config.parameters:
            raise UnsupportedError(
                "The parameter EXECUTION_ENV_PATH isn't supported.\n"
                "  Remove it, and install the model's packages beside the server."
            )
        model = cls(source, host)
        try:
            await model._start()
        except BaseException:
            await model.close()
            raise
        return model

    async def _start(self) -> None:
        filename = self.config.default_model_filename or self.source.file.name
        self.config.default_model_filename = filename  # as in Triton, since models read it
        self.instances.extend(Instance(self, x) for x in _placements(self.config))
        await asyncio.gather(*(instance.import_model() for instance in self.instances))
        given = json.dumps(config_as_json(self.config))
        if completed := await self.instances[0].ask("complete_config", given):
            try:
                self.config.CopyFrom(config_from_json(completed))
            except ParseError as error:
                raise ModelError(f"auto_complete_config gave an invalid config: {error}") from None
        self._configure(self.config)
        await asyncio.gather(*(instance.initialize() for instance in self.instances))
        for instance in self.instances:
            instance.supervise()

    def _configure(self, config: ModelConfig) -> None:
        batching = config.dynamic_batching
        self._is_batched = config.HasField("dynamic_batching") and config.max_batch_size > 0
        if self._is_batched:
            max_wait = batching.max_queue_delay_microseconds / 1e6
            self._backlog = Backlog(config.max_batch_size, max_wait)
        policy = batching.default_queue_policy
        self._capacity = policy.max_queue_size or self.host.settings.max_queue
        self._ragged = {port.name for port in config.input if port.allow_ragged_batch}
        self._types = {port.name: port.data_type for port in config.output}
        self.is_decoupled: bool = config.model_transaction_policy.decoupled

    @property
    def is_ready(self) -> bool:
        return any(instance.is_ready for instance in self.instances)

    def _is_serving(self) -> bool:
        return any(instance.is_serving for instance in self.instances)

    def submit(self, request: Request, respond: Respond) -> None:
        if request.is_cancelled:
            raise ServeError("The request was cancelled.", Status.CANCELLED)
        if not (self._is_batched or self._backlog) and (idle := self._idlest()) is not None:
            idle.execute([Ticket(request, respond, None, self._withdraw)])
            return
        if not self._is_serving():
            message = f"'{self.config.name}' is restarting. {self._problem}"
            raise ServeError(message, Status.UNAVAILABLE)
        waiting, batches = len(self._backlog), self.instances[0].batches
        if len(batches) > 1:
            waiting += sum(map(len, batches)) - len(batches[0])  # those that were sent ahead
        if waiting >= self._capacity:
            message = f"{waiting} requests are waiting for '{self.config.name}' already."
            raise ServeError(message, Status.UNAVAILABLE)
        key = self._key(request) if self._is_batched else None
        ticket = Ticket(request, respond, key, self._withdraw)
        self._backlog.add(ticket)
        self.dispatch()
        if request.timeout is not None:
            self._wake_by(ticket.deadline)

    def _key(self, request: Request) -> Hashable:
        """Models join the requests of a batch, trusting that only their rows differ."""
        return frozenset(
            (name, None if name in self._ragged else array.shape[1:])
            for name, array in request.inputs.items()
        )

    def dispatch(self) -> None:
        backlog = self._backlog
        while backlog and (instance := self._freest()) is not None:
            now = time.monotonic()
            patience = backlog.patience(now)
            is_early = patience > 0 or instance.batches
            batch = backlog.full_batch() if is_early else backlog.oldest_batch()
            # Once a request is with a worker, its time can't run out.
            if not batch or (instance.batches and any(x.deadline < math.inf for x in batch)):
                if patience > 0:
                    self._wake_by(now + patience)
                return
            for ticket in batch:
                backlog.remove(ticket)
            instance.execute(batch)

    def _freest(self) -> Instance | None:
        if len(self.instances) == 1:
            # With several, a request that was sent ahead might wait while another is idle.
            (only,) = self.instances
            depth = MAX_BATCHES_AHEAD if only.last_duration < QUICK_BATCH_NS else 1
            return only if len(only.batches) < depth and only.has_room else None
        return self._idlest()

    def _idlest(self) -> Instance | None:
        """The instance that isn't executing and has the fewest requests open."""
        best = None
        for instance in self.instances:
            if not instance.batches and instance.has_room:
                best = instance if best is None or len(instance) < len(best) else best
        return best

    def _wake_by(self, when: float) -> None:
        if when < self._alarm_time:
            if self._alarm:
                self._alarm.cancel()
            self._alarm_time = when
            self._alarm = asyncio.get_running_loop().call_later(when - time.monotonic(), self._wake)

    def _wake(self) -> None:
        self._alarm_time, now = math.inf, time.monotonic()
        for ticket in [ticket for ticket in self._backlog if ticket.deadline <= now]:
            message = f"The request didn't start within {ticket.request.timeout:.3g} s."
            self._drop(ticket, message, Status.UNAVAILABLE)
        self.dispatch()
        self._wake_by(min((ticket.deadline for ticket in self._backlog), default=math.inf))

    def _withdraw(self, ticket: Ticket) -> None:
        self._drop(ticket, "The request was cancelled.", Status.CANCELLED)

    def _drop(self, ticket: Ticket, message: str, status: Status) -> None:
        if ticket in self._backlog:  # failing one request may cancel another
            self._backlog.remove(ticket)
            ticket.fail(message, status)

    def report_failure(self, problem: str) -> None:
        """Requests wait for another instance, but not for a restart, which may never succeed."""
        self._problem = problem
        if not self._is_serving():
            self._drop_all(problem)

    def _drop_all(self, message: str) -> None:
        for ticket in list(self._backlog):
            self._drop(ticket, message, Status.UNAVAILABLE)

    def check_dtypes(self, outputs: list[TensorRef] | None) -> None:
        """An output passes as it is, as in Triton, whose own examples rely on that."""
        for name, number, _, _, _ in outputs or ():
            if self._types.get(name, number) != number:
                declared = DataType.Name(self._types.pop(name))  # so that it warns only once
                message = "'%s' gives '%s' as %s, but its config says %s."
                log.warning(message, self.config.name, name, DataType.Name(number), declared)

    async def close(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._drop_all("The model was unloaded.")
        try:
            await asyncio.gather(*(instance.close() for instance in self.instances))
        finally:
            self.metrics.close()


def _placements(config: ModelConfig) -> Iterator[InstanceSpec]:
    """A model is only told its device, and does with that what it likes."""
    for group in config.instance_group:
        kind = group.Kind.Name(group.kind).removeprefix("KIND_")
        devices = (group.gpus or [0]) if kind == "GPU" else [0]
        for number, device in enumerate([*devices] * group.count):
            yield InstanceSpec(f"{group.name}_{number}", kind, device)


class InstanceSpec(NamedTuple):
    name: str
    kind: str
    device: int


class Instance:
    def __init__(self, model: PythonBackend, placement: InstanceSpec) -> None:
        self._model, self._placement = model, placement
        self._settings = model.host.settings
        self._open: dict[int, Ticket] = {}  # sent, and not yet finished; oldest first
        self.batches: deque[list[Ticket]] = deque()  # sent, and `execute` hasn't returned
        self.last_duration = math.inf
        self._last_progress = 0
        self._backoff = MIN_BACKOFF
        self._supervisor: asyncio.Task[None] | None = None
        self._is_initialized = False
        self._spawn()

    def __len__(self) -> int:
        return len(self._open)

    @property
    def is_serving(self) -> bool:
        return self._is_initialized and self.process.is_alive

    @property
    def is_ready(self) -> bool:
        return self.is_serving and self._services.is_model_ready

    @property
    def has_room(self) -> bool:
        """Whether it may take more requests. A decoupled model could gather streams without end."""
        return self.is_serving and len(self._open) < self._settings.max_queue

    def _spawn(self) -> None:
        self.process = Process(self._placement.name, self._receive)
        self._services = Services(self._model.host, self._model.metrics, self.process)
        self.process.ended.add_done_callback(self._services.close)

    async def ask(self, method: str, *arguments: Any) -> Any:
        """Run a step of the worker's start."""
        limit = max(START_TIMEOUT, self._settings.worker_timeout)
        question = asyncio.ensure_future(self.process.ask(method, *arguments))
        deadline = time.monotonic() + limit
        try:
            while not (await asyncio.wait([question], timeout=CHECK_INTERVAL))[0]:
                self.process.check()
                if time.monotonic() > deadline:
                    self.process.kill(f"didn't start within {limit:g} s")
        finally:
            question.cancel()
        return question.result()

    async def import_model(self) -> None:
        file = self._model.source.file.absolute()
        await self.ask("import_model", str(file), log.getEffectiveLevel())

    async def initialize(self) -> None:
        source, config = self._model.source, self._model.config
        arguments = {
            "model_config": json.dumps(config_as_json(config)),
            "model_instance_name": self._placement.name,
            "model_instance_kind": self._placement.kind,
            "model_instance_device_id": str(self._placement.device),
            "model_repository": str(source.folder.absolute()),
            "model_version": str(source.version),
            "model_name": config.name,
        }
        await self.ask("initialize", arguments, config.model_transaction_policy.decoupled)
        self._is_initialized = True

    def supervise(self) -> None:
        self._supervisor = asyncio.create_task(self._supervise())

    def execute(self, batch: list[Ticket]) -> None:
        parcel = Parcel()
        try:
            self.process.send(Execute([ticket.job(parcel) for ticket in batch]), parcel)
        except Exception as error:
            if len(batch) == 1:
                batch[0].fail(f"The request can't be passed to the model: {error}", Status.INVALID)
            else:
                for ticket in batch:
                    self.execute([ticket])
            return
        now = time.monotonic_ns()
        if not self.batches:
            self._last_progress = now
        self.batches.append(batch)
        for ticket in batch:
            ticket.request.started, ticket.withdraw = now, self._cancel
            self._open[ticket.number] = ticket

    def _cancel(self, ticket: Ticket) -> None:
        self.process.notify(Cancel(ticket.number))

    def _receive(self, message: Any, payload: Payload) -> None:
        if type(message) is Executed:
            self._last_progress = message.end
            if batch := self.batches.popleft():
                self._count(batch, message)
            self._model.dispatch()  # first, so that the worker is busy while these are answered
            for reply in message.replies:
                self._deliver(reply, payload)
            self._model.dispatch()  # they may have made room
        elif type(message) is Reply:
            self._last_progress = time.monotonic_ns()
            self._deliver(message, payload)
            self._model.dispatch()
        else:
            self._services.serve(message, payload)

    def _count(self, batch: list[Ticket], executed: Executed) -> None:
        rows = 0
        for ticket in batch:
            ticket.request.started, ticket.is_executed = executed.start, True
            rows += ticket.rows
        self.last_duration = duration = executed.end - executed.start
        self._backoff = MIN_BACKOFF
        self._model.source.statistics.count_execution(rows, duration)

    def _deliver(self, reply: Reply, payload: Payload) -> None:
        if ticket := self._open.get(reply.number):
            outputs = None if reply.outputs is None else payload.arrays(reply.outputs)
            failure = reply.failure
            error = ServeError(failure[0], Status[failure[1]]) if failure else None
            response = Response(outputs, error, reply.is_final, reply.parameters)
            self._model.check_dtypes(reply.outputs)
            if reply.is_final:
                self._open.pop(reply.number).finish(response)
            else:
                ticket.respond(response)

    async def _supervise(self) -> None:
        name = self._placement.name
        while True:
            birth = time.monotonic()
            while not (await asyncio.wait([self.process.ended], timeout=CHECK_INTERVAL))[0]:
                self.process.check()
                self._check_progress()
            self._is_initialized = False
            if time.monotonic() - birth > MAX_BACKOFF:
                self._backoff = MIN_BACKOFF
            problem = f"The worker of '{name}' {self.process.ended.result()}."
            self.batches.clear()
            self._fail_all(problem)
            self._model.report_failure(problem)
            await self._restart(problem)
            self._model.dispatch()

    async def _restart(self, problem: str) -> None:
        while not self._is_initialized:
            log.error("%s Starting another in %g s.", problem, self._backoff)
            await asyncio.sleep(self._backoff)
            self._backoff = min(2 * self._backoff, MAX_BACKOFF)
            try:
                self._spawn()
                await self.import_model()
                await self.initialize()
            except Exception as error:
                self.process.kill()
                problem = f"The worker of '{self._placement.name}' failed to start: {error}"
                self._model.report_failure(problem)

    def _check_progress(self) -> None:
        limit = self._settings.worker_timeout
        since = self._last_progress if self.batches else time.monotonic_ns()
        oldest = next(iter(self._open.values()), None)
        if oldest and oldest.is_executed and not self._model.is_decoupled:
            since = min(since, oldest.request.started)  # the model kept it, to answer later
        if time.monotonic_ns() - since > limit * 1e9:
            self.process.kill(f"was stuck for {limit:g} s, and was stopped")
        elif oldest and not self.batches:
            # A stream may be quiet for any time, as long as its worker can still answer.
            self.execute([])

    def _fail_all(self, message: str) -> None:
        tickets, self._open = self._open, {}
        for ticket in tickets.values():
            ticket.fail(message, Status.UNAVAILABLE)

    async def close(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
        # A model that is still executing a request has outlasted the drain.
        can_finalize = self.is_serving and all(x.is_executed for x in self._open.values())
        self._is_initialized = False
        for ticket in self._open.values():
            self._cancel(ticket)
        self._fail_all("The model was unloaded.")
        try:
            if can_finalize:
                await self._finalize()
        finally:
            self.process.kill()
        await self.process.wait()

    async def _finalize(self) -> None:
        limit = max(self._settings.drain_timeout, EXIT_TIMEOUT)
        try:
            await asyncio.wait_for(self.process.ask("finalize"), limit)
            await asyncio.wait([self.process.ended], timeout=EXIT_TIMEOUT)
        except TimeoutError:
            log.error("'%s' didn't finalize within %g s.", self._placement.name, limit)
        except ModelError as error:
            log.error("'%s' failed to finalize: %s", self._placement.name, error)


class Ticket:
    """A request on its way through. Its holder sets `withdraw`, which is told of a cancellation."""

    __slots__ = (
        *("arrival", "deadline", "is_executed", "key", "number"),
        *("request", "respond", "rows", "withdraw"),
    )

    def __init__(
        self, request: Request, respond: Respond, key: Hashable, withdraw: Callable[[Ticket], None]
    ) -> None:
        self.request, self.respond, self.withdraw = request, respond, withdraw
        self.number, self.rows, self.key = next(_numbers), request.rows, key
        self.arrival = time.monotonic()
        self.deadline = math.inf if request.timeout is None else self.arrival + request.timeout
        self.is_executed = False
        request.on_cancel = self._cancel

    def _cancel(self) -> None:
        self.withdraw(self)

    def job(self, parcel: Parcel) -> Job:
        request = self.request
        inputs, parameters = parcel.add(request.inputs), dict(request.parameters)
        return Job(self.number, inputs, list(request.outputs), request.id, parameters)

    def finish(self, response: Response) -> None:
        self.request.on_cancel = None  # a cycle would keep the inputs until the next collection
        self.respond(response)

    def fail(self, message: str, status: Status) -> None:
        self.finish(Response(error=ServeError(message, status)))
