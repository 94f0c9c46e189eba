"""What a worker may ask of the server: other models, model control, metrics and the log."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from tensorkiln.errors import KilnError
from tensorkiln.serve.backend import Host, Request, Response, ServeError, Status
from tensorkiln.serve.python.channel import Block, Parcel
from tensorkiln.serve.python.messages import Answer, Ask, Call, Cancel, Reply
from tensorkiln.serve.python.metrics import ModelMetrics
from tensorkiln.serve.python.process import Process
from tensorkiln.serve.python.tickets import as_reply

log = logging.getLogger(__name__)


class Services:
    """For one worker."""

    def __init__(self, host: Host, metrics: ModelMetrics, process: Process) -> None:
        self._host, self._process = host, process
        self._calls: dict[int, Request] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self.is_model_willing = True  # what its own `is_ready` last said
        self._methods: dict[str, Callable[..., Any]] = {
            "load": host.load,
            "unload": host.unload,
            "is_ready": host.is_ready,
            "set_willing": partial(setattr, self, "is_model_willing"),
            "log": partial(_log, process.name),
            "add_family": metrics.add_family,
            "add_metric": metrics.add_metric,
            "update_metric": metrics.update,
            "read_metric": metrics.read,
        }

    def serve(self, message: Call | Cancel | Ask, block: Block) -> None:
        if isinstance(message, Call):
            self._call(message, block)
        elif isinstance(message, Ask):
            self._ask(message)
        elif request := self._calls.get(message.number):
            request.cancel()

    def _call(self, call: Call, block: Block) -> None:
        job = call.job
        request = self._calls[job.number] = Request(
            block.arrays(job.inputs), job.outputs, job.parameters, job.id, timeout=call.timeout
        )
        respond = partial(self._relay, job.number)
        try:
            config = self._host.config(call.model, call.version)
            if config.model_transaction_policy.decoupled and not call.is_decoupled:
                raise ServeError(f"'{call.model}' is decoupled, so call it with decoupled=True.")
        except ServeError as error:
            respond(Response(error=error))
        else:
            self._host.submit(call.model, call.version, request, respond)

    def _relay(self, number: int, response: Response) -> None:
        request = self._calls.pop(number, None) if response.is_final else self._calls.get(number)
        if request is None:
            return
        parcel = Parcel()
        try:
            self._process.notify(as_reply(number, response, parcel), parcel)
        except Exception as error:
            failure = f"The response can't be passed on: {error}", Status.INTERNAL.name
            self._process.notify(Reply(number, failure=failure))
            self._calls.pop(number, None)
            request.cancel()

    def _ask(self, ask: Ask) -> None:
        try:
            value = self._methods[ask.method](*ask.arguments)
        except KilnError as error:
            self._answer(Answer(ask.number, error=str(error)))
            return
        if inspect.isawaitable(value):
            self._tasks.add(task := asyncio.create_task(self._answer_later(ask.number, value)))
            task.add_done_callback(self._tasks.discard)
        else:
            self._answer(Answer(ask.number, value))

    async def _answer_later(self, number: int, value: Awaitable[Any]) -> None:
        try:
            self._answer(Answer(number, await value))
        except Exception as error:
            self._answer(Answer(number, error=str(error)))

    def _answer(self, answer: Answer) -> None:
        if answer.number:
            self._process.notify(answer)

    def close(self, _: object = None) -> None:
        """The worker is gone, so nobody wants what it asked of other models."""
        calls, self._calls = self._calls, {}
        for request in calls.values():
            request.cancel()


def _log(name: str, level: int, message: str) -> None:
    log.log(level, "%s: %s", name, message)
