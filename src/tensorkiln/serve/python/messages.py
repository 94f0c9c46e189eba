"""What the server and a worker say to each other."""

from typing import Any, Literal

from msgspec import Struct

Placed = tuple[str, int, tuple[int, ...], int, int]
"""A tensor in a block: its name, Triton's number for its dtype, its shape, offset and length."""

Failure = tuple[str, str]
"""A message, and the name of a `Status`."""

MetricKind = Literal["counter", "gauge", "histogram"]


class Message(Struct, array_like=True, tag=True, gc=False):
    pass


class Job(Struct, array_like=True, gc=False):
    """A request. Its sender chooses the `number`, which its replies repeat."""

    number: int
    inputs: list[Placed]
    outputs: list[str]
    id: str
    parameters: dict[str, Any]


class Reply(Message):
    """A response: to the server's job, or to a model's call."""

    number: int
    outputs: list[Placed] | None = None
    failure: Failure | None = None
    is_final: bool = True
    parameters: dict[str, Any] | None = None


class Cancel(Message):
    number: int


class Ask(Message):
    """Calls a method of the other side. The `Answer` repeats the `number`, and 0 asks for none."""

    number: int
    method: str
    arguments: list[Any]


class Answer(Message):
    number: int
    value: Any = None
    error: str | None = None


class Execute(Message):
    """Without jobs, it only checks that the worker is listening."""

    jobs: list[Job]


class Executed(Message):
    """The model is free for another batch. Times are from `time.monotonic_ns`."""

    replies: list[Reply]
    start: int
    end: int


class Call(Message):
    """A model's request to another model."""

    job: Job
    model: str
    version: int | None
    timeout: float | None
    is_decoupled: bool


ToWorker = Execute | Reply | Cancel | Ask | Answer
ToServer = Executed | Reply | Call | Cancel | Ask | Answer
