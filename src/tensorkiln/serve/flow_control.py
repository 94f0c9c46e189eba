"""Holds a decoupled model back while its client lags. Workers import it, so it is light."""

from collections.abc import Callable

# What a client may leave unread. It is generous, since a model that is held back serves no other.
MAX_UNREAD_BYTES = 16 << 20
# What a worker may send for one request before the server has acknowledged any of it.
MAX_UNACKNOWLEDGED_BYTES = 1 << 20
RESPONSE_OVERHEAD_BYTES = 4096  # about what a response's Python objects take


class Window:
    """Counts the responses that wait in memory for one client."""

    def __init__(self) -> None:
        self._unread = 0
        self._waiters: list[Callable[[], object]] = []

    def add(self, size: int) -> None:
        self._unread += size + RESPONSE_OVERHEAD_BYTES

    def remove(self, size: int) -> None:
        self._unread = max(self._unread - size - RESPONSE_OVERHEAD_BYTES, 0)
        while self._waiters and self.is_open:
            self._waiters.pop()()

    def reopen(self) -> None:
        """Stop counting the responses that wait now."""
        self.remove(self._unread)

    @property
    def is_open(self) -> bool:
        return self._unread < MAX_UNREAD_BYTES

    def when_open(self, callback: Callable[[], object]) -> None:
        if self.is_open:
            callback()
        else:
            self._waiters.append(callback)
