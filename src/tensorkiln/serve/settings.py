"""The limits and switches of a server."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Sizes are in bytes, and times in seconds."""

    max_body: int = 256 << 20  # of a request, after decompression too
    max_nesting: int = 32  # of the arrays in JSON data
    max_queue: int = 1024  # requests that wait for one model, unless its config says otherwise
    worker_timeout: float = 300  # a Python model's worker that is stuck this long is replaced
    drain_timeout: float = 30  # for the requests that are running when the server is told to stop
    threads: int | None = None  # for each compiled model
    allow_client_shm: bool = False
    allow_model_control: bool = False
    token: str | None = field(default=None, repr=False)
