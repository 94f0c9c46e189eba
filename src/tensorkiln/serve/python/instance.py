"""One instance of a Python model: a worker, the requests that it has, and its replacement."""

from __future__ import annotations

import asyncio
import json
import logging
import math
import time
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkiln.errors import ModelError
from tensorkiln.serve.backend import Status
from tensorkiln.serve.config import config_as_json
from tensorkiln.serve.python.channel import Block, Parcel
from tensorkiln.serve.python.messages import Cancel, Execute, Executed, Reply
from tensorkiln.serve.python.process import Process
from tensorkiln.serve.python.services import Services
from tensorkiln.serve.python.tickets import Ticket, as_response

if TYPE_CHECKING:
    from tensorkiln.serve.python.model import PythonModel

log = logging.getLogger(__name__)

# In seconds.
CHECK_INTERVAL = 0.25
FIRST_BACKOFF, LAST_BACKOFF = 0.1, 30.0
START_TIMEOUT = 600.0  # at the least: `initialize` may have weights to download
EXIT_TIMEOUT = 2.0  # after `finalize`, for threads that the model left running


class Placement(NamedTuple):
    name: str
    kind: str
    device: int


class Instance:
    def __init__(self, model: PythonModel, placement: Placement) -> None:
        self._model, self._placement = model, placement
        self._settings = model.host.settings
        self._open: dict[int, Ticket] = {}  # sent, and not yet finished; oldest first
        self.batches: deque[list[Ticket]] = deque()  # sent, and `execute` hasn't returned
        self.last_duration = math.inf
        self._last_progress = 0
        self._backoff = FIRST_BACKOFF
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
        return self.is_serving and self._services.is_model_willing

    @property
    def has_room(self) -> bool:
        """For more requests. A decoupled model could otherwise gather streams without end."""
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

    def _receive(self, message: Any, block: Block) -> None:
        if type(message) is Executed:
            self._last_progress = message.end
            if batch := self.batches.popleft():
                self._count(batch, message)
            self._model.dispatch()  # first, so that the worker is busy while these are answered
            for reply in message.replies:
                self._deliver(reply, block)
            self._model.dispatch()  # they may have made room
        elif type(message) is Reply:
            self._last_progress = time.monotonic_ns()
            self._deliver(message, block)
            self._model.dispatch()
        else:
            self._services.serve(message, block)

    def _count(self, batch: list[Ticket], executed: Executed) -> None:
        rows = 0
        for ticket in batch:
            ticket.request.started, ticket.is_executed = executed.start, True
            rows += ticket.rows
        self.last_duration = duration = executed.end - executed.start
        self._backoff = FIRST_BACKOFF
        self._model.source.statistics.count_execution(rows, duration)

    def _deliver(self, reply: Reply, block: Block) -> None:
        if ticket := self._open.get(reply.number):
            response = as_response(reply, block)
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
            if time.monotonic() - birth > LAST_BACKOFF:
                self._backoff = FIRST_BACKOFF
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
            self._backoff = min(2 * self._backoff, LAST_BACKOFF)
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
