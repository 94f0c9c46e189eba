"""What the server and a model's backend ask of each other.

Everything here is used on the server's one event loop, and none of it is thread-safe.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tensorkiln.dtypes import Array
from tensorkiln.errors import KilnError

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from tensorkiln.serve.config import ModelConfig
    from tensorkiln.serve.settings import Settings
    from tensorkiln.serve.statistics import Statistics

Parameters = Mapping[str, bool | int | float | str]


class Status(Enum):
    """A kind of failure, as its HTTP status and its gRPC status."""

    INVALID = 400, "INVALID_ARGUMENT"
    UNAUTHENTICATED = 401, "UNAUTHENTICATED"
    FORBIDDEN = 403, "PERMISSION_DENIED"
    NOT_FOUND = 404, "NOT_FOUND"
    ALREADY_EXISTS = 409, "ALREADY_EXISTS"
    TOO_LARGE = 413, "RESOURCE_EXHAUSTED"
    CANCELLED = 499, "CANCELLED"
    INTERNAL = 500, "INTERNAL"
    UNKNOWN = 500, "UNKNOWN"
    UNSUPPORTED = 501, "UNIMPLEMENTED"
    UNAVAILABLE = 503, "UNAVAILABLE"

    def __init__(self, http: int, grpc: str) -> None:
        self.http, self.grpc = http, grpc


class ServeError(KilnError):
    """A request failed. The client is told the message and the status."""

    def __init__(self, message: str, status: Status = Status.INVALID) -> None:
        super().__init__(message)
        self.status = status


@dataclass(slots=True, eq=False)
class Request:
    """By the time a backend sees it, it has been checked against the model's config.

    Arrays may be read-only, strided or unaligned. BYTES tensors are object arrays of `bytes`, and
    BF16 ones have the dtype of `ml_dtypes`. `outputs` is never empty unless the model has none.
    """

    inputs: dict[str, Array]
    outputs: Collection[str] = ()
    parameters: Parameters = field(default_factory=dict)
    id: str = ""
    rows: int = 1  # the size of axis 0 if the model has a max_batch_size
    timeout: float | None = None  # the most seconds that it may wait to start
    # `time.monotonic_ns()` when the model began on it. The backend sets it, for the statistics.
    started: int = 0
    is_cancelled: bool = False
    on_cancel: Callable[[], object] | None = None  # the backend may set it, in `submit`

    def cancel(self) -> None:
        """Nobody wants the answer any more. The backend must still send a final response."""
        if not self.is_cancelled:
            self.is_cancelled = True
            if self.on_cancel:
                self.on_cancel()


@dataclass(slots=True)
class Response:
    """The arrays must stay valid for as long as anything refers to them.

    `outputs` is None if there is an error, or if the response only marks the end of a stream.
    The server drops outputs that weren't asked for.
    """

    outputs: dict[str, Array] | None = None
    error: ServeError | None = None
    is_final: bool = True
    parameters: Parameters | None = None


Respond = Callable[[Response], None]
"""Takes each response to one request, in order. Exactly one is final. It never raises."""


class Backend(Protocol):
    """One loaded version of a model."""

    @property
    def config(self) -> ModelConfig:
        """The config that it was given, with whatever the model completed."""

    @property
    def is_ready(self) -> bool: ...

    def submit(self, request: Request, respond: Respond) -> None:
        """Start on a request, without blocking. It may call `respond` before it returns.

        To refuse the request, as when the queue is full, raise `ServeError` and never respond.
        """

    async def close(self) -> None:
        """Free everything. Requests have finished, unless draining ran out of time: fail those."""


class Host(Protocol):
    """What the server does for a backend. A `version` of None means the latest."""

    @property
    def settings(self) -> Settings: ...

    @property
    def metrics(self) -> CollectorRegistry:
        """Collectors that are registered here appear on the metrics port."""

    def submit(self, name: str, version: int | None, request: Request, respond: Respond) -> None:
        """Check a request and pass it to a model. Every failure goes to `respond`."""

    def is_ready(self, name: str, version: int | None = None) -> bool: ...

    def config(self, name: str, version: int | None = None) -> ModelConfig:
        """Raises `ServeError` if the model isn't loaded."""

    async def load(
        self, name: str, config: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> None:
        """`config` is JSON. Raises `ServeError` if it fails, or if model control is off."""

    async def unload(self, name: str, dependents: bool = False) -> None: ...


@dataclass(frozen=True)
class Source:
    """A version of a model to load.

    `config` is the backend's own copy, to complete in place. It has a name and a backend, and
    the server checks it again afterwards. The server counts requests in `statistics`; the
    backend calls `statistics.count_execution` once for each batch that the model runs.
    """

    config: ModelConfig
    version: int
    folder: Path  # the model's own, which holds config.pbtxt and the versions
    file: Path  # such as folder / "1" / "model.py"
    statistics: Statistics


LoadBackend = Callable[[Source, Host], Awaitable[Backend]]
"""Returns once the model is ready. If it raises, it leaves nothing behind, and the text of the
error becomes the reason that the repository's index gives."""
