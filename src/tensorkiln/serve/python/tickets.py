"""A request on its way through a Python model, and responses as they cross to and from workers."""

import itertools
import math
import time
from collections.abc import Callable, Hashable

from tensorkiln.serve.backend import Request, Respond, Response, ServeError, Status
from tensorkiln.serve.python.channel import Block, Parcel
from tensorkiln.serve.python.messages import Job, Reply

_numbers = itertools.count(1)


class Ticket:
    """`withdraw` is told of a cancellation. Whoever holds the ticket sets it."""

    __slots__ = (
        *("arrival", "deadline", "is_executed", "key", "number"),
        *("request", "respond", "rows", "withdraw"),
    )

    def __init__(
        self,
        request: Request,
        respond: Respond,
        key: Hashable,
        withdraw: Callable[["Ticket"], None],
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


def as_response(reply: Reply, block: Block) -> Response:
    outputs = None if reply.outputs is None else block.arrays(reply.outputs)
    error = ServeError(reply.failure[0], Status[reply.failure[1]]) if reply.failure else None
    return Response(outputs, error, reply.is_final, reply.parameters)


def as_reply(number: int, response: Response, parcel: Parcel) -> Reply:
    outputs = None if response.outputs is None else parcel.add(response.outputs)
    failure = (str(response.error), response.error.status.name) if response.error else None
    parameters = dict(response.parameters) if response.parameters else None
    return Reply(number, outputs, failure, response.is_final, parameters)
