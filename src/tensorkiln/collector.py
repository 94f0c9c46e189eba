"""Pauses Python's garbage collector."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln import forks


@contextmanager
def without_collections() -> Iterator[None]:
    """Nearly all that compiling or loading makes stays alive, so looking for garbage is wasted."""
    if gc.isenabled():
        _pausing.add(threading.get_ident())
        gc.disable()
        try:
            yield
        finally:
            gc.enable()
            _pausing.discard(threading.get_ident())
    else:
        yield


def _resume_collections() -> None:
    """A forked child lacks the threads that paused the collector, so it resumes it itself."""
    if _pausing:
        _pausing.clear()
        gc.enable()


_pausing: set[int] = set()
forks.register(after_in_child=_resume_collections)
