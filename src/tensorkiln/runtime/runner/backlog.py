"""The choice of which waiting requests start together, and when. It has no threads or clock."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, Protocol, TypeVar


class Waiting(Protocol):
    """A request. It may share a batch with others that have the same `key`, unless that is None."""

    rows: int
    key: Hashable
    arrival: float


R = TypeVar("R", bound=Waiting)


class Backlog(Generic[R]):
    """First come, first served, except that a full batch needn't wait behind one that is filling.

    A batch has at most `max_batch` rows, unless it is a single request.
    """

    def __init__(self, max_batch: int | None, max_wait: float) -> None:
        self._max_batch, self._max_wait = max_batch or 0, max_wait
        self.clear()

    def clear(self) -> None:
        self._waiting: OrderedDict[R, None] = OrderedDict()
        self._rows: dict[Hashable, int] = {}  # waiting, by key. It steers only when batches start.

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[R]:
        return iter(self._waiting)

    def __contains__(self, request: R) -> bool:
        return request in self._waiting

    def add(self, request: R) -> bool:
        """Returns whether the request's batch is full."""
        if not self._max_batch:
            request.key = None
        key = request.key
        rows = self._rows[key] = self._rows.get(key, 0) + request.rows
        self._waiting[request] = None
        return self._is_full(key, rows)

    def remove(self, request: R) -> None:
        del self._waiting[request]
        if (rows := self._rows.pop(request.key, 0) - request.rows) > 0:
            self._rows[request.key] = rows

    def patience(self, now: float) -> float:
        """How much longer the oldest request may wait for company."""
        return next(iter(self._waiting)).arrival + self._max_wait - now

    def oldest_batch(self) -> list[R]:
        return self._first_with(next(iter(self._waiting)).key)

    def full_batch(self) -> list[R]:
        """The requests of a full batch, or none if no batch is full."""
        for key, rows in list(self._rows.items()):
            if self._is_full(key, rows) and (batch := self._first_with(key)):
                return batch
        return []

    def _is_full(self, key: Hashable, rows: int) -> bool:
        return key is None or rows >= self._max_batch

    def _first_with(self, key: Hashable) -> list[R]:
        chosen: list[R] = []
        rows = 0
        for request in self._waiting:
            if request.key == key:
                if chosen and rows + request.rows > self._max_batch:
                    break
                chosen.append(request)
                rows += request.rows
                if self._is_full(key, rows) or rows >= self._rows.get(key, 0):
                    break
        if not chosen:  # an interrupted `add` counted rows that never came
            self._rows.pop(key, None)
        return chosen
