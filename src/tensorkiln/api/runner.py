"""Running a model without waiting for it."""

from __future__ import annotations

import contextlib
import numbers
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from tensorkiln.api.executable import Executable
from tensorkiln.errors import InputError
from tensorkiln.runtime.devices import Place
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.signature import TensorSpec

if TYPE_CHECKING:
    from concurrent.futures import Future


class Runner:
    """Queues requests, and runs them on replicas that share one copy of the code and the weights.

    `replicas` is a count, or a list with a device or a set of cores for each. At most `max_queue`
    requests may wait to start.

    With `max_batch`, requests are joined along axis 0, up to that many rows, and none waits more
    than `max_wait` seconds for company. `pad` gives inputs a value to be lengthened with, so that
    requests of unequal lengths can be joined too. A model whose rows may affect each other is
    refused, unless you `allow_row_mixing`.
    """

    def __init__(
        self,
        executable: Executable,
        *,
        replicas: int | Iterable[Place] = 1,
        max_batch: int | None = None,
        max_wait: float = 0.002,
        max_queue: int = 1024,
        pad: Mapping[str, Any] | None = None,
        allow_row_mixing: bool = False,
    ) -> None:
        from tensorkiln.runtime.runner.admission import Admission
        from tensorkiln.runtime.runner.batching import Batching
        from tensorkiln.runtime.runner.replicas import replicas_of
        from tensorkiln.runtime.runner.scheduler import Scheduler

        if not isinstance(executable, Executable):
            kind = type(executable).__name__
            raise TypeError(f"a Runner takes an Executable, from compile or load, not a {kind}")
        engine, batching = executable._loaded(), None
        if max_batch is not None:
            limit = _count("max_batch", max_batch)
            batching = Batching(engine.image, limit, pad or {}, allow_row_mixing)
        elif pad:
            raise InputError("pad is for joining requests, so it needs max_batch.")
        self._executable = executable
        self._admission = Admission(engine.image, batching)
        self._scheduler = Scheduler(
            replicas_of(engine, batching, replicas),
            max_batch=batching.limit if batching else None,
            max_wait=_seconds("max_wait", max_wait),
            max_queue=_count("max_queue", max_queue),
        )
        weakref.finalize(self, self._scheduler.close_soon).atexit = False

    @property
    def inputs(self) -> list[TensorSpec]:
        return self._executable.inputs

    @property
    def outputs(self) -> list[TensorSpec]:
        return self._executable.outputs

    @property
    def metadata(self) -> dict[str, str]:
        return self._executable.metadata

    def submit(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Future[Outputs]:
        """Queue what `Executable.run` takes. Leave the buffers alone until the future is done.

        The future fails with `InputError` if the request is bad, and with `TimeoutError` if it
        doesn't start within `timeout` seconds. Raises `QueueFullError` if too many are waiting.
        """
        if timeout is not None:
            timeout = _seconds("timeout", timeout)
        request = self._admission.request(inputs, out)
        return request if request.payload is None else self._scheduler.submit(request, timeout)

    async def run_async(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Outputs:
        """`submit`, for asyncio. Cancelled in mid-run, it ends only once the buffers are free."""
        import asyncio

        future = self.submit(inputs, out=out, timeout=timeout)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            while not (future.cancel() or future.done()):
                with contextlib.suppress(asyncio.CancelledError, Exception):
                    await asyncio.wrap_future(future)
            raise

    def close(self, *, cancel_pending: bool = False) -> None:
        """Finish every request, or with `cancel_pending` those that have started, and stop."""
        self._scheduler.close(cancel_pending=cancel_pending)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._scheduler.queue.abandon()
        self.close()

    def __repr__(self) -> str:
        queue = self._scheduler.queue
        state = "closed" if queue.is_closed else f"{len(queue)} waiting"
        return f"<tensorkiln.Runner ({state}) of {self._executable!r}>"


def _count(name: str, value: int) -> int:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise InputError(f"{name} must be a whole number from 1 up, not {value!r}.")
    return int(value)


def _seconds(name: str, value: float) -> float:
    if not isinstance(value, float | numbers.Real) or not value >= 0:
        raise InputError(f"{name} must be 0 or more seconds, not {value!r}.")
    return float(value)
