"""Keeps `fork` out of the stretches that hold a lock which the child could never take again."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_entrance, _changed = threading.Lock(), threading.Condition(threading.Lock())
_inside: set[int] = set()


@contextmanager
def postponed() -> Iterator[None]:
    """Any number of threads may be inside at once. It must not nest."""
    with _entrance:
        _inside.add(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _inside.remove(threading.get_ident())
            _changed.notify_all()


def _wait() -> None:
    _entrance.acquire()
    with _changed:
        _changed.wait_for(lambda: not _inside)


os.register_at_fork(
    before=_wait, after_in_parent=_entrance.release, after_in_child=_entrance.release
)
