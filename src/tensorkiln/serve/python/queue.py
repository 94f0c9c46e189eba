"""The requests that wait for a Python model's workers, and which of them go together."""

from __future__ import annotations

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from tensorkiln.runtime.runner.backlog import Backlog
from tensorkiln.serve.model_config import ModelConfig
from tensorkiln.serve.protocol import Request, Respond, Response, ServeError, Status
from tensorkiln.serve.python.channel import (
    Job,
    Parcel,
)
from tensorkiln.serve.scheduling import BatchPolicy
from tensorkiln.serve.sequence_tensors import Controls

if TYPE_CHECKING:
    from tensorkiln.serve.python.python_backend import Instance

# A lone worker is sent some batches ahead if they are so quick, in nanoseconds, that it would
# otherwise spend much of its time waiting to be woken.
QUICK_BATCH_NS, MAX_BATCHES_AHEAD = 1_000_000, 16

_numbers = itertools.count(1)


class Ticket:
    """A request on its way through. Its holder sets `withdraw`, which is told of a cancellation."""

    __slots__ = (
        *("arrival", "deadline", "is_executed", "is_held", "key", "number", "priority"),
        *("request", "respond", "rows", "unacknowledged", "withdraw"),
    )

    def __init__(
        self, request: Request, respond: Respond, key: Hashable, withdraw: Callable[[Ticket], None]
    ) -> None:
        self.request, self.respond, self.withdraw = request, respond, withdraw
        self.number, self.rows, self.key = next(_numbers), request.rows, key
        self.arrival = time.monotonic()
        self.deadline = math.inf if request.timeout is None else self.arrival + request.timeout
        self.is_executed = self.is_held = False
        self.priority, self.unacknowledged = request.priority, 0
        request.on_cancel = self._cancel

    def _cancel(self) -> None:
        self.withdraw(self)

    def job(self, parcel: Parcel) -> Job:
        request = self.request
        inputs, parameters = parcel.add(request.inputs), dict(request.parameters)
        return Job(
            self.number, inputs, list(request.outputs), request.id, parameters, request.trace
        )

    def finish(self, response: Response) -> None:
        self.request.on_cancel = None  # a cycle would keep the inputs until the next collection
        self.respond(response)

    def fail(self, message: str, status: Status) -> None:
        self.finish(Response(error=ServeError(message, status)))


class Queue:
    """The requests that wait for any of some instances."""

    def __init__(self, config: ModelConfig, policy: BatchPolicy, instances: list[Instance]) -> None:
        self._name, self._instances = config.name, instances
        self._is_batched, self._capacity = bool(policy.max_batch), policy.capacity
        self._backlog: Backlog[Ticket] = Backlog(
            policy.max_batch, policy.max_wait, policy.preferred
        )
        self._ragged = {port.name for port in config.input if port.allow_ragged_batch}
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_time = math.inf
        self._problem = "Its worker has died."

    def _is_serving(self) -> bool:
        return any(instance.is_serving for instance in self._instances)

    def submit(self, request: Request, respond: Respond) -> None:
        if not (self._is_batched or self._backlog) and (idle := self._idlest()) is not None:
            idle.execute([Ticket(request, respond, None, self._withdraw)])
            return
        if not self._is_serving():
            message = f"'{self._name}' is restarting. {self._problem}"
            raise ServeError(message, Status.UNAVAILABLE)
        waiting, batches = len(self._backlog), self._instances[0].batches
        if len(batches) > 1:
            waiting += sum(map(len, batches)) - len(batches[0])  # those that were sent ahead
        if waiting >= self._capacity:
            message = f"{waiting} requests are waiting for '{self._name}' already."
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
        if len(self._instances) == 1:
            # With several, a request that was sent ahead might wait while another is idle.
            (only,) = self._instances
            depth = MAX_BATCHES_AHEAD if only.last_duration < QUICK_BATCH_NS else 1
            return only if len(only.batches) < depth and only.has_room else None
        return self._idlest()

    def _idlest(self) -> Instance | None:
        """The instance that isn't executing and has the fewest requests open."""
        best = None
        for instance in self._instances:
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

    def close(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._drop_all("The model was unloaded.")


def in_slots(batch: list[Ticket], controls: Controls) -> list[Ticket]:
    """For the direct strategy, a request's place in the batch is its sequence's slot.

    The gaps get requests whose READY control is false, if the model has that control.
    """
    placed = {x.request.slot.position: x for x in batch if x.request.slot}
    like = batch[0].request
    for position in range(max(placed) if controls.marks_idle_slots else 0):
        if position not in placed:
            filler = Request(controls.idle_inputs(like.inputs), like.outputs, rows=0)
            placed[position] = Ticket(filler, lambda _: None, None, lambda _: None)
    return [placed[position] for position in sorted(placed)]
