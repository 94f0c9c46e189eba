"""The server's HTTP application, as a Ray Serve deployment."""

import os
from typing import Any

from ray import serve

from tensorkiln.api.compilation import thread_count
from tensorkiln.api.hub import SCHEME
from tensorkiln.errors import InputError
from tensorkiln.serve.settings import Settings

# Ray's own default would leave a replica's batcher next to nothing to join.
ONGOING_REQUESTS = 128

# The rest of the settings are for the ports, which are Ray's, or have a keyword of their own.
_SETTINGS = (
    *("max_body", "max_nesting", "max_queue", "worker_timeout", "drain_timeout", "request_timeout"),
    *("load_model", "poll", "load_on_demand", "memory_limit", "strict_readiness", "exit_on_error"),
    *("token", "cors_origin", "trace_endpoint", "quantize", "cache_bytes"),
)


def deployment(
    path: str | os.PathLike[str], *, name: str | None = None, threads: int = 1, **options: Any
) -> Any:
    """An application for `ray.serve.run`, whose replicas each serve what `kiln serve PATH` does.

    Every node must see the same files at `path`. A replica reserves `threads` cores. `options` are
    the command's flags for models and limits, and any of `ray.serve.deployment`, such as
    `num_replicas`.
    """
    for switch in ("allow_client_shm", "allow_model_control"):
        if switch in options:
            raise InputError(
                f"{switch} can't work on Ray, where a request reaches any one replica."
            )
    given = {key: options.pop(key) for key in _SETTINGS if key in options}
    settings = Settings(threads=thread_count(threads), **given)
    location = os.fspath(path)
    if not location.startswith(SCHEME):
        location = os.path.abspath(location)

    def build() -> Any:
        """Runs in each replica. Ray starts and closes the application through its lifespan."""
        from tensorkiln.serve.http import App
        from tensorkiln.serve.server import Server

        return App(Server(location, settings, name=name))

    class Kiln:
        pass

    actor = {"num_cpus": settings.threads, **options.pop("ray_actor_options", {})}
    options = {"max_ongoing_requests": ONGOING_REQUESTS, "ray_actor_options": actor, **options}
    return serve.deployment(**options)(serve.ingress(build)(Kiln)).bind()
