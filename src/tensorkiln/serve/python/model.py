"""A loaded Python model: its queue, and the choice of which instance takes which requests."""

import asyncio
import json
import logging
import math
import time
from collections.abc import Hashable, Iterator
from typing import Self

from google.protobuf.json_format import ParseError
from tritonclient.grpc.model_config_pb2 import DataType

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.runtime.runner.backlog import Backlog
from tensorkiln.serve.backend import Host, Request, Respond, ServeError, Source, Status
from tensorkiln.serve.config import ModelConfig, config_as_json, config_from_json
from tensorkiln.serve.python.instance import Instance, Placement
from tensorkiln.serve.python.messages import Placed
from tensorkiln.serve.python.metrics import ModelMetrics
from tensorkiln.serve.python.tickets import Ticket

log = logging.getLogger(__name__)

# A lone worker is sent some batches ahead if they are so quick, in nanoseconds, that it would
# otherwise spend much of its time waiting to be woken.
QUICK, MOST_AHEAD = 1_000_000, 16


class PythonModel:
    def __init__(self, source: Source, host: Host) -> None:
        self.source, self.host, self.config = source, host, source.config
        self.metrics = ModelMetrics(host.metrics)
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
        _fill_defaults(self.config, self.source.file.name)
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
            idle.execute(
                [Ticket(request, respond, None, self._withdraw)]
            )  # it has no need to queue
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
            depth = MOST_AHEAD if only.last_duration < QUICK else 1
            return only if len(only.batches) < depth and only.has_room else None
        return self._idlest()

    def _idlest(self) -> Instance | None:
        """Of those that aren't executing, the one with the fewest requests open."""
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

    def check_dtypes(self, outputs: list[Placed] | None) -> None:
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


def _fill_defaults(config: ModelConfig, filename: str) -> None:
    """As Triton does, since models read these."""
    config.default_model_filename = config.default_model_filename or filename
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for position, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{position}"
        group.count, group.kind = group.count or 1, group.kind or group.KIND_CPU


def _placements(config: ModelConfig) -> Iterator[Placement]:
    """A model is only told its device, and does with that what it likes."""
    for group in config.instance_group:
        kind = group.Kind.Name(group.kind).removeprefix("KIND_")
        devices = (group.gpus or [0]) if kind == "GPU" else [0]
        for number, device in enumerate([*devices] * group.count):
            yield Placement(f"{group.name}_{number}", kind, device)
