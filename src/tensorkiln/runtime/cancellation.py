"""Lets one thread end a run that another has in flight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tensorkiln.errors import KilnError

_is_cancelled: ContextVar[Callable[[], bool] | None] = ContextVar("is_cancelled", default=None)


class RunCancelledError(KilnError):
    """A run was stopped before it finished."""


@contextmanager
def cancelled_when(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Runs that this thread makes inside ask this about ten times a second. It may be nested."""
    outer = _is_cancelled.get()
    token = _is_cancelled.set((lambda: is_cancelled() or outer()) if outer else is_cancelled)
    try:
        yield
    finally:
        _is_cancelled.reset(token)


def raise_if_cancelled() -> None:
    if (is_cancelled := _is_cancelled.get()) and is_cancelled():
        raise RunCancelledError("The run was told to terminate.")
